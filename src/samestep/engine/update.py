"""From summed gradients to an update: their norms, clipping, and the optimiser's step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from samestep.data.source import MicroBatch
from samestep.engine.gradients import MicroBatchLoss, Summed
from samestep.engine.scale import LossScaleResult, Scalar
from samestep.optim.accumulation import Gradients
from samestep.optim.optimizer import Optimizer


class UpdateResult(NamedTuple):
    """How one phase's update went. All but `losses` is the same on every process."""

    step: int
    phase: str
    ok: Scalar
    weight: Scalar
    weighted_loss: Scalar
    grad_norms: dict[str, Scalar]
    loss_scale: LossScaleResult | None
    latest_values: dict[str, float]
    """Logged as they last stood, such as the rate."""
    losses: list[MicroBatchLoss]
    had_gradient: bool


class Norms(NamedTuple):
    total: Scalar
    """Of all gradients, before clipping."""
    clipped: Scalar
    logged: dict[str, Scalar]
    """The total and the groups' norms, by their names in the log."""


NOT_FINITE = Norms(math.nan, math.nan, {"grad_norm": math.nan})


@dataclass
class GradientNorms:
    clip_norm: float | None
    groups: dict[str, set[nn.Parameter]]
    """By their names in the log."""
    norms_of: Callable[[list[Tensor]], Sequence[Tensor]]
    """Each tensor's norm; a collective if gradients are sharded."""
    uses_numbers: bool
    has_16_bit: bool

    def unscale_and_clip(self, gradients: Gradients, factor: Scalar | None) -> Norms:
        """Multiply the gradients by `factor` and clip them, in one pass."""
        if not gradients:
            return Norms(0.0, 0.0, {"grad_norm": 0.0})
        logged = self._measure(gradients)
        if factor is not None:
            logged = {name: norm * factor for name, norm in logged.items()}
        total = clipped = logged["grad_norm"]
        if (limit := self.clip_norm) and not (self.uses_numbers and total + 1e-6 <= limit):
            clipping = limit / (total + 1e-6) if self.uses_numbers else (limit / (total + 1e-6)).clamp(max=1)
            factor, clipped = (1 if factor is None else factor) * clipping, total * clipping
        if factor is not None:
            torch._foreach_mul_([gradient for _, gradient in gradients], factor)
        return Norms(total, clipped, logged)

    def _measure(self, gradients: Gradients) -> dict[str, Scalar]:
        each = self.norms_of([g.float() if self.has_16_bit and g.element_size() < 4 else g for _, g in gradients])
        members = {"grad_norm": list(each)}
        for name, group in self.groups.items():
            members[name] = [norm for norm, (parameter, _) in zip(each, gradients, strict=True) if parameter in group]
        if self.uses_numbers:
            return {name: math.hypot(*map(Tensor.item, own)) for name, own in members.items() if own}
        return {name: torch.linalg.vector_norm(torch.stack(own)) for name, own in members.items() if own}


class Stepper:
    """Hands a phase's final gradients to its optimiser."""

    has_collectives = False

    def __init__(self, optimizer: Optimizer | None, norms: GradientNorms) -> None:
        self._optimizer, self._norms = optimizer, norms

    def prepare(self, micro_batches: list[MicroBatch], forward_backward: Callable[[list[MicroBatch]], Summed]) -> None:
        """Before the phase's passes, for an optimiser that may ask for them again."""

    def step(self, gradients: Gradients, rates: list[float], norm: Scalar, skip: Tensor | None) -> bool:
        """False if the update had to be given up."""
        if (optimizer := self._optimizer) is None or not gradients:
            return True
        if optimizer.accumulator is not None:  # adaptive accumulation: it is the mean of several steps that is clipped
            if not (gradients := optimizer.accumulator.add(gradients)):
                return True
            norm = (
                replace(self._norms, clip_norm=optimizer.settings.clip_norm).unscale_and_clip(gradients, None).clipped
            )
        optimizer.step(gradients, rates, norm, skip)
        return True
