"""The two sides of a GAN's loss, plain or relativistic."""

from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import softplus

from samestep.recipes.graph.parts import Loss

_MEMORY = 10


class _GanLoss(Loss):
    recent: Tensor
    """The loss in the last updates, without any penalty."""
    updates: Tensor

    def __init__(
        self,
        network: nn.Module,
        relativistic: bool = False,
        noise: NonNegativeFloat = 0.0,
        floor: PositiveFloat | None = None,
    ) -> None:
        super().__init__()
        self.network, self.relativistic, self.noise, self.floor = network, relativistic, noise, floor
        self.register_buffer("recent", torch.zeros(_MEMORY))
        self.register_buffer("updates", torch.tensor(0))

    @property
    def _has_update(self) -> bool:
        return self.floor is not None or type(self).after_update is not _GanLoss.after_update

    def after_update(self, sums: dict[str, Tensor], gather: dict[str, Any]) -> None:
        if sums:
            self.recent[self.updates % _MEMORY] = sums["loss"] / sums["samples"]
            self.updates += 1

    def _logits(self, images: Tensor) -> Tensor:
        return self.network(images + self.noise * torch.rand_like(images) if self.noise else images).float()

    def _result(self, loss: Tensor, samples: int, penalty: Tensor | None = None) -> dict[str, Any]:
        total = loss if penalty is None else loss + penalty
        if self.floor is None or not self.is_learning:
            return {"loss": total}
        # A resting loss is still measured, so that it wakes when the other side has caught up.
        self.add_sums(loss=loss.detach() * samples, samples=samples)
        rests = bool(self.updates >= _MEMORY and self.recent.mean() < self.floor)
        return {"loss": total.detach() if rests else total, "resting": float(rests)}


def _mistakes(as_real: Tensor, as_fake: Tensor, relativistic: bool) -> Tensor:
    """The cross-entropy of two sets of logits, each measured against the other's mean if `relativistic`."""
    if relativistic:
        as_real, as_fake = as_real - as_fake.mean(), as_fake - as_real.mean()
    return softplus(-as_real).mean() + softplus(as_fake).mean()


class GeneratorGan(_GanLoss):
    """The generator's side of a GAN: how easily the discriminator `network` tells `fake` from `real`."""

    def forward(self, fake: Tensor, real: Tensor) -> dict[str, Any]:
        if not self.relativistic:
            return self._result(softplus(-self._logits(fake)).mean(), len(fake))
        with torch.no_grad():
            real_logits = self._logits(real)
        return self._result(_mistakes(self._logits(fake), real_logits, relativistic=True) / 2, len(fake))


class DiscriminatorGan(_GanLoss):
    """The discriminator's side of a GAN, with `gradient_penalty` × (‖∇D(real)‖ − 1)² if that is given."""

    def __init__(
        self,
        network: nn.Module,
        relativistic: bool = False,
        noise: NonNegativeFloat = 0.0,
        floor: PositiveFloat | None = None,
        gradient_penalty: NonNegativeFloat = 0.0,
    ) -> None:
        super().__init__(network, relativistic, noise, floor)
        self.gradient_penalty = gradient_penalty

    def forward(self, fake: Tensor, real: Tensor) -> dict[str, Any]:
        real_logits, penalty = self._with_penalty(real) if self.gradient_penalty else (self._logits(real), None)
        fake_logits = self._logits(fake.detach())
        values = {"real": real_logits.detach().mean(), "fake": fake_logits.detach().mean()}
        if penalty is not None:
            values["penalty"] = penalty.detach()
            penalty = self.gradient_penalty * penalty
        return values | self._result(_mistakes(real_logits, fake_logits, self.relativistic), len(fake), penalty)

    def _with_penalty(self, real: Tensor) -> tuple[Tensor, Tensor]:
        trains = torch.is_grad_enabled()
        with torch.enable_grad():  # in evaluation too
            real = real.detach().requires_grad_()
            logits = self._logits(real)
            (slope,) = torch.autograd.grad(logits.sum(), real, create_graph=trains)
        return logits, (slope.float().flatten(1).norm(dim=1) - 1).square().mean()
