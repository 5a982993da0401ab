"""One process's micro-batches through one phase, forward and backward."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from samestep.data.batches import detached
from samestep.engine.model import Model
from samestep.engine.overlap import sending_early
from samestep.engine.preparation import without_gradients
from samestep.engine.side_results import SideResults
from samestep.errors import InputError
from samestep.optim.loss_scale import LossScale
from samestep.parallel.exchange import Exchange, LocalSum, Terms, add_terms
from samestep.parallel.shards import is_sharded
from samestep.strides import dense_strides
from samestep.task import LossResult, Phase, Task
from samestep.tuning.memory_format import restore_strides, strides_to_keep

_NO_OVERLAP = nullcontext()


@dataclass
class MicroBatch:
    position: int
    indices: list[int]
    batch: Any
    is_padding: bool = False
    """Run only because sharded processes must all make the same number of passes."""
    outputs: dict[str, Any] = field(default_factory=dict)


class Logged(NamedTuple):
    position: int
    indices: list[int]
    weight: Tensor | float
    values: dict[str, Any]


@dataclass
class Work:
    """What one process gathers in one phase of one step."""

    step: int
    updates: bool
    whole: list[nn.Parameter]
    sharded: list[nn.Parameter]
    terms: LocalSum
    """For each micro-batch: the gradients of `whole`, the buffers' changes, and (weight, weighted loss, 1)."""
    shard_gradients: Terms
    side: SideResults = field(default_factory=SideResults)
    logged: list[Logged] = field(default_factory=list)
    own_weights: bool = False
    gave_outputs: bool = False


