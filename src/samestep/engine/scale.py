"""The scale of a step's gradient. It is decided here, and nowhere else.

The gradient is Σ wᵢ ∇Lᵢ / Σ wᵢ over the step's micro-batches, where wᵢ is the `weight` that a loss returns, or else
its number of samples nᵢ. No process knows Σ wᵢ before the all-reduce, so three factors lead there:

    before backward   nᵢ / batch_size, times fp16's loss scale     on each loss
    after backward    wᵢ / nᵢ                                      on each micro-batch's gradients
    after the sum     batch_size / Σ wᵢ, over the loss scale       on the summed gradients

Without a `weight` and without fp16, the last two are 1 and cost nothing. fp16 never sees a large weight.

A loss over the whole batch is already the step's. It gets only the loss scale, and no `weight` but 0.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.data.source import MicroBatch
from samestep.errors import InputError
from samestep.optim.loss_scale import LossScale

Scalar = Any
"""A Python number or bool on the CPU, where those are far quicker; a tensor with one element on a GPU, where reading
it would wait for the device."""


class Weight(NamedTuple):
    """Of one micro-batch."""

    value: Scalar
    factor: Scalar | None
    """For its gradients, after backward. None if the loss returned no weight."""
    counts: bool
    """False if the host knows that the weight is 0."""


class LossScaleResult(NamedTuple):
    value: Tensor
    backed_off: Tensor


class GradientScale:
    def __init__(
        self, phase: str, batch_size: int, dtype: torch.dtype, device: torch.device, *, is_cpu: bool, fp16: bool
    ) -> None:
        self._phase, self._batch_size, self._device, self._is_cpu = phase, batch_size, device, is_cpu
        self.dtype = dtype
        """Of the loss and the weight, in their sums."""
        self.loss_scale = LossScale(device) if fp16 else None
        self.uses_numbers = is_cpu and not fp16
        """Whether a summed `Scalar` is a Python number."""

    def expect(self, batch_size: int) -> None:
        """The samples of this step, which are fewer in a `batch_warmup`."""
        self._batch_size = batch_size

    def weigh(self, returned: Any, micro: MicroBatch) -> Weight:
        samples = len(micro.indices)
        value = 0 if micro.is_padding else samples if returned is None else self._read(returned)
        factor = None if returned is None and not micro.is_padding else value / samples
        return Weight(value, factor, isinstance(value, Tensor) or value != 0)

    def _read(self, weight: Any) -> Scalar:
        if isinstance(weight, Tensor) and weight.device == self._device and not self._is_cpu:
            return weight.detach().reshape(()).to(self.dtype)
        if (number := float(weight.detach() if isinstance(weight, Tensor) else weight)) < 0:
            raise InputError(f"Phase '{self._phase}' returned the weight {number}. A weight cannot be negative.")
        return number

    def before_backward(self, loss: Tensor, micro: MicroBatch) -> Tensor:
        loss = self.before_whole_backward(loss)
        share = len(micro.indices) / self._batch_size
        return loss if share == 1 else loss.to(self.dtype) * share

    def before_whole_backward(self, loss: Tensor) -> Tensor:
        return loss if self.loss_scale is None else loss.float() * self.loss_scale.value

    def after_sum(self, total_weight: Scalar, is_weighted: bool) -> Scalar | None:
        """None stands for 1."""
        factor = None
        if is_weighted:
            factor = self._batch_size / ((total_weight or math.nan) if self.uses_numbers else total_weight)
        if self.loss_scale is not None:
            factor = (1 if factor is None else factor) / self.loss_scale.value
        return factor

    def adapt(self, ok: Scalar, forward_ok: Scalar) -> LossScaleResult | None:
        """Under fp16, a gradient that is not finite after a finite forward pass lowers the loss scale."""
        if self.loss_scale is None:
            return None
        backed_off = self.loss_scale.adapt(ok, overflowed=forward_ok & ~ok)
        return LossScaleResult(self.loss_scale.value, backed_off)
