"""The evaluation loop. Its batches are fixed first, and only then shared out."""

import contextlib
import copy
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from samestep.cpu_kernels.tuning import Tuning
from samestep.data.assignment import EvaluationShare
from samestep.data.batches import on_cpu, to_device
from samestep.data.reading import BadSample, Loaded
from samestep.data.source import ValidationSource
from samestep.engine.buffers import Buffers
from samestep.engine.evaluation import totals
from samestep.engine.evaluation.metric_objects import MetricObjects, MetricResult, is_metric
from samestep.engine.flags import StepFlags
from samestep.engine.trial import is_layout_to_blame
from samestep.errors import InputError, RunError
from samestep.logs.media import Media, MediaBuffer, first_of_each
from samestep.modes import evaluation_mode
from samestep.optim.ema import Ema
from samestep.parallel import tree
from samestep.parallel.parallelism import FullySharded, Parallelism
from samestep.task import Task

NEEDING_MORE_DATA = (ValueError, ArithmeticError, IndexError, AssertionError, RuntimeError)
"""What a `summarize` may raise if it is given only a part of the set."""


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
    media: Media = field(default_factory=dict)
    bad_samples: list[BadSample] = field(default_factory=list)
    lengths: dict[str, int] = field(default_factory=dict)
    is_summarized: bool = True
    higher_is_better: dict[str, bool] = field(default_factory=dict)
    """For the values of metric objects that declare it."""


