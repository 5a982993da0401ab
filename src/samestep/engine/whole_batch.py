"""A loss over the whole batch, in the memory of one micro-batch: `Phase(encode=)`.

    1. Each process encodes its micro-batches, and drops their graphs. It goes backwards, so that it can keep the graph
       of its first.
    2. Every process joins all encodings, computes the same loss, and has its gradient for each encoding.
    3. In the step's usual passes, each micro-batch is encoded again, under the same seed and buffers, and its part of
       that gradient is passed back.

This is gradient caching (Gao et al., 2021). The gradients of the loss's own parameters go with the first micro-batch.
"""

import contextlib
import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from samestep.data.batches import detached, map_tensors
from samestep.data.source import MicroBatch
from samestep.engine import joining
from samestep.engine.aside import PassChanges, changes_set_aside
from samestep.engine.buffers import Buffers
from samestep.engine.joining import Encoding
from samestep.engine.losses import Autocast, Losses, Seed
from samestep.engine.repeating import copy_of
from samestep.engine.scale import GradientScale
from samestep.errors import InputError
from samestep.parallel.parallelism import FullySharded, Parallelism
from samestep.parallel.shards import is_sharded
from samestep.results import LossResult
from samestep.task import Phase, Task, context_of, loss_arguments

_MOST_CHANGE = 0.02  # of an encoding that is repeated; GPUs round differently each time, but another dropout does more


