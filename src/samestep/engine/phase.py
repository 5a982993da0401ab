"""One phase of one step: its micro-batches, the one exchange between processes, and the update."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samestep.data.batches import detached
from samestep.engine.agreement import Agreement
from samestep.engine.buffers import Buffers
from samestep.engine.setup import Setup
from samestep.engine.side_results import SideResults
from samestep.errors import InputError
from samestep.optim.loss_scale import LossScale
from samestep.optim.optimizer import Optimizer
from samestep.optim.schedules import Schedule
from samestep.parallel.exchange import Exchange, LocalSum, Terms, dense_strides
from samestep.task import LossResult, Phase, Task


@dataclass
class MicroBatch:
    position: int
    indices: list[int]
    batch: Any
    outputs: dict[str, Any] = field(default_factory=dict)


class Logged(NamedTuple):
    position: int
    indices: list[int]
    weight: Tensor | float
    values: dict[str, Any]


class Verdict(NamedTuple):
    """How an update went, as all processes see it. Until it is read, it is a row of a tensor on the device."""

    weight: float
    weighted_loss: float
    micro_batches: float
    grad_norm: float
    updated: float
    backed_off: float = 0.0
    loss_scale: float | None = None


class PhaseRecord(NamedTuple):
    step: int
    phase: str
    lr: float
    verdict: Tensor
    logged: list[Logged]
    """This process's micro-batches only."""
    had_gradient: bool


@dataclass
class _Pass:
    """What one process gathers while it goes through its micro-batches."""

    step: int
    updates: bool
    trainable: list[nn.Parameter]
    terms: LocalSum
    side: SideResults = field(default_factory=SideResults)
    logged: list[Logged] = field(default_factory=list)
    own_weights: bool = False
    gave_outputs: bool = False


