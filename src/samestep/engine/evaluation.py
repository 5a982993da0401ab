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
from samestep.engine.media import Items, MediaTray, first_of_each
from samestep.engine.metric_objects import MetricObjects, MetricResult, is_metric
from samestep.engine.preparation import evaluation_mode
from samestep.engine.state import RunState
from samestep.errors import InputError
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
        self._state = state
        self._setup = state.setup
        self._metrics = MetricObjects(state.setup.task)
        self._media = MediaTray()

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
                    evaluation.lengths[label] = len(dataset)
                    self._summarize(name, tally, evaluation, trial)
        evaluation.media = first_of_each(self._setup.world.gather(self._media.take()))
        evaluation.values, evaluation.is_summarized = self._setup.world.broadcast(
            (evaluation.values, evaluation.is_summarized)
        )
        return evaluation

    @contextlib.contextmanager
    def _chosen_weights(self) -> Iterator[None]:
        """The average is evaluated inside the live task, so that the task's other attributes are up to date."""
        ema, buffers = self._state.ema, self._state.buffers
        pairs = ema.pairs() if ema is not None and self._setup.config.eval.weights == "ema" else []
        live_data = [live.data for _, live in pairs]
        for average, live in pairs:
            live.data = average.data if isinstance(live, torch.nn.Parameter) else average.clone()
        try:
            buffers.remember()
            yield
        finally:
            buffers.restore()
            for data, (_, live) in zip(live_data, pairs, strict=True):
                live.data = data

    def _tally(self, name: str, label: str, dataset: Any, agreement: Agreement | None, trial: bool) -> _Tally | None:
        setup, world = self._setup, self._setup.world
        size, length = setup.config.eval.batch_size or 1, len(dataset)
        batches = 1 if trial else -(-length // size)
        own = tree.share(batches, world.rank, world.size)
        requests = (Request(("eval", name, n, "load"), list(range(n * size, min((n + 1) * size, length)))) for n in own)
        stream = loader.stream(
            setup.reader(dataset, label, training=False),
            requests,
            workers=min(setup.workers, len(own)) if len(own) > 2 else 0,
            ahead=2,
            pin=world.device.type == "cuda",
            bitwise=setup.config.bitwise,
        )
        sums = tree.TreeSum(batches, _Tally.join)
        pending = None
        with contextlib.closing(stream):
            for turn in range(-(-batches // world.size)):
                try:
                    if turn < len(own) and not world.has_failed:
                        world.watchdog.beat("evaluating")
                        sums.add(own[turn], self._evaluate_batch(name, own[turn], next(stream)))
                except Exception as error:
                    world.hold_failure(error)
                if agreement is not None:  # heard one turn late, so that no process waits for another's batch
                    if pending is not None:
                        agreement.hear(pending())
                    if agreement.stop_reason:
                        return None
                    pending = world.add_counts_later(agreement.own_counts())
        if agreement is not None and pending is not None:
            agreement.hear(pending())
        world.raise_failures()
        parts = [part for gathered in world.gather(on_cpu(sums.parts)) for part in gathered]
        with world.together():
            tally = tree.finish(parts, batches, _Tally.join)
        return tally

    def _evaluate_batch(self, name: str, number: int, loaded: Loaded) -> _Tally:
        if not loaded.indices:
            return _Tally(bad_samples=loaded.bad)
        setup, samples = self._setup, len(loaded.indices)
        batch = to_device(loaded.batch, setup.world.device)
        setup.seed("eval", name, number)
        with setup.autocast():
            returned = setup.task.evaluate(batch)
        self._state.buffers.restore()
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
