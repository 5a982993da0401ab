"""The Gaussian diffusion of Ho et al. (2020), with the learned variance of Nichol and Dhariwal (2021)."""

import math
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor

import samestep

Schedule = Literal["linear", "cosine"]

_HALF_A_LEVEL = 1 / 255  # of an 8-bit image in [-1, 1]


def signal_shares(schedule: Schedule, timesteps: int) -> Tensor:
    """ᾱ: the share of an image's variance that is left after each timestep, in float64."""
    if schedule == "linear":
        betas = torch.linspace(0.1 / timesteps, 20 / timesteps, timesteps, dtype=torch.float64, device="cpu")
    else:
        time = torch.linspace(0, 1, timesteps + 1, dtype=torch.float64, device="cpu")
        curve = torch.cos((time + 0.008) / 1.008 * math.pi / 2) ** 2
        betas = 1 - curve[1:] / curve[:-1]
    return (1 - betas.clamp(max=0.999)).cumprod(0)


class Chain:
    """Noising steps in a row. Images are N×C×H×W in [-1, 1], and `t` holds one step's number for each, from 0."""

    def __init__(self, alpha_bar: Tensor) -> None:
        self.alpha_bar = alpha_bar
        before = torch.cat([alpha_bar.new_ones(1), alpha_bar[:-1]])
        beta = 1 - alpha_bar / before
        posterior_variance = beta * (1 - before) / (1 - alpha_bar)
        posterior_variance[0] = posterior_variance[1] if len(beta) > 1 else beta[0]  # it is 0, which has no logarithm
        # No buffers: they would be averaged, exchanged and cast along with the weights.
        self._tables = {
            "signal": alpha_bar.sqrt(),
            "noise": (1 - alpha_bar).sqrt(),
            "signal_before": before.sqrt(),
            "noise_before": (1 - before).sqrt(),
            "mean_from_clean": beta * before.sqrt() / (1 - alpha_bar),
            "mean_from_noisy": (1 - before) * (1 - beta).sqrt() / (1 - alpha_bar),
            "least_log_variance": posterior_variance.log(),
            "most_log_variance": beta.log(),
        }

    def __len__(self) -> int:
        return len(self.alpha_bar)

    def _at(self, name: str, t: Tensor, like: Tensor) -> Tensor:
        if self._tables[name].device != t.device:
            self._tables[name] = self._tables[name].to(t.device)
        return self._tables[name][t].to(like.dtype).reshape(-1, 1, 1, 1)

    def respaced(self, steps: int) -> tuple["Chain", list[int]]:
        """A chain through `steps` evenly spread steps of this one, from its last, and their numbers here."""
        kept = torch.linspace(len(self) - 1, 0, steps, dtype=torch.float64).round().long().flip(0)
        return Chain(self.alpha_bar[kept]), kept.tolist()

    def strided(self, steps: int, *, ddim: bool) -> tuple["Chain", list[int]]:
        """As `respaced`, but from its first step, as DL-Art-School has it. For DDIM the stride is a whole number."""
        if not ddim:
            kept = list(map(round, accumulate([0.0] + [(len(self) - 1) / max(steps - 1, 1)] * (steps - 1))))
        elif len(kept := list(range(0, len(self), -(-len(self) // steps)))) != steps:
            raise samestep.InputError(f"no whole stride keeps {steps} of the {len(self)} timesteps.", key="steps")
        return Chain(self.alpha_bar[kept]), kept

    def add_noise(self, clean: Tensor, t: Tensor, noise: Tensor) -> Tensor:
        return self._at("signal", t, clean) * clean + self._at("noise", t, clean) * noise

    def implied_image(self, noisy: Tensor, t: Tensor, noise: Tensor) -> Tensor:
        return (noisy - self._at("noise", t, noisy) * noise) / self._at("signal", t, noisy)

    def implied_noise(self, noisy: Tensor, t: Tensor, velocity: Tensor) -> Tensor:
        """The velocity of Salimans and Ho (2022) is √ᾱ·noise − √(1 − ᾱ)·image."""
        return self._at("noise", t, noisy) * noisy + self._at("signal", t, noisy) * velocity

    def _mean_before(self, clean: Tensor, noisy: Tensor, t: Tensor) -> Tensor:
        return self._at("mean_from_clean", t, noisy) * clean + self._at("mean_from_noisy", t, noisy) * noisy

    def _log_variance(self, blend: Tensor, t: Tensor) -> Tensor:
        least, most = self._at("least_log_variance", t, blend), self._at("most_log_variance", t, blend)
        return least + (blend + 1) / 2 * (most - least)

    def bound_in_bits(self, clean: Tensor, noisy: Tensor, t: Tensor, noise: Tensor, blend: Tensor) -> Tensor:
        """Each image's term of the variational bound, in bits a value, given the network's `noise` and `blend`."""
        mean = self._mean_before(self.implied_image(noisy, t, noise), noisy, t)
        log_variance = self._log_variance(blend, t)
        log_ratio = self._at("least_log_variance", t, noisy) - log_variance
        miss = self._mean_before(clean, noisy, t) - mean
        divergence = (torch.expm1(log_ratio) - log_ratio + miss.square() * torch.exp(-log_variance)) / 2
        surprise = -_log_probability_of_level(clean, mean, log_variance)
        return torch.where(t == 0, surprise.mean((1, 2, 3)), divergence.mean((1, 2, 3))) / math.log(2)

    def ancestral_step(self, noisy: Tensor, t: Tensor, noise: Tensor, blend: Tensor, fresh_noise: Tensor) -> Tensor:
        mean = self._mean_before(self.implied_image(noisy, t, noise).clamp(-1, 1), noisy, t)
        deviation = torch.exp(self._log_variance(blend, t) / 2) * (t > 0).reshape(-1, 1, 1, 1)
        return mean + deviation * fresh_noise

    def ddim_step(self, noisy: Tensor, t: Tensor, noise: Tensor) -> Tensor:
        """The deterministic step of Song et al. (2021)."""
        clean = self.implied_image(noisy, t, noise).clamp(-1, 1)
        noise = (noisy - self._at("signal", t, noisy) * clean) / self._at("noise", t, noisy)  # to suit the clamping
        return self._at("signal_before", t, noisy) * clean + self._at("noise_before", t, noisy) * noise


def _log_probability_of_level(value: Tensor, mean: Tensor, log_variance: Tensor) -> Tensor:
    """Of the 8-bit level around `value`, under a Gaussian. The darkest and the brightest level take the tails."""
    precision = torch.exp(-log_variance / 2)
    # Mirrored to below the mean, where the distribution function is small and keeps its digits.
    distance = (value - mean).abs()
    inner = _normal_cdf((_HALF_A_LEVEL - distance) * precision)
    outer = _normal_cdf((-_HALF_A_LEVEL - distance) * precision)
    tail = _normal_cdf((value.sign() * (mean - value) + _HALF_A_LEVEL) * precision)
    return torch.where(value.abs() > 1 - _HALF_A_LEVEL, tail, inner - outer).clamp(min=1e-12).log()


def _normal_cdf(x: Tensor) -> Tensor:
    return torch.erfc(-x / math.sqrt(2)) / 2  # PyTorch's own ndtr adds 1 to erf, and so loses the lower tail
