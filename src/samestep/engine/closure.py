"""`optimizer.closure`: the whole batch's loss and gradient again, as often as the optimiser asks."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samestep.data.source import MicroBatch
from samestep.engine.gradients import Summed
from samestep.engine.repeating import copy_of, generators_kept
from samestep.engine.scale import GradientScale, Scalar
from samestep.engine.update import GradientNorms, Stepper
from samestep.optim.accumulation import Gradients
from samestep.parallel.world import World


class _NotFiniteError(Exception):
    pass


class ClosureStepper(Stepper):
    """All processes get the same sums, so their optimisers ask equally often. Only the step's first passes move the
    buffers, give outputs and are logged."""

    has_collectives = True

    def __init__(self, optimizer: Any, norms: GradientNorms, scale: GradientScale, world: World) -> None:
        super().__init__(optimizer, norms)
        self._own, self._scale, self._device = optimizer, scale, world.device

    def prepare(self, micro_batches: list[MicroBatch], forward_backward: Callable[[list[MicroBatch]], Summed]) -> None:
        self._micro_batches, self._forward_backward = list(map(copy_of, micro_batches)), forward_backward

    def step(self, gradients: Gradients, rates: list[float], norm: Scalar, skip: Tensor | None) -> bool:
        before = [(parameter, parameter.detach().clone()) for parameter, _ in gradients]
        try:
            if gradients:
                self._own.step(gradients, rates, norm, closure=self._closure)
        except _NotFiniteError:
            for parameter, value in before:
                parameter.copy_(value)
            return False
        return True

    @torch.no_grad()
    def _closure(self) -> Tensor:
        with generators_kept(self._device):  # the passes seed them, and the optimiser may be drawing from them
            summed = self._forward_backward(list(map(copy_of, self._micro_batches)))
        norms = self._norms.unscale_and_clip(summed.gradients, self._scale.after_sum(summed.weight, summed.is_weighted))
        if not (summed.has_finite_loss and norms.total < math.inf):
            raise _NotFiniteError
        self._own.set_gradients(summed.gradients)
        return torch.as_tensor(summed.weighted_loss / summed.weight, dtype=self._scale.dtype, device=self._device)