class Passes:
    def __init__(
        self,
        model: Model,
        phase: Phase,
        parameters: list[nn.Parameter],
        loss_scale: LossScale | None,
        update_only_reads: bool,
    ) -> None:
        self._model, self._setup = model, model.setup
        self._phase = phase
        self._loss_scale = loss_scale
        self._whole = [parameter for parameter in parameters if not is_sharded(parameter)]
        self._sharded = [parameter for parameter in parameters if is_sharded(parameter)]
        self._parameters = parameters
        own = set(parameters)
        self._foreign = [parameter for parameter in self._setup.task.parameters() if parameter not in own]
        self._num_micro_batches = len(self._setup.config.micro_batch_sizes)
        is_alone = self._setup.world.size == 1  # or else the update gets the exchange's copies
        self._rewrites_gradients = len(self._setup.own_positions) > 1 or (is_alone and not update_only_reads)
        self._strides = strides_to_keep(p for p in self._setup.task.parameters() if not is_sharded(p))
        self.has_hook = type(self._setup.task).after_update is not Task.after_update
        self.dtype = torch.float64 if any(p.dtype == torch.float64 for p in parameters) else torch.float32
        self._array_type = np.float64 if self.dtype == torch.float64 else np.float32
        self._num_other_terms = len(model.buffers.term_shapes()) + 1
        self._axes = torch.eye(3, dtype=self.dtype, device=self._setup.world.device).unbind()

    def begin(self, step: int) -> Work:
        updates = step % self._phase.every == 0
        whole = [parameter for parameter in self._whole if updates and parameter.requires_grad]
        sharded = [parameter for parameter in self._sharded if updates and parameter.requires_grad]
        terms = LocalSum(self._num_micro_batches, self._model.is_exact)
        return Work(step, updates, whole, sharded, terms, [None] * len(sharded))

    def compute(self, work: Work, micro_batches: list[MicroBatch], exchange: Exchange) -> None:
        world, buffers = self._setup.world, self._model.buffers
        if work.updates:
            for parameter in self._parameters:
                parameter.grad = self._model.stand_in(parameter).grad = None
        if buffers:
            buffers.remember()
        if self._strides:
            restore_strides(self._strides)
        world.in_training_pass = True
        try:
            with without_gradients(self._foreign + ([] if work.updates else self._parameters)), torch.enable_grad():
                for micro_batch in micro_batches:
                    self._compute_one(work, micro_batch, exchange if micro_batch is micro_batches[-1] else None)
        finally:
            world.in_training_pass = False

    def _compute_one(self, work: Work, micro_batch: MicroBatch, exchange: Exchange | None) -> None:
        """The `exchange` is given with the last micro-batch."""
        setup, model = self._setup, self._model
        setup.world.watchdog.beat("computing", work.step)
        setup.seed(work.step, micro_batch.position, "phase", self._phase.name)
        with setup.autocast():
            result = LossResult(model.call(self._phase._call, micro_batch.batch, micro_batch.outputs), self._phase.name)
        if result.outputs is not None:
            micro_batch.outputs.update(detached(result.outputs))
            work.gave_outputs = True
        samples = len(micro_batch.indices)
        weight = 0 if micro_batch.is_padding else samples if result.weight is None else self._read(result.weight)
        counts = isinstance(weight, Tensor) or weight != 0
        work.own_weights |= result.weight is not None

        # Ordinarily gradients pile up in `.grad`, which takes the least memory. The fixed tree, and a weight
        # applied afterwards, need each micro-batch's apart.
        apart = model.is_exact or result.weight is not None or model.shards is not None
        if apart and not model.is_exact:
            work.terms.add(micro_batch.position, _take_gradients(work.whole) + [None] * self._num_other_terms)
        # Applied after backward, so that fp16 never sees a large weight.
        factor = None if result.weight is None else weight / samples
        if work.updates and (counts or model.in_lockstep):
            model.expect_gradient_factor(weight / samples)
            with self._overlapping(work, exchange, factor):
                self._backward(result.loss, samples / setup.config.batch_size)
            if self._rewrites_gradients or factor is not None:
                _separate_gradients(work.whole)
        gradients: Terms = [None] * len(work.whole)
        if apart or exchange:
            gradients = _weigh(_take_gradients(work.whole), factor)
        if model.shards is not None:
            work.shard_gradients = add_terms(work.shard_gradients, model.shards.end_pass(work.sharded))

        others = _leave_out_if_zero(self._other_terms(micro_batch, result, weight), weight)
        work.terms.add(micro_batch.position, gradients + [term if counts else None for term in others])
        if counts and work.updates:
            self._note(work, micro_batch, result, weight)

    def _overlapping(
        self, work: Work, exchange: Exchange | None, factor: Tensor | float | None
    ) -> AbstractContextManager[None]:
        if exchange is None or not exchange.early_buckets or self._model.is_exact:
            return _NO_OVERLAP

        def take(positions: list[int]) -> Terms:
            latest = _take_gradients([work.whole[position] for position in positions])
            if factor is not None:  # the rest of the backward pass may still read this memory
                latest = _weigh([None if gradient is None else gradient.clone() for gradient in latest], factor)
            return add_terms(work.terms.take_some(positions), latest)

        return sending_early(exchange, work.whole, take)

    def _other_terms(self, micro_batch: MicroBatch, result: LossResult, weight: Tensor | float) -> Terms:
        buffers, axes = self._model.buffers, self._axes
        changes = (
            buffers.take_changes(is_first=micro_batch.position == 0 and not micro_batch.is_padding) if buffers else []
        )
        if self._setup.world.reads_freely:
            return [*changes, torch.from_numpy(np.array([weight, weight * result.loss.item(), 1], self._array_type))]
        # weight * (1, loss, 0) + (0, 0, 1), built without a copy from the host
        return [*changes, torch.addcmul(axes[0], axes[1], result.loss.detach()).mul_(weight).add_(axes[2])]

    def _read(self, weight: Any) -> Tensor | float:
        world = self._setup.world
        if isinstance(weight, Tensor) and weight.device == world.device and not world.reads_freely:
            return weight.detach().reshape(()).to(self.dtype)
        if (number := float(weight.detach() if isinstance(weight, Tensor) else weight)) < 0:
            raise InputError(f"Phase '{self._phase.name}' returned the weight {number}. A weight cannot be negative.")
        return number

    def _backward(self, loss: Tensor, share: float) -> None:
        if not loss.requires_grad:  # it used no trainable parameter
            return
        if self._loss_scale is not None:
            loss = loss.float() * self._loss_scale.value
        (loss if share == 1 else loss.to(self.dtype) * share).backward()

    def _note(self, work: Work, micro_batch: MicroBatch, result: LossResult, weight: Tensor | float) -> None:
        # Cloned, because a logged value may be a parameter that the update is about to change.
        values = {name: v.detach().clone() if isinstance(v, Tensor) else v for name, v in result.scalars.items()}
        values["loss"] = result.loss.detach()
        work.logged.append(Logged(micro_batch.position, micro_batch.indices, weight, values))
        if self.has_hook and (result.sums or result.gather) and weight != 0:
            work.side.add(micro_batch.position, result)


def _weigh(gradients: Terms, factor: Tensor | float | None) -> Terms:
    if factor is None:
        return gradients
    if present := [gradient for gradient in gradients if gradient is not None]:
        torch._foreach_mul_(present, factor)
    return _leave_out_if_zero(gradients, factor)


def _leave_out_if_zero(terms: Terms, weight: Tensor | float) -> Terms:
    """For a weight that stays on the device."""
    if isinstance(weight, Tensor):
        for term in (term for term in terms if term is not None):
            term.masked_fill_(weight == 0, -0.0)
    return terms


def _separate_gradients(parameters: list[nn.Parameter]) -> None:
    """After `a.view(...) + b.view(...)`, autograd leaves both gradients in the same memory."""
    seen = set()
    for parameter in parameters:
        if (gradient := parameter.grad) is not None and gradient.layout == torch.strided:
            if (address := gradient.untyped_storage().data_ptr()) in seen:
                parameter.grad = gradient.clone()
            seen.add(address)


def _take_gradients(parameters: list[nn.Parameter]) -> Terms:
    gradients: Terms = []
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is not None:
            parameter.grad = None
            if gradient.is_sparse:  # dense, it can be exchanged with the rest and suits every optimiser
                dense = gradient.coalesce().to_dense()
                gradient = dense.new_empty_strided(dense.shape, dense_strides(parameter)).copy_(dense)
        gradients.append(gradient)
    return gradients
