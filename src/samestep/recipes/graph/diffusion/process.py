"""The diffusion as parts of a graph: the process, its training objective and its sampler."""

from collections.abc import Callable
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

import samestep
from samestep.kit import evaluation_mode
from samestep.recipes.graph.diffusion.chain import Chain, Schedule, signal_shares
from samestep.recipes.graph.parts import Injector, Loss

Method = Literal["ancestral", "ddim"]
Start = Literal["random", "fixed", "zero"]
Denoiser = Callable[[Tensor, Tensor], Tensor]


class Process(nn.Module):
    """The noise schedule that a diffusion's loss, sampler and predictor share. It has no weights."""

    def __init__(
        self,
        schedule: Schedule = "linear",
        timesteps: Annotated[int, Field(gt=20)] = 4000,
        predicts: Literal["noise", "velocity"] = "noise",
        rescale_time: bool = True,
        spacing: Literal["even", "dlas"] = "even",
    ) -> None:
        super().__init__()
        self.chain, self.predicts = Chain(signal_shares(schedule, timesteps)), predicts
        self.spacing = spacing
        self._time_of_a_step = 1000 / timesteps if rescale_time else 1.0

    def denoise(self, denoiser: Denoiser, noisy: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """The predicted noise, and the variance from -1 (the posterior's, if none is learnt) to 1 (β)."""
        output, channels = denoiser(noisy, t * self._time_of_a_step).to(noisy.dtype), noisy.shape[1]
        if output.shape not in (noisy.shape, (len(noisy), 2 * channels, *noisy.shape[2:])):
            raise samestep.InputError(
                f"A diffusion's network was given the shape {tuple(noisy.shape)} and returned {tuple(output.shape)}. "
                "It must return the same, or twice the channels to learn the variance."
            )
        noise = output[:, :channels]
        if self.predicts == "velocity":
            noise = self.chain.implied_noise(noisy, t, noise)
        return noise, output[:, channels:] if output.shape[1] > channels else torch.full_like(noisy, -1)


class Sampling:
    """How to walk back from noise to an image."""

    def __init__(self, process: Process, steps: int, method: Method, start: Start) -> None:
        if steps > len(process.chain):
            raise samestep.InputError(f"{steps} is more than the {len(process.chain)} timesteps.", key="steps")
        self._process, self._method, self._start = process, method, start
        if process.spacing == "dlas":
            self._chain, self._timesteps = process.chain.strided(steps, ddim=method == "ddim")
        else:
            self._chain, self._timesteps = process.chain.respaced(steps)

    def __call__(self, denoiser: Denoiser, draw_noise: Callable[[], Tensor]) -> Tensor:
        x = draw_noise()
        if self._start == "zero":
            x = torch.zeros_like(x)
        elif self._start == "fixed":
            x = torch.randn(x.shape[1:], generator=torch.Generator().manual_seed(0)).to(x).expand_as(x)
        for place, timestep in reversed(list(enumerate(self._timesteps))):
            noise, blend = self._process.denoise(denoiser, x, torch.full((len(x),), timestep, device=x.device))
            t = torch.full((len(x),), place, device=x.device)
            if self._method == "ddim":
                x = self._chain.ddim_step(x, t, noise)
            else:
                x = self._chain.ancestral_step(x, t, noise, blend, draw_noise())
        return x


def conditioned(network: nn.Module, *conditions: Tensor | None) -> Denoiser:
    given = [condition for condition in conditions if condition is not None]
    return lambda noisy, time: network(noisy, time, *given)


def spread_timesteps(count: int, timesteps: int) -> Tensor:
    """Each is uniform, and together they are evenly spaced, which steadies the gradient (Kingma et al., 2021)."""
    offset = torch.randint(count * timesteps, ())
    return (offset + torch.arange(count) * timesteps) % (count * timesteps) // count


class DiffusionLoss(Loss):
    """Noises images and scores a network on them: the noise's squared error plus the variational bound in bits."""

    def __init__(self, network: nn.Module, process: Process) -> None:
        super().__init__()
        self.network, self.process = network, process

    def forward(
        self, clean: Tensor, condition: Tensor | None = None, strengths: Tensor | None = None
    ) -> dict[str, Tensor | samestep.Mean]:
        chain = self.process.chain
        drawn = spread_timesteps(len(clean), len(chain))
        t = drawn.to(clean.device, non_blocking=True)
        noise = torch.randn(clean.shape, dtype=clean.dtype, device=clean.device)
        noisy = chain.add_noise(clean, t, noise)
        predicted, blend = self.process.denoise(conditioned(self.network, condition, strengths), noisy, t)
        errors = (predicted - noise).square().mean((1, 2, 3))
        # Detached, so that the bound teaches only the variance.
        mse, bound = errors.mean(), chain.bound_in_bits(clean, noisy, t, predicted.detach(), blend).mean()
        implied = chain.implied_image(noisy, t, predicted.detach())
        quartiles = self._by_quartile(errors.detach(), drawn * 4 // len(chain))
        return {"loss": mse + bound, "mse": mse, "bound": bound, "noisy": noisy, "implied": implied, **quartiles}

    def _by_quartile(self, errors: Tensor, quartiles: Tensor) -> dict[str, Tensor | samestep.Mean]:
        """`quartiles` is on the host, which so knows each one's size without waiting for the device."""
        in_order = errors[quartiles.argsort(stable=True).to(errors.device, non_blocking=True)]
        parts = in_order.split(quartiles.bincount(minlength=4).tolist())
        members = {f"mse_q{number}": part for number, part in enumerate(parts, 1)}
        return {name: samestep.Mean(part.mean(), len(part)) for name, part in members.items() if len(part)}


class Sampler(Injector):
    """Draws an image of `like`'s shape from a diffusion network, in respaced ancestral or DDIM steps."""

    def __init__(
        self,
        network: nn.Module,
        process: Process,
        steps: PositiveInt = 50,
        method: Method = "ancestral",
        start: Start = "random",
        ema: bool = False,
    ) -> None:
        super().__init__()
        self.network, self.ema = network, ema
        self._sampling = Sampling(process, steps, method, start)

    @torch.no_grad()
    def forward(self, like: Tensor, condition: Tensor | None = None, strengths: Tensor | None = None) -> Tensor:
        network = self.averaged(self.network) if self.ema else self.network
        with evaluation_mode(network):  # dropout would spoil the samples of a training step
            return self._sampling(
                conditioned(network, condition, strengths),
                lambda: torch.randn(like.shape, dtype=like.dtype, device=like.device),
            )
