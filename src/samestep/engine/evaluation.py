"""Evaluation in which every sample counts once: the batches are fixed first, and only then shared out."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from samestep.data import loader
from samestep.data.batches import on_cpu, to_device
from samestep.data.reading import BadSample, Loaded, Request
from samestep.engine import totals
from samestep.engine.agreement import Agreement
from samestep.engine.layout import EvaluationPlan
from samestep.engine.media import Items, MediaTray, first_of_each
from samestep.engine.metric_objects import MetricObjects, MetricResult, is_metric
from samestep.engine.preparation import evaluation_mode
from samestep.engine.state import RunState
from samestep.errors import InputError, RunError
from samestep.parallel import tree


@dataclass
class _Tally:
    """What some neighbouring batches add up to."""

    samples: int = 0
    results: dict[str, Any] = field(default_factory=dict)
    metric_states: dict[str, Any] = field(default_factory=dict)
    bad_samples: list[BadSample] = field(default_factory=list)

    def join(self, later: "_Tally") -> "_Tally":
        return _Tally(
            self.samples + later.samples,
            totals.join_totals(self.results, later.results),
            totals.join_totals(self.metric_states, later.metric_states),
            self.bad_samples + later.bad_samples,
        )


@dataclass
class Evaluation:
    values: dict[str, Any] = field(default_factory=lambda: {"samples": 0})
    media: Items = field(default_factory=dict)
    bad_samples: list[BadSample] = field(default_factory=list)
    lengths: dict[str, int] = field(default_factory=dict)
    is_summarized: bool = True


class Evaluator:
    def __init__(self, state: RunState) -> None:
        self._model = state.model
        self._setup = state.setup
        self._metrics = MetricObjects(state.setup.task)
        self._media = MediaTray()
        self._filler: Loaded | None = None

    def run(self, agreement: Agreement | None = None, *, trial: bool = False) -> Evaluation | None:
        """A collective. Returns None if the `agreement` asked to stop. A `trial` takes one batch of each set."""
        task = self._setup.task
        evaluation = Evaluation()
        with self._chosen_weights(), evaluation_mode(task), torch.no_grad(), self._media.attached_to(task):
            for name, dataset in self._setup.job._val_sets.items():
                with self._metrics.in_use():
                    label = f"validation '{name}'" if name else "validation"
                    tally = self._tally(name, label, dataset, agreement, trial)
                    if tally is None:
                        self._media.take()
                        return None
                    evaluation.lengths[label] = self._setup.layout.val_length(name)
                    self._summarize(name, tally, evaluation, trial)
        evaluation.media = self._setup.world.fold(self._media.take(), first_of_each)
        evaluation.values, evaluation.is_summarized = self._setup.world.broadcast(
            (evaluation.values, evaluation.is_summarized)
        )
        return evaluation

    @contextlib.contextmanager
    def _chosen_weights(self) -> Iterator[None]:
        """The average is evaluated inside the live task, so that the task's other attributes are up to date."""
        ema, buffers, shards = self._model.ema, self._model.buffers, self._model.shards
        pairs = ema.pairs() if ema is not None and self._setup.config.eval.weights == "ema" else []
        # A whole parameter can point at its average. Buffers get written to, and FSDP knows its shards by address.
        lent = [shards is None and isinstance(live, torch.nn.Parameter) for _, live in pairs]
        lent = [lends and average.device == live.device for (average, live), lends in zip(pairs, lent, strict=True)]
        live_data = [
            live.data if lends else live.data.to(average.device, copy=True)
            for (average, live), lends in zip(pairs, lent, strict=True)
        ]

        def put(values: list[torch.Tensor]) -> None:
            for (_, live), lends, value in zip(pairs, lent, values, strict=True):
                live.data = value if lends else live.data.copy_(value)

        put([average.data for average, _ in pairs])
        try:
            buffers.remember()
            yield
        finally:
            buffers.restore()
            put(live_data)

    def _tally(self, name: str, label: str, dataset: Any, agreement: Agreement | None, trial: bool) -> _Tally | None:
        setup, world = self._setup, self._setup.world
        plan = setup.layout.evaluation_plan(name, setup.config.eval.batch_size or 1, trial=trial)
        padding = plan.turns - len(plan.own) if self._model.shards is not None else 0
        stream = loader.stream(
            setup.reader(dataset, label, training=False),
            (Request(("eval", name, n, "load"), plan.indices(n)) for n in [*plan.own, *[plan.first] * padding]),
            workers=min(setup.workers, len(plan.own)) if len(plan.own) > 2 else 0,
            ahead=2,
            pin=world.device.type == "cuda",
            bitwise=setup.config.bitwise,
        )
        sums = tree.TreeSum(plan.batches, _Tally.join)
        pending = None
        with contextlib.closing(stream):
            for turn in range(plan.turns):
                self._take_turn(name, plan, turn, stream, sums)
                if agreement is not None:  # heard one turn late, so that no process waits for another's batch
                    if pending is not None:
                        agreement.hear(pending())
                    if agreement.stop_reason:
                        return None
                    pending = world.add_counts_later(agreement.own_counts())
        if agreement is not None and pending is not None:
            agreement.hear(pending())
        world.raise_failures()

        def join(earlier: list[tree.Part[_Tally]], later: list[tree.Part[_Tally]]) -> list[tree.Part[_Tally]]:
            try:
                return tree.merge([*earlier, *later], plan.batches, _Tally.join)
            except Exception as error:
                world.hold_failure(error)
                return []

        parts = world.fold(on_cpu(sums.parts), join)
        world.raise_failures()
        return parts[0].value

    def _take_turn(
        self, name: str, plan: EvaluationPlan, turn: int, stream: Iterator[Loaded], sums: tree.TreeSum[_Tally]
    ) -> None:
        """Sharded processes must all make a pass at each turn, so one without a batch makes one for nothing."""
        world, is_sharded, loaded = self._setup.world, self._model.shards is not None, None
        world.watchdog.beat("evaluating")
        try:
            if is_sharded or (turn < len(plan.own) and not world.has_failed):
                loaded = next(stream)
        except Exception as error:
            world.hold_failure(error)
        if is_sharded:
            self._filler = loaded if loaded is not None and loaded.indices else self._filler
            with world.together():
                if self._filler is None:
                    raise RunError("Under sharding: full, a rank's first validation batch needs a readable sample.")
        try:
            if loaded is not None:
                tally = self._evaluate_batch(name, plan.own[turn] if turn < len(plan.own) else plan.first, loaded)
                if not loaded.indices and self._filler is not None:
                    self._evaluate_batch(name, plan.first, self._filler)
                if turn < len(plan.own):
                    sums.add(plan.own[turn], tally)
        except Exception as error:
            self._model.hold_failure(error)

    def _evaluate_batch(self, name: str, number: int, loaded: Loaded) -> _Tally:
        if not loaded.indices:
            return _Tally(bad_samples=loaded.bad)
        setup, samples = self._setup, len(loaded.indices)
        batch = to_device(loaded.batch, setup.world.device)
        setup.seed("eval", name, number)
        with setup.autocast():
            returned = self._model.call(setup.task.evaluate, batch)
        self._model.buffers.restore()
        if self._model.shards is not None:
            self._model.shards.end_pass()
        returned = {} if returned is None else {"": returned} if is_metric(returned) else returned
        if not isinstance(returned, Mapping):
            raise InputError(
                f"evaluate must return a dict, such as {{'accuracy': ...}}, not {type(returned).__name__}."
            )
        results = {
            key: self._metrics.refer_to(key, value) if is_metric(value) else totals.make_total(key, value, samples)
            for key, value in returned.items()
        }
        return _Tally(samples, results, self._metrics.take_states(), loaded.bad)

    def _summarize(self, name: str, tally: _Tally, evaluation: Evaluation, trial: bool) -> None:
        setup = self._setup
        evaluation.bad_samples += tally.bad_samples
        evaluation.values["samples"] += tally.samples
        prefix = f"{name}/" if name else ""
        evaluation.values[f"{prefix}samples"] = tally.samples
        if tally.samples == 0:
            evaluation.is_summarized = False
            return
        with setup.world.together():
            setup.world.watchdog.beat("summarizing")
            setup.seed("eval", name, "summarize")
            try:
                self._metrics.put_states(tally.metric_states)
                values: dict[str, Any] = {}
                for key, total in tally.results.items():
                    values |= (
                        self._metrics.compute(key, total) if isinstance(total, MetricResult) else {key: total.value()}
                    )
                summary = setup.task.summarize(values)
            except (ValueError, ArithmeticError, IndexError, AssertionError, RuntimeError):
                if not trial:
                    raise
                summary, evaluation.is_summarized = {}, False  # it may need more than one batch
            evaluation.values |= {prefix + key: value for key, value in totals.as_numbers(summary).items()}
