"""A step held up before one phase, whose passes can then be made again on any part of the batch.

They are the step's own passes, with all other micro-batches turned into padding, so every kind of sharding, scaling
and loss works as it does in training. Nothing is committed. Each method is a collective.
"""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samestep.data.batches import on_cpu, to_device
from samestep.data.source import MicroBatch
from samestep.engine.gradients import Summed
from samestep.engine.losses import Autocast, Losses, Seed
from samestep.engine.rehearsal import Rehearsal
from samestep.engine.repeating import copy_of
from samestep.engine.update import Stepper
from samestep.errors import RunError
from samestep.results import LossResult

Around = Callable[[], contextlib.AbstractContextManager[Any]]


class Measured(NamedTuple):
    loss: float
    grad_norm: float
    weight: float
    has_finite_buffers: bool
    layers: dict[str, float]
    """The gradient's norm in each module's own parameters."""

    @property
    def is_finite(self) -> bool:
        return self.weight == 0 or (math.isfinite(self.loss + self.grad_norm) and self.has_finite_buffers)


class _HeldUp(BaseException):
    """Carries the micro-batches and the function for their passes out of the step."""


class _HoldingUp(Stepper):
    def __init__(self) -> None:
        pass

    def prepare(self, micro_batches: list[MicroBatch], forward_backward: Callable[[list[MicroBatch]], Summed]) -> None:
        raise _HeldUp(micro_batches, forward_backward)


class _Selective(Losses):
    """Leaves padding out where no other process waits for its pass."""

    def __init__(self, inner: Losses, name: str, device: torch.device, *, in_lockstep: bool) -> None:
        self._inner, self._name, self._device, self._in_lockstep = inner, name, device, in_lockstep
        self.prepares = True
        self.around_forward: Around = contextlib.nullcontext

    def prepare(self, micro_batches: list[MicroBatch], step: int, seed: Seed, autocast: Autocast) -> None:
        if self.prepares:
            with self.around_forward():
                self._inner.prepare(micro_batches, step, seed, autocast)

    def forward(self, micro: MicroBatch) -> LossResult:
        if not micro.is_padding:
            with self.around_forward():
                return self._inner.forward(micro)
        if self._in_lockstep:
            return self._inner.forward(micro)
        return LossResult(torch.zeros((), device=self._device), self._name)

    def backward(self, loss: Tensor, micro: MicroBatch) -> None:
        self._inner.backward(loss, micro)


class Passes:
    def __init__(self, rehearsal: Rehearsal, phase: str) -> None:
        """Takes the next step up to this phase. The run cannot go on afterwards."""
        self.world, self.run, self.state = rehearsal.world, rehearsal.run, rehearsal.state
        self.phase = next(each for each in self.state.phases if each.name == phase)
        self.phase.stepper = _HoldingUp()
        try:
            rehearsal.step()
        except _HeldUp as held:
            self._micro_batches, self._forward_backward = held.args
        else:
            raise RunError(f"Phase '{phase}' did not run in this step.")
        self.world.raise_failures()
        in_lockstep = self.run.parallelism.in_lockstep
        self._losses = self.phase.losses = _Selective(
            self.phase.losses, phase, self.world.device, in_lockstep=in_lockstep
        )
        self.is_whole_batch = self.phase.definition.encode is not None
        self.own: dict[int, MicroBatch] = {m.position: m for m in self._micro_batches if not m.is_padding}
        listed = {m.position: (turn, m.indices) for turn, m in enumerate(self._micro_batches) if not m.is_padding}
        self._places = dict(sorted(item for each in self.world.gather(listed) for item in each.items()))
        self.indices: dict[int, list[int]] = {position: indices for position, (_, indices) in self._places.items()}
        """Of every process's micro-batches, by position."""
        shard = self.run.parallelism.local_shard
        self._modules = {shard(p): name.rpartition(".")[0] or name for name, p in self.state.task.named_parameters()}

    def whole(self, other: MicroBatch | None = None, around: Around = contextlib.nullcontext) -> Measured:
        """All micro-batches, with this process's `other` in the place of one."""
        listed = self._with(other)
        if self.run.parallelism.in_lockstep:  # a process that pads repeats the first micro-batch, and gets its gradient
            first = (
                [replace(other, batch=on_cpu(other.batch), outputs=on_cpu(other.outputs), copier=None)]
                if other and other.is_first
                else []
            )
            for cut in self.world.fold(first, operator.add):
                batch, outputs = to_device((cut.batch, cut.outputs), self.world.device)
                padding = replace(cut, batch=batch, outputs=outputs, is_padding=True)
                listed = [padding if m.is_padding and m.position == 0 else m for m in listed]
        return self._measure(listed, around, is_part=False)

    def one(self, position: int, other: MicroBatch | None = None, around: Around = contextlib.nullcontext) -> Measured:
        """Its own loss and gradient. With a loss over the whole batch, its part in that of the latest `whole`.

        `around` is entered around its forward pass, by the process that has it.
        """
        listed = [m if m.position == position else replace(m, is_padding=True) for m in self._with(other)]
        if not self.phase.gradient_sum.is_exact:  # the fixed tree needs all its leaves
            turn = self._places[position][0]
            listed = listed[turn : turn + 1]
        return self._measure(listed, around, is_part=True)

    def _with(self, other: MicroBatch | None) -> list[MicroBatch]:
        return [other if other and m is self.own.get(other.position) else m for m in self._micro_batches]

    def _measure(self, micro_batches: list[MicroBatch], around: Around, *, is_part: bool) -> Measured:
        phase, is_skipped = self.phase, not self.run.parallelism.in_lockstep
        self._losses.prepares, self._losses.around_forward = not is_part, around
        summed = self._forward_backward([m if m.is_padding and is_skipped else copy_of(m) for m in micro_batches])
        weight = float(summed.weight)
        factor = phase.scale.after_sum(summed.weight, summed.is_weighted or (is_part and not self.is_whole_batch))
        gradients = [gradient.float() if gradient.element_size() < 4 else gradient for _, gradient in summed.gradients]
        layers: dict[str, float] = {}
        for (parameter, _), norm in zip(summed.gradients, gradients and phase.norms.norms_of(gradients), strict=True):
            name = self._modules[parameter]
            layers[name] = math.hypot(layers.get(name, 0.0), float(norm) * float(1 if factor is None else factor))
        are_finite = bool(self.state.buffers.are_finite(summed.buffer_changes))
        loss = float(summed.weighted_loss) / weight if weight else math.nan
        return Measured(loss, math.hypot(*layers.values()), weight, are_finite, layers)

    def from_owner(self, position: int, compute: Callable[[], Any]) -> Any:
        """Computed by the process that has this micro-batch."""
        own = []
        with self.world.together():
            own = [compute()] if position in self.own else []
        return self.world.fold(own, operator.add)[0]

    @contextlib.contextmanager
    def uncompiled(self) -> Iterator[None]:
        """Hooks and debuggers do not see into a compiled module."""
        with torch.compiler.set_stance("force_eager") if self.run.config.compile else contextlib.nullcontext():
            yield

    @property
    def batch_norms(self) -> list[nn.Module]:
        return [m for m in self.state.task.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training]

    @contextlib.contextmanager
    def running_statistics(self) -> Iterator[None]:
        """Batch norm cannot take one sample's statistics, and would hide its scale if it could."""
        layers = self.batch_norms
        for layer in layers:
            layer.training = False
        try:
            yield
        finally:
            for layer in layers:
                layer.training = True
