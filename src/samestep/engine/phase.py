"""One phase of one step: its passes, the one exchange between processes, and the update."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from samestep.engine.agreement import Agreement
from samestep.engine.model import Model
from samestep.engine.passes import Logged, MicroBatch, Passes, Work
from samestep.optim.lamb import whole_norms
from samestep.optim.loss_scale import LossScale
from samestep.optim.optimizer import Optimizer
from samestep.optim.schedules import Schedule
from samestep.parallel.exchange import Exchange, Terms
from samestep.task import Phase


class Verdict(NamedTuple):
    """How an update went, as all processes see it. Until it is read, it is a row of a tensor on the device."""

    weight: float
    weighted_loss: float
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


class PhaseRunner:
    def __init__(
        self,
        model: Model,
        phase: Phase,
        parameters: list[nn.Parameter],
        optimizer: Optimizer | None,
        schedule: Schedule,
    ) -> None:
        self._model, self._setup, self._world = model, model.setup, model.setup.world
        self.phase = phase
        self.optimizer = optimizer
        self.loss_scale = LossScale(self._world.device) if self._setup.config.precision == "fp16" else None
        self.has_outputs: bool | None = None
        self._schedule = schedule
        self._passes = Passes(model, phase, parameters, self.loss_scale)
        self._num_micro_batches = len(self._setup.config.micro_batch_sizes)
        self._no_scalars = torch.zeros(3, dtype=self._passes.dtype, device=self._world.device)
        self._exchanges: dict[bool, tuple[list[int], Exchange]] = {}

    def runs_at(self, step: int) -> bool:
        return self.phase._covers(step) and (step % self.phase.every == 0 or self.has_outputs is not False)

    def run(self, step: int, micro_batches: list[MicroBatch], own: range, agreement: Agreement) -> PhaseRecord | None:
        if self._model.in_lockstep:
            agreement.confer()  # no process may enter its passes if another has failed
        work = self._passes.begin(step)
        exchange = self._exchange_for(work)
        try:
            if self._model.in_lockstep or not self._world.has_failed:
                self._passes.compute(work, micro_batches)
        except Exception as error:
            self._model.hold_failure(error)
        parts = exchange.nothing(own) if self._world.has_failed else work.terms.take()
        counts = [work.own_weights, work.gave_outputs, bool(work.side), *agreement.own_counts()]
        totals, (own_weights, gave_outputs, gave_side, *heard) = exchange.sum(parts, counts)
        del parts
        agreement.hear(heard)
        self.has_outputs = bool(self.has_outputs or gave_outputs)
        if work.updates:
            return self._update(work, totals, bool(own_weights), bool(gave_side))
        if gave_outputs and self._model.buffers and (scalars := totals[-1]) is not None:
            self._model.buffers.commit(totals[:-1], scalars[2], scalars[1].isfinite() & (scalars[0] > 0), self._world)
        return None

    def _exchange_for(self, work: Work) -> Exchange:
        """Its layout follows from which parameters are trainable now, and from nothing that happened before."""
        key = list(map(id, work.whole))
        if work.updates not in self._exchanges or self._exchanges[work.updates][0] != key:
            like = [*work.whole, *self._model.buffers.term_shapes(), self._no_scalars]
            exchange = Exchange(self._world, like, self._num_micro_batches, self._model.is_exact, 3 + Agreement.LENGTH)
            self._exchanges[work.updates] = (key, exchange)
        return self._exchanges[work.updates][1]

    @torch.no_grad()
    def _update(self, work: Work, totals: Terms, own_weights: bool, gave_side: bool) -> PhaseRecord:
        model, world, optimizer, has_hook = self._model, self._world, self.optimizer, self._passes.has_hook
        slots = [*zip(work.whole, totals, strict=False), *zip(work.sharded, work.shard_gradients, strict=True)]
        used = [(parameter, gradient) for parameter, gradient in slots if gradient is not None]
        weight, weighted_loss, micro_batches = (self._no_scalars if totals[-1] is None else totals[-1]).unbind()
        changes = totals[len(work.whole) : -1]
        is_sound = (weighted_loss.abs() + model.buffers.size_of_changes(changes) < math.inf) & (weight > 0)
        gradients = [gradient for _, gradient in used]
        verdict, updated, norm = self._judge(gradients, weight, weighted_loss, is_sound, own_weights)
        if model.buffers:
            model.buffers.commit(changes, micro_batches, updated, world)
        lr = self._schedule(work.step)
        # A fused optimiser skips on the device. Otherwise the host must learn the verdict, which is the one wait.
        blind = not world.reads_freely and not has_hook and (optimizer is None or optimizer.is_fused)
        if blind or updated:
            side = work.side.combine(world, self._num_micro_batches, model.is_exact) if gave_side else ({}, {})
            try:
                for parameter, gradient in used:
                    model.stand_in(parameter).grad = gradient
                if has_hook or (optimizer is not None and not optimizer.is_built_in):
                    self._setup.seed(work.step, "update", self.phase.name)
                if optimizer is not None and used:
                    optimizer.step(lr, norm, skip=~updated if blind else None)
                if has_hook:
                    self._setup.task.after_update(self.phase.name, *side)
            except Exception as error:
                model.hold_failure(error, others_wait=optimizer is not None and optimizer.is_partitioned)
        return PhaseRecord(work.step, self.phase.name, lr, verdict, work.logged, bool(used) or optimizer is None)

    def _judge(
        self, gradients: list[Tensor], weight: Tensor, weighted_loss: Tensor, is_sound: Tensor, own_weights: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Brings the gradients to their final scale. Returns a `Verdict`'s row, whether to update, and their norm."""
        norms = whole_norms if self._model.shards is None else self._model.shards.norms
        widened = [gradient.float() if gradient.element_size() < 4 else gradient for gradient in gradients]
        norm = final_norm = torch.linalg.vector_norm(norms(widened)) if gradients else self._no_scalars[0]
        factor = self._setup.config.batch_size / weight if own_weights else None
        if self.loss_scale is not None:
            factor = (1 if factor is None else factor) / self.loss_scale.value
        if factor is not None:
            norm = final_norm = norm * factor
        if self.optimizer is not None and (limit := self.optimizer.settings.clip_norm):
            clipping = (limit / (norm + 1e-6)).clamp(max=1)
            factor, final_norm = (1 if factor is None else factor) * clipping, norm * clipping
        if factor is not None and gradients:
            torch._foreach_mul_(gradients, factor)
        updated = is_sound & (norm < math.inf)
        row = [weight, weighted_loss, norm, updated]
        if self.loss_scale is not None:
            row += [self.loss_scale.adapt(updated, overflowed=is_sound & ~updated), self.loss_scale.value]
        return torch.stack(row), updated, final_norm