class PhaseRunner:
    def __init__(
        self,
        setup: Setup,
        phase: Phase,
        parameters: list[nn.Parameter],
        optimizer: Optimizer | None,
        schedule: Schedule,
        buffers: Buffers,
    ) -> None:
        self.phase = phase
        self.optimizer = optimizer
        self.loss_scale = LossScale(setup.world.device) if setup.config.precision == "fp16" else None
        self.has_outputs: bool | None = None
        self._setup = setup
        self._schedule = schedule
        self._buffers = buffers
        self._parameters = parameters
        own = set(parameters)
        self._foreign = [parameter for parameter in setup.task.parameters() if parameter not in own]
        self._num_micro_batches = len(setup.config.micro_batch_sizes)
        self._exchanges: dict[bool, tuple[list[int], Exchange]] = {}
        self._has_hook = type(setup.task).after_update is not Task.after_update
        is_double = any(parameter.dtype == torch.float64 for parameter in parameters)
        # A micro-batch's totals are weight * (1, loss, 0) + (0, 0, 1), built without a copy from the host.
        self._unit = torch.eye(3, dtype=torch.float64 if is_double else torch.float32, device=setup.world.device)
        self._units = self._unit.unbind()

    def runs_at(self, step: int) -> bool:
        return self.phase._covers(step) and (step % self.phase.every == 0 or self.has_outputs is not False)

    def run(
        self, step: int, micro_batches: list[MicroBatch], positions: range, agreement: Agreement
    ) -> PhaseRecord | None:
        world = self._setup.world
        updates = step % self.phase.every == 0
        trainable = [parameter for parameter in self._parameters if parameter.requires_grad] if updates else []
        work = _Pass(step, updates, trainable, LocalSum(self._num_micro_batches, self._setup.config.bitwise))
        exchange = self._exchange_for(work)
        try:
            if not world.has_failed:
                self._compute(work, micro_batches)
        except Exception as error:
            world.hold_failure(error)
        parts = exchange.nothing(positions) if world.has_failed else work.terms.take()
        counts = [work.own_weights, work.gave_outputs, bool(work.side), *agreement.own_counts()]
        totals, (own_weights, gave_outputs, gave_side, *heard) = exchange.sum(parts, counts)
        del parts
        agreement.hear(heard)
        self.has_outputs = bool(self.has_outputs or gave_outputs)
        if updates:
            return self._update(work, totals, bool(own_weights), bool(gave_side))
        if gave_outputs and self._buffers and (scalars := totals[-1]) is not None:
            self._buffers.commit(totals[:-1], scalars[2], scalars[1].isfinite() & (scalars[0] > 0), world)
        return None

    def _exchange_for(self, work: _Pass) -> Exchange:
        """Its layout follows from which parameters are trainable now, and from nothing that happened before."""
        key = list(map(id, work.trainable))
        if work.updates not in self._exchanges or self._exchanges[work.updates][0] != key:
            like = [*work.trainable, *self._buffers.term_shapes(), self._units[0]]
            exact = self._setup.config.bitwise
            exchange = Exchange(self._setup.world, like, self._num_micro_batches, exact, 3 + Agreement.LENGTH)
            self._exchanges[work.updates] = (key, exchange)
        return self._exchanges[work.updates][1]

    def _compute(self, work: _Pass, micro_batches: list[MicroBatch]) -> None:
        for parameter in work.trainable and self._parameters:
            parameter.grad = None
        # Gradients pass through the other modules, but none are computed for them.
        held = [p for p in self._foreign + ([] if work.updates else self._parameters) if p.requires_grad]
        for parameter in held:
            parameter.requires_grad = False
        try:
            if self._buffers:
                self._buffers.remember()
            with torch.enable_grad():
                for micro_batch in micro_batches:
                    self._compute_one(work, micro_batch, is_last=micro_batch is micro_batches[-1])
        finally:
            for parameter in held:
                parameter.requires_grad = True

    def _compute_one(self, work: _Pass, micro_batch: MicroBatch, *, is_last: bool) -> None:
        setup = self._setup
        setup.world.watchdog.beat("computing", work.step)
        setup.seed(work.step, micro_batch.position, "phase", self.phase.name)
        with setup.autocast():
            result = self.phase._run(micro_batch.batch, micro_batch.outputs)
        if result.outputs is not None:
            micro_batch.outputs.update(detached(result.outputs))
            work.gave_outputs = True
        samples = len(micro_batch.indices)
        weight = samples if result.weight is None else self._read_weight(result.weight)
        counts = isinstance(weight, Tensor) or weight != 0
        work.own_weights |= result.weight is not None

        # Ordinarily gradients pile up in `.grad`, which takes the least memory. The fixed tree, and a weight
        # applied afterwards, need each micro-batch's apart.
        apart = setup.config.bitwise or result.weight is not None
        earlier = _take_gradients(work.trainable) if apart and not setup.config.bitwise else None
        if counts and work.updates:
            self._backward(result.loss, samples / setup.config.batch_size)
        gradients = _take_gradients(work.trainable) if apart or is_last else [None] * len(work.trainable)
        if result.weight is not None and (present := [g for g in gradients if g is not None]):
            torch._foreach_mul_(present, weight / samples)  # after backward, so that fp16 never sees a large weight

        loss = result.loss.detach()
        changes = self._buffers.take_changes(is_first=micro_batch.position == 0) if self._buffers else []
        terms = [*gradients, *changes, (self._units[1] * loss).add_(self._units[0]).mul_(weight).add_(self._units[2])]
        if isinstance(weight, Tensor):
            for term in (term for term in terms if term is not None):
                term.masked_fill_(weight == 0, -0.0)
        work.terms.add(micro_batch.position, terms if counts else [None] * len(terms))
        if earlier is not None:
            work.terms.add(micro_batch.position, earlier + [None] * (len(terms) - len(earlier)))
        if counts and work.updates:
            self._note(work, micro_batch, result, weight)

    def _read_weight(self, weight: Any) -> Tensor | float:
        if isinstance(weight, Tensor) and not (weight.is_cpu and self._setup.world.reads_freely):
            return weight.detach().reshape(()).to(self._unit.dtype)
        if (number := float(weight.detach() if isinstance(weight, Tensor) else weight)) < 0:
            raise InputError(f"Phase '{self.phase.name}' returned the weight {number}. A weight cannot be negative.")
        return number

    def _backward(self, loss: Tensor, share: float) -> None:
        if not loss.requires_grad:  # it used no trainable parameter
            return
        if self.loss_scale is not None:
            loss = loss.float() * self.loss_scale.value
        (loss if share == 1 else loss.to(self._unit.dtype) * share).backward()

    def _note(self, work: _Pass, micro_batch: MicroBatch, result: LossResult, weight: Tensor | float) -> None:
        # Cloned, because a logged value may be a parameter that the update is about to change.
        values = {name: v.detach().clone() if isinstance(v, Tensor) else v for name, v in result.scalars.items()}
        work.logged.append(
            Logged(micro_batch.position, micro_batch.indices, weight, {"loss": result.loss.detach(), **values})
        )
        if self._has_hook and (result.sums or result.gather) and weight != 0:
            work.side.add(micro_batch.position, result)

    @torch.no_grad()
    def _update(self, work: _Pass, totals: Terms, own_weights: bool, gave_side: bool) -> PhaseRecord:
        world, optimizer = self._setup.world, self.optimizer
        gradients = [gradient for gradient in totals[: len(work.trainable)] if gradient is not None]
        scalars = totals[-1] if totals[-1] is not None else torch.zeros_like(self._units[0])
        verdict, updated = self._judge(gradients, scalars, own_weights)
        if self._buffers:
            self._buffers.commit(totals[len(work.trainable) : -1], scalars[2], updated, world)
        lr = self._schedule(work.step)
        # A fused optimiser skips on the device. Otherwise the host must learn the verdict, which is the one wait.
        blind = not world.reads_freely and not self._has_hook and (optimizer is None or optimizer.is_fused)
        if blind or updated:
            side = (
                work.side.combine(world, self._num_micro_batches, self._setup.config.bitwise) if gave_side else ({}, {})
            )
            try:
                for parameter, gradient in zip(work.trainable, totals, strict=False):
                    parameter.grad = gradient
                if self._has_hook or (optimizer is not None and not optimizer.is_built_in):
                    self._setup.seed(work.step, "update", self.phase.name)
                if optimizer is not None and gradients:
                    optimizer.step(lr, skip=~updated if blind else None)
                if self._has_hook:
                    self._setup.task.after_update(self.phase.name, *side)
            except Exception as error:
                world.hold_failure(error)
        return PhaseRecord(work.step, self.phase.name, lr, verdict, work.logged, bool(gradients) or optimizer is None)

    def _judge(self, gradients: list[Tensor], scalars: Tensor, own_weights: bool) -> tuple[Tensor, Tensor]:
        """Brings the gradients to their final scale. Returns the row of a `Verdict`, and whether to update."""
        weight, weighted_loss, micro_batches = scalars.unbind()
        norm = _norm(gradients, scalars)
        factor = self._setup.config.batch_size / weight if own_weights else None
        if self.loss_scale is not None:
            factor = (1 if factor is None else factor) / self.loss_scale.value
        if factor is not None:
            norm = norm * factor
        if self.optimizer is not None and (limit := self.optimizer.settings.clip_norm):
            factor = (1 if factor is None else factor) * (limit / (norm + 1e-6)).clamp(max=1)
        if factor is not None and gradients:
            torch._foreach_mul_(gradients, factor)
        updated = (weighted_loss.abs() + norm < math.inf) & (weight > 0)
        row = [weight, weighted_loss, micro_batches, norm, updated]
        if self.loss_scale is not None:
            overflowed = weighted_loss.isfinite() & (weight > 0) & ~updated
            row += [self.loss_scale.adapt(updated, overflowed), self.loss_scale.value]
        return torch.stack(row), updated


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


def _norm(gradients: list[Tensor], like: Tensor) -> Tensor:
    if not gradients:
        return like.new_zeros(())
    widened = [g.float() if g.element_size() < 4 else g for g in gradients]
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(widened)))
