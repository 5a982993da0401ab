"""One phase of one step: its passes, the one exchange between processes, and the update."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from samestep.engine.agreement import Agreement
from samestep.engine.judge import Judge, Verdict
from samestep.engine.model import Model
from samestep.engine.passes import Logged, MicroBatch, Passes, Work
from samestep.optim.accumulation import Gradients
from samestep.optim.loss_scale import LossScale
from samestep.optim.optimizer import Optimizer
from samestep.optim.schedules import Schedule
from samestep.parallel.exchange import Exchange, Terms
from samestep.task import Phase


class PhaseRecord(NamedTuple):
    step: int
    phase: str
    latest: dict[str, float]
    """Logged as they last stood, such as the rate."""
    verdict: Verdict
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
        only_reads = optimizer is None or (optimizer.is_fused and not optimizer.settings.clip_norm)
        self._passes = Passes(model, phase, parameters, self.loss_scale, only_reads and self.loss_scale is None)
        self._no_scalars = torch.zeros(3, dtype=self._passes.dtype, device=self._world.device)
        self._judge = Judge(model, parameters, optimizer, self.loss_scale)
        self._num_micro_batches = len(self._setup.config.micro_batch_sizes)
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
                self._passes.compute(work, micro_batches, exchange)
        except Exception as error:
            self._model.hold_failure(error)
        self._setup.stopwatch.switch("exchange")
        parts = exchange.nothing(own) if self._world.has_failed else work.terms.take()
        counts = [work.own_weights, work.gave_outputs, bool(work.side), *agreement.own_counts()]
        totals, (own_weights, gave_outputs, gave_side, *heard) = exchange.sum(parts, counts)
        del parts
        self._setup.stopwatch.switch("compute")
        agreement.hear(heard)
        self.has_outputs = bool(self.has_outputs or gave_outputs)
        if work.updates:
            with torch.no_grad():
                return self._update(work, totals, bool(own_weights), bool(gave_side))
        if gave_outputs and self._model.buffers and (scalars := totals[-1]) is not None:
            self._model.buffers.commit(totals[:-1], scalars[2], scalars[1].isfinite() & (scalars[0] > 0), self._world)
        return None

    def _exchange_for(self, work: Work) -> Exchange:
        """Its layout follows from which parameters are trainable now, and from nothing that happened before."""
        key, model = list(map(id, work.whole)), self._model
        if work.updates not in self._exchanges or self._exchanges[work.updates][0] != key:
            like = [*work.whole, *model.buffers.term_shapes(), self._no_scalars]
            # In lockstep, backward has collectives of its own, and the order of all must be the same everywhere.
            early = 0 if model.in_lockstep else len(work.whole)
            exchange = Exchange(self._world, like, self._num_micro_batches, model.is_exact, 3 + Agreement.LENGTH, early)
            self._exchanges[work.updates] = (key, exchange)
        return self._exchanges[work.updates][1]

    def _update(self, work: Work, totals: Terms, own_weights: bool, gave_side: bool) -> PhaseRecord:
        model, world, optimizer = self._model, self._world, self.optimizer
        slots = [*zip(work.whole, totals, strict=False), *zip(work.sharded, work.shard_gradients, strict=True)]
        used = [(parameter, gradient) for parameter, gradient in slots if gradient is not None]
        scalars, changes = self._no_scalars if totals[-1] is None else totals[-1], totals[len(work.whole) : -1]
        verdict, norm = self._judge.judge(used, scalars, changes, own_weights)
        if model.buffers:
            model.buffers.commit(changes, scalars[2], verdict.updated, world)
        latest = {} if optimizer is None else {"lr": self._schedule(work.step)}
        # A fused optimiser skips on the device. Otherwise the host must learn the verdict, which is the one wait.
        blind = not world.reads_freely and not self._passes.has_hook and (optimizer is None or optimizer.skips_itself)
        if blind or verdict.updated:
            side = work.side.combine(world, self._num_micro_batches, model.is_exact) if gave_side else ({}, {})
            try:
                if self._passes.has_hook or (optimizer is not None and optimizer.may_draw):
                    self._setup.seed(work.step, "update", self.phase.name)
                if optimizer is not None and used:
                    self._step(optimizer, used, latest["lr"], norm, ~verdict.updated if blind else None)
                if self._passes.has_hook:
                    self._setup.task.after_update(self.phase.name, *side)
            except Exception as error:
                model.hold_failure(error, others_wait=optimizer is not None and optimizer.is_partitioned)
        if optimizer is not None and optimizer.accumulator is not None:
            latest |= optimizer.accumulator.logged_values()
        return PhaseRecord(work.step, self.phase.name, latest, verdict, work.logged, bool(used) or optimizer is None)

    def _step(
        self, optimizer: Optimizer, used: Gradients, lr: float, norm: Tensor | float, skip: Tensor | None
    ) -> None:
        if optimizer.accumulator is not None:
            if not (used := optimizer.accumulator.add(used)):
                return
            norm = self._judge.clip(used)
        for parameter, gradient in used:
            self._model.stand_in(parameter).grad = gradient
        optimizer.step(lr, norm, skip)