class Evaluator:
    def __init__(
        self,
        task: Task,
        source: ValidationSource,
        parallelism: Parallelism,
        buffers: Buffers,
        average: Ema | None,
        tuning: Tuning,
        seed: Callable[..., None],
        autocast: Callable[[], contextlib.AbstractContextManager[Any]],
        evaluation_weights: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        """With an `average`, that is evaluated in place of the live weights."""
        self._task, self.source, self._parallelism, self._world = task, source, parallelism, parallelism.world
        self._buffers, self._average, self._seed, self._autocast = buffers, average, seed, autocast
        self._tuning, self._evaluation_weights = tuning, evaluation_weights
        self._filler: Loaded | None = None
        self.latest_batch_seconds = 0.0

    def on(self, source: ValidationSource, weights: Callable[[], Any] | None) -> "Evaluator":
        """For other data, and perhaps with the `weights` that a context puts in place of the chosen ones."""
        other = copy.copy(self)
        other.source, other._filler = source, None
        if weights is not None:
            other._average, other._evaluation_weights = None, weights
        return other

    def run(self, flags: StepFlags | None = None, *, trial: bool = False) -> Evaluation | None:
        """A collective. Returns None if the `flags` asked to stop. A `trial` takes one batch of each set."""
        try:
            return self._run(flags, trial)
        except Exception as error:
            if not is_layout_to_blame(error, self._tuning.layout, self._world):
                raise
        self._tuning.layout.undo()  # for this evaluation alone: when to evaluate must not alter the steps
        try:
            return self._run(flags, trial)
        finally:
            self._tuning.layout.apply()

    def _run(self, flags: StepFlags | None, trial: bool) -> Evaluation | None:
        task, world, evaluation, media = self._task, self._world, Evaluation(), MediaBuffer()
        self._metrics = MetricObjects(task)
        with self._chosen_weights(), evaluation_mode(task), torch.no_grad(), media.attached_to(task):
            for name in self.source.datasets:
                with self._metrics.in_use():
                    if (tally := self._tally(name, flags, trial)) is None:
                        return None
                    evaluation.lengths[self.source.label(name)] = self.source.assignment.val_length(name)
                    self._summarize(name, tally, evaluation, trial)
        if any(self.source.share(n, trial=False).batches < self.source.num_batches(n) for n in self.source.datasets):
            evaluation.values["partial"] = True
        evaluation.media = world.fold(media.take(), first_of_each)
        evaluation.values, evaluation.is_summarized = world.broadcast((evaluation.values, evaluation.is_summarized))
        return evaluation

    @contextlib.contextmanager
    def _chosen_weights(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._evaluation_weights())
            if self._average is not None:
                stack.enter_context(self._average.swapped_in(copies=isinstance(self._parallelism, FullySharded)))
            self._buffers.snapshot()
            stack.callback(self._buffers.release)
            stack.callback(self._buffers.restore)
            yield

    def _tally(self, name: str, flags: StepFlags | None, trial: bool) -> _Tally | None:
        world, share = self._world, self.source.share(name, trial=trial)
        sums, pending = tree.TreeSum(share.batches, _Tally.join), None
        with contextlib.closing(self.source.load(name, share)) as stream:
            for turn in range(share.turns):
                self._take_turn(name, share, turn, stream, sums)
                if flags is not None:  # read one turn late, so that no process waits for another's batch
                    if pending is not None:
                        flags.set_totals(pending())
                    if flags.stop_reason:
                        return None
                    pending = world.add_counts_later(flags.own_counts())
        if flags is not None and pending is not None:
            flags.set_totals(pending())
        world.raise_failures()

        def join(earlier: list[tree.Part[_Tally]], later: list[tree.Part[_Tally]]) -> list[tree.Part[_Tally]]:
            with world.defer_errors():
                return tree.merge([*earlier, *later], share.batches, _Tally.join)
            return []

        parts = world.fold(on_cpu(sums.parts), join)
        world.raise_failures()
        return parts[0].value

    def _take_turn(
        self, name: str, share: EvaluationShare, turn: int, stream: Iterator[Loaded], sums: tree.TreeSum[_Tally]
    ) -> None:
        """Sharded processes must all make a pass at each turn, so one without a batch makes one and drops it."""
        world, pads, loaded = self._world, self.source.options.pads, None
        world.watchdog.beat("evaluating")
        with world.defer_errors():
            if pads or (turn < len(share.own) and not world.has_failed):
                loaded = next(stream)
        if pads:
            self._filler = loaded if loaded is not None and loaded.indices else self._filler
            with world.together():
                if self._filler is None:
                    raise RunError("Under sharding: full, a rank's first validation batch needs a readable sample.")
        if loaded is None:
            return
        with self._parallelism.defer_errors():
            tally = self._evaluate_batch(name, share.own[turn] if turn < len(share.own) else share.first, loaded)
            if not loaded.indices and self._filler is not None:
                self._evaluate_batch(name, share.first, self._filler)
            if turn < len(share.own):
                sums.add(share.own[turn], tally)

    def _evaluate_batch(self, name: str, number: int, loaded: Loaded) -> _Tally:
        if not loaded.indices:
            return _Tally(bad_samples=loaded.bad)
        samples, batch = len(loaded.indices), to_device(loaded.batch, self._world.device)
        self._seed("eval", name, number)
        started = time.perf_counter()
        with self._autocast():
            returned = self._parallelism.wrap(self._task, self._task.evaluate)(batch)
        self._buffers.restore()
        self._parallelism.end_pass()
        returned = {} if returned is None else {"": returned} if is_metric(returned) else returned
        if not isinstance(returned, Mapping):
            raise InputError(
                f"evaluate must return a dict, such as {{'accuracy': ...}}, not {type(returned).__name__}."
            )
        results = {
            key: self._metrics.refer_to(key, value) if is_metric(value) else totals.make_total(key, value, samples)
            for key, value in returned.items()
        }
        self.latest_batch_seconds = time.perf_counter() - started
        return _Tally(samples, results, self._metrics.take_states(), loaded.bad)

    def _summarize(self, name: str, tally: _Tally, evaluation: Evaluation, trial: bool) -> None:
        evaluation.bad_samples += tally.bad_samples
        evaluation.values["samples"] += tally.samples
        prefix = f"{name}/" if name else ""
        evaluation.values[f"{prefix}samples"] = tally.samples
        if tally.samples == 0:
            evaluation.is_summarized = False
            return
        with self._world.together():
            self._world.watchdog.beat("summarizing")
            self._seed("eval", name, "summarize")
            try:
                self._metrics.put_states(tally.metric_states)
                values: dict[str, Any] = {}
                for key, total in tally.results.items():
                    values |= (
                        self._metrics.compute(key, total) if isinstance(total, MetricResult) else {key: total.value()}
                    )
                    if isinstance(total, MetricResult):
                        evaluation.higher_is_better |= {
                            prefix + k: v for k, v in self._metrics.directions(key, total).items()
                        }
                summary = self._call_summarize(values)
            except NEEDING_MORE_DATA:
                if not trial:
                    raise
                summary, evaluation.is_summarized = {}, False  # it may need more than one batch
            evaluation.values |= {prefix + key: value for key, value in totals.as_numbers(summary).items()}

    def _call_summarize(self, values: dict[str, Any]) -> Mapping[str, Any]:
        """The totals lie on the CPU, where NumPy can take them. A task that mixes them with its own tensors, which
        works on the CPU, is called again with them on its device."""
        if self._world.is_cpu:
            return self._task.summarize(values)
        try:
            return self._task.summarize(on_cpu(values))
        except RuntimeError as error:
            if "device" not in str(error) or isinstance(error, torch.AcceleratorError):
                raise
        return self._task.summarize(to_device(values, self._world.device))