class WholeBatchLosses(Losses):
    def __init__(
        self, task: Task, phase: Phase, scale: GradientScale, parallelism: Parallelism, buffers: Buffers
    ) -> None:
        super().__init__(task, phase, scale, parallelism)
        assert phase.encode is not None
        self._task, self._parallelism, self._world, self._buffers = task, parallelism, parallelism.world, buffers
        self._encode = parallelism.wrap(task, phase.encode)
        # Without gradients, some kernels are others, which round or draw differently. But FSDP2 expects a backward
        # pass after each such forward pass.
        self._keeps_graphs = not isinstance(parallelism, FullySharded)
        self._parameters = list(phase.module.parameters())
        self._first_step: int | None = None

    def prepare(self, micro_batches: list[MicroBatch], step: int, seed: Seed, autocast: Autocast) -> None:
        self._first_step = step if self._first_step is None else self._first_step
        self._checks_repeats = self._world.is_cpu or step == self._first_step
        self._kept: tuple[Encoding, PassChanges] | None = None
        own: list[Encoding] = []
        with self._parallelism.defer_errors():
            for micro in reversed(micro_batches):
                self._world.watchdog.beat("computing", step)
                seed(step, micro.position, "phase", self._phase.name)
                with autocast():
                    encoding = self._encode_ahead(micro, keep=self._keeps_graphs and micro is micro_batches[0])
                own += [] if micro.is_padding else [encoding]
        self._encodings = joining.all_gather(own[::-1], self._world, in_turn=self._parallelism.deals_in_turn)
        if micro_batches:
            seed(step, "whole batch", self._phase.name)
            self._differentiate(autocast, has_first=micro_batches[0].is_first)

    def _encode_ahead(self, micro: MicroBatch, *, keep: bool) -> Encoding:
        """It leaves no trace: the buffers are put back."""
        if keep:
            with changes_set_aside(self._task) as changes:
                encoding = self._call_encode(micro)
            self._kept = (encoding, changes)
        else:
            with torch.set_grad_enabled(self._keeps_graphs), self._without_pictures():
                encoding = self._call_encode(copy_of(micro))
            self._buffers.restore()
            self._parallelism.end_pass()
            self._take_gradients()  # of an `encode` that calls backward itself; its repeat will leave them again

        def leaf(tensor: Tensor) -> Tensor:  # a copy, because a view such as `hidden[:, 0]` would hold all of its base
            may_need_it = not self._keeps_graphs and (tensor.is_floating_point() or tensor.is_complex())
            return tensor.detach().clone().requires_grad_(tensor.requires_grad or may_need_it)

        return {name: leaf(value) if isinstance(value, Tensor) else value for name, value in encoding.items()}

    def _call_encode(self, micro: MicroBatch) -> Encoding:
        returned = self._encode(*loss_arguments(self._phase, micro.on_device(), micro.outputs))
        return joining.as_encoding(returned, self._phase.name)

    def _differentiate(self, autocast: Autocast, *, has_first: bool) -> None:
        joined = joining.join(self._encodings, self._phase.name, self._world.device)
        of_kept = self._take_gradients()
        with changes_set_aside(self._task) as self._changes:
            with autocast():
                result = LossResult(self._loss(joining.as_returned(joined)), self._phase.name)
            counts = result.weight is None or bool(result.weight != 0)
            self._has_gradient = counts and result.loss.requires_grad
            if self._has_gradient:
                self._parallelism.expect_weight(1.0 if has_first else 0.0)
                self._scale.before_whole_backward(result.loss).backward()
        self._parallelism.end_pass()
        self._changes.narrow()
        # They are at their final scale, so they must not lie in `.grad` while the step scales what it finds there.
        self._of_loss = {p: grad for p, grad in self._take_gradients().items() if has_first or is_sharded(p)}
        _add_gradients(of_kept)
        result.loss, result.weight = result.loss.detach().requires_grad_(self._has_gradient), None if counts else 0
        result.scalars, result.outputs = detached(result.scalars), detached(result.outputs)
        self._result = result

    def _take_gradients(self) -> dict[nn.Parameter, Tensor]:
        gradients = {parameter: parameter.grad for parameter in self._parameters if parameter.grad is not None}
        for parameter in gradients:
            parameter.grad = None
        return gradients

    def forward(self, micro: MicroBatch) -> LossResult:
        if self._kept is None:
            self._encoding = self._call_encode(micro)
            if self._checks_repeats and not micro.is_padding:
                self._check_repeat(self._encodings[micro.position])
        else:
            (self._encoding, changes), self._kept = self._kept, None
            changes.apply()
        if not self._has_gradient:
            self._end_micro_batch()
        result = copy.copy(self._result)
        result.outputs = result.outputs and map_tensors(result.outputs, lambda tensor: self._own_rows(tensor, micro))
        if not micro.is_first:
            result.sums = result.gather = None
        return result

    def backward(self, loss: Tensor, micro: MicroBatch) -> None:
        _add_gradients(self._of_loss)
        self._of_loss = {}
        pairs = [
            (value, leaf.grad.to(value.device))
            for name, leaf in self._encodings[micro.position].items()
            if isinstance(leaf, Tensor) and leaf.grad is not None and (value := self._encoding[name]).requires_grad
        ]
        if pairs:
            torch.autograd.backward([value for value, _ in pairs], [gradient for _, gradient in pairs])
        self._end_micro_batch()

    def _end_micro_batch(self) -> None:
        """Buffers become the mean over the micro-batches, so each must show what the loss has changed."""
        self._encoding = {}
        self._changes.apply()

    def _own_rows(self, tensor: Tensor, micro: MicroBatch) -> Tensor:
        """Of an output for later phases, if it has one for each row of the encodings."""
        for name, value in self._encodings[0].items():
            rows = [len(encoding[name]) for encoding in self._encodings] if value is not None else []
            if rows and tensor.shape[:1] == (sum(rows),):
                return tensor.split(rows)[micro.position]
        return tensor

    @torch.no_grad()
    def _check_repeat(self, earlier: Encoding) -> None:
        for name, before in earlier.items():
            if isinstance(before, Tensor) and before.requires_grad:
                now, before = self._encoding[name].float(), before.to(self._encoding[name].device).float()
                if now.shape != before.shape or (now - before).norm() > _MOST_CHANGE * before.norm():
                    raise InputError(
                        f"`encode` of phase '{self._phase.name}' gives other values when it is repeated on the same "
                        "micro-batch, so its gradient would be wrong. It must draw only from the global generators, "
                        "and change nothing but buffers."
                    )

    @contextlib.contextmanager
    def _without_pictures(self) -> Iterator[None]:
        """The first that is logged under a name must be that of the first micro-batch."""
        context = context_of(self._task)
        sink, context.media_sink = context.media_sink, None
        try:
            yield
        finally:
            context.media_sink = sink


def _add_gradients(gradients: dict[nn.Parameter, Tensor]) -> None:
    for parameter, gradient in gradients.items():
        earlier = parameter.grad
        if earlier is not None:  # a sparse tensor can only be the second of a sum
            gradient = gradient + earlier if earlier.is_sparse else earlier + gradient
        parameter.grad = gradient
