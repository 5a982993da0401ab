"""The training loop: log, evaluate and save when they are due, then take a step."""

import contextlib
import logging
import operator
import time
from collections.abc import Generator, Iterator
from typing import Any

from samestep.checkpoint import store
from samestep.checkpoint.checkpointer import Checkpointer
from samestep.engine.checks import RoundingCheck
from samestep.engine.evaluation.evaluator import Evaluation
from samestep.engine.evaluation.final import score_test_set
from samestep.engine.flags import Intervals, StepFlags
from samestep.engine.metrics import TrainMetrics
from samestep.engine.monitor import check_monitor
from samestep.engine.run import Run
from samestep.engine.skips import SkippedSamples, SkippedUpdates
from samestep.engine.state import TrainState
from samestep.engine.step import train_step
from samestep.engine.trouble import Trouble
from samestep.errors import InputError, RunError
from samestep.logs import machine
from samestep.logs.console import Display, Position, format_number
from samestep.logs.media import MediaBuffer, first_of_each
from samestep.logs.profiling import Profiler
from samestep.logs.run_log import RunLog
from samestep.logs.throughput import Throughput
from samestep.parallel import replicas
from samestep.parallel.world import raised_everywhere, with_marks_of
from samestep.randomness import CallersGenerators
from samestep.stopwatch import PAUSED

logger = logging.getLogger(__name__)

_SPEED_EVENT_SECONDS = 10.0


class Loop:
    """Every process runs the same loop, and each of these methods is a collective."""

    def __init__(
        self, run: Run, state: TrainState, log: RunLog, checkpointer: Checkpointer, display: Display, started: float
    ) -> None:
        config, world, progress = run.config, run.world, state.progress
        self._run, self._state, self._log, self._checkpointer, self._display = run, state, log, checkpointer, display
        self._world, self._progress, self._stopwatch = world, progress, run.stopwatch
        self._intervals = Intervals(config, run.size)
        self._media = media = MediaBuffer()
        deadline = started + config.time_limit.seconds if config.time_limit else None
        self._flags = StepFlags(world, deadline, self._intervals.timers, lambda: bool(media or run.batches.bad_samples))
        self._trouble = Trouble(config.checkpoint, log.folder if checkpointer.is_writer else None, progress.logged_step)
        checkpointer.spare(self._trouble.sparing)
        self._skipped_updates = SkippedUpdates(progress, world, log.event, log.folder.label, self._trouble.note_skip)
        self._skipped_samples = SkippedSamples(progress, world, log.event, config.max_bad_share)
        self._metrics = TrainMetrics([phase.name for phase in state.phases], progress, world, self._skipped_updates)
        self._throughput = Throughput(run.size, config.log.axis, run.stopwatch, progress.step)
        self._profiler = Profiler(config.profile, log.folder, run.stopwatch, world.device, world.is_first)
        self._profiler.warn_if_out_of_reach(progress.step, run.size.total_steps)
        self._rounding = RoundingCheck(state.task, config.schedule.warmup.steps(run.size), run.size.total_steps)
        if config.checkpoint.compare_replicas:
            replicas.say_if_sharded(run.parallelism)
        self._next_speed_event = 0.0
        self._owes_save = self._keeps_next_save = False
        self._test_values: dict[str, Any] = {}
        self.first_step = progress.step
        self.stop_reason: str | None = None
        """Set if a signal or the time limit has ended the loop."""

    def run(
        self, stop_at: int | None, generators: CallersGenerators, *, yields_steps: bool
    ) -> Generator[int | None, None, dict[str, Any]]:
        """Yields None when it is ready, then if asked each step that is not the last, and returns the summary."""
        self._generators = generators
        run, state, flags, intervals = self._run, self._state, self._flags, self._intervals
        with contextlib.ExitStack() as stack:
            stack.enter_context(run.batches.loading(range(state.step, run.size.total_steps)))
            stack.enter_context(self._media.attached_to(state.task))
            stack.callback(lambda: self._profiler.finish(state.step))
            for optimizer in reversed(state.optimizers.values()):
                optimizer.train()
            yield from self._yield_to_caller(None)
            flags.all_reduce()
            while True:
                step, took_step = state.step, state.step > self.first_step
                if took_step and (intervals.is_due("log", step, flags) or self._is_over()):
                    self._log_train_line()
                if (
                    intervals.evaluates_at(step) or self._awaits_baseline()
                ):  # also on resuming, if a stop had cut it short
                    self._evaluate()
                self._keeps_next_save |= took_step and intervals.is_due("keep", step, flags)
                if self._is_over() or flags.stop_reason or (stop_at is not None and step >= stop_at):
                    break
                if took_step:
                    self._owes_save |= intervals.is_due("save", step, flags) or self._keeps_next_save
                    if self._owes_save:
                        self._save(in_background=True)
                    if yields_steps:
                        yield from self._yield_to_caller(step)
                self._profiler.before_step(step)
                self._rounding.before_step(step)
                results = train_step(run, state, flags)
                self._rounding.after_step(results)
                self._log_reports(step)
                self._metrics.add(results)
                if self._throughput.refresh_is_due(state.step):
                    self._display.move_bar(self._position(self._metrics.latest_loss))
        return self.end("stop_at")

    def request_stop(self, reason: str) -> None:
        """No collective. All processes save and stop after the next step."""
        self._flags.own_stop_reason = reason

    def _yield_to_caller(self, step: int | None) -> Iterator[int | None]:
        """The caller may take its time, and may step another trainer with other settings."""
        self._world.watchdog.excused = True
        self._stopwatch.switch(PAUSED)
        self._run.backend_flags.unset()
        self._state.tuning.pause()
        self._generators.hand_back()
        try:
            yield step
        finally:
            self._generators.take()
            self._state.tuning.resume()
            self._run.backend_flags.set()
            self._stopwatch.switch("other")
            self._world.watchdog.excused = False

    def end(self, own_reason: str) -> dict[str, Any]:
        """Finish the run if it is over, or else leave it ready to be resumed."""
        progress = self._progress
        for optimizer in self._state.optimizers.values():  # the task is left with the weights that its files have
            optimizer.eval()
        if self._is_over():
            if progress.logged_step < progress.step:
                self._log_train_line()
            self._skipped_updates.check_something_was_learnt()
            self._evaluate()
        is_finished = self._is_over() and not self._awaits_evaluation()
        self._stopwatch.switch("saving")
        self._world.watchdog.beat("saving")
        with self._state.hashing_base_once(self._run.parallelism):
            self._save(in_background=False)
            self._save_weights(store.MODEL, "live", in_background=False)
            if self._state.ema is not None:
                self._save_weights(store.EMA, "ema", in_background=False)
        self._world.raise_failures()
        is_finished = is_finished and self._test()
        self.stop_reason = None if is_finished else self._flags.stop_reason
        self._log_speed(is_last=True)
        self._stopwatch.switch(PAUSED)
        logger.info("%s", self._throughput.describe_time(self._world.device))
        if is_finished:
            summary = self.write_summary("finished", progress.early_end(self._run.config.eval))
        else:
            summary = self.write_summary("interrupted", self.stop_reason or own_reason)
        self._world.raise_failures()
        return self._world.broadcast(summary)

    def write_summary(self, status: str, reason: str | None) -> dict[str, Any]:
        """No collective, so that it can also tell of a failure."""
        run, progress = self._run, self._progress
        summary = {
            "status": status,
            "step": progress.step,
            "total_steps": run.size.total_steps,
            "reason": reason,
            "val": progress.last_val,
            "best": progress.best,
            **({"test": self._test_values} if self._test_values else {}),
            "skipped_updates": progress.skipped_updates,
            "skipped_samples": sum(map(len, progress.bad_samples.values())),
            "versions": machine.versions(),
            "hardware": machine.hardware(run.world.device) | run.resources,
        }
        self._log.end(summary, publish=self._checkpointer.publish_results)
        return summary

    def _is_over(self) -> bool:
        return self._progress.is_over(self._run.size.total_steps, self._run.config.eval)

    def _awaits_evaluation(self) -> bool:
        return bool(self._run.evaluator.source.datasets) and self._progress.evaluated_step < self._progress.step

    def _awaits_baseline(self) -> bool:
        first, step = self._state.decisions.get("first_step", 0), self._progress.step
        return (
            self._run.config.eval.at_start
            and step == first
            and not (self._is_over() or self._intervals.evaluates_at(step))
        )

    def _position(self, loss: float | None) -> Position:
        position = self._throughput.position(self._progress.step, self._progress.samples_seen, loss)
        if (unit := self._run.unit) is not None:
            each = self._metrics.weight_per_sample(self._run.size.batch_size_at)
            position.units_per_second[unit] = position.samples_per_second * each
        return position

    def _log_reports(self, step: int) -> None:
        """The pictures that a step has logged, and the samples that it has skipped, from all processes."""
        media, batches = self._media.take(), self._run.batches
        if self._flags.take("reports"):
            skipped, batches.bad_samples = self._world.fold(batches.bad_samples, operator.add), []
            media = self._world.fold(media, first_of_each)
            self._skipped_samples.add(skipped, {"training": batches.num_samples}, step + 1)
        if media:
            self._log.media(media, "train", step)

    def _log_train_line(self) -> None:
        values = self._metrics.take_values() | self._run.batches.logged_values(self._progress.step)
        self._log.metrics("train", self._progress.step, self._progress.samples_seen, values)
        self._trouble.note_line(self._progress.step, values)
        self._display.train_line(self._position(values["loss"]), values, is_last=self._is_over())
        if time.monotonic() >= self._next_speed_event:
            self._log_speed(is_last=False)

    def _log_speed(self, *, is_last: bool) -> None:
        self._next_speed_event = time.monotonic() + _SPEED_EVENT_SECONDS
        position = self._position(None)
        speeds = {"samples": position.samples_per_second} | position.units_per_second
        self._log.event(
            "speed",
            self._progress.step,
            **{f"{unit}_per_second": round(speed, 2) for unit, speed in speeds.items()},
            seconds=self._throughput.seconds(),
            **machine.peak_memory(self._world.device),
        )
        self._throughput.advise(self._run.resources["workers"], is_last=is_last)

    def _evaluate(self) -> None:
        progress, settings = self._progress, self._run.config.eval
        if not self._awaits_evaluation() or self._flags.stop_reason:
            return
        self._metrics.read_results()
        self._display.move_bar(self._position(None), "evaluating")
        self._log.tell_observer("evaluating", progress.step)
        with self._stopwatch.timing("evaluation"):
            if (evaluation := self._run_evaluation()) is None:
                return
        if self._awaits_baseline():  # it must not alter the run's course
            is_best, progress.evaluated_step, progress.last_val = False, progress.step, evaluation.values
        else:
            is_best = progress.note_evaluation(evaluation.values, settings)
            self._follow_plateaus(evaluation.values.get(settings.monitored))
        self._log.metrics("val", progress.step, progress.samples_seen, evaluation.values)
        self._log.media(evaluation.media, "val", progress.step)
        if is_best:
            with self._stopwatch.timing("saving"):
                self._save_weights(store.BEST, settings.weights, in_background=True)
        epoch = format_number(round(self._run.size.epochs_in(progress.step), 2))
        title = f"Evaluation at step {progress.step} (epoch {epoch})"
        title += ", averaged weights" if settings.weights == "ema" else ""
        self._display.evaluation(title, evaluation.values, settings.monitored, is_best)
        self._display.move_bar(self._position(self._metrics.latest_loss))

    def _follow_plateaus(self, score: float | None) -> None:
        """The evaluation at the end does not count unless it was due, as the run may yet be extended."""
        if score is not None and self._intervals.evaluates_at(step := self._progress.step):
            for plateau in (phase.plateau for phase in self._state.phases if phase.plateau):
                plateau.observe(step, score, self._run.config.eval.lower_is_better)

    def _test(self) -> bool:
        """Whether it is done. It comes after the last save, so that a failure here loses nothing."""
        run, progress = self._run, self._progress
        if run.test is None:
            return True
        best = self._log.folder.path / store.BEST if progress.best else None
        with self._stopwatch.timing("evaluation"):
            evaluation = score_test_set(self._state.task, run.test, run.evaluator, best, self._flags, self._world)
        if evaluation is not None:
            step = progress.best["step"] if progress.best else progress.step
            self._test_values = {"weights_step": step, **evaluation.values}
            self._log.metrics("test", progress.step, progress.samples_seen, self._test_values)
            self._display.evaluation(f"Test, with the weights of step {step}", evaluation.values, "", False, "test")
        return evaluation is not None

    def _run_evaluation(self) -> Evaluation | None:
        self._world.raise_failures()
        try:
            if (evaluation := self._run.evaluator.run(self._flags)) is not None:
                with self._world.together():
                    check_monitor(self._run.config.eval, evaluation)
                self._skipped_samples.add(evaluation.bad_samples, evaluation.lengths, self._progress.step)
        except Exception as error:
            if raised_everywhere(error):  # the training is sound, and need not be done again
                with contextlib.suppress(RunError):
                    self._save(in_background=False)
            raise
        return evaluation

    def _save_weights(self, name: str, which: str, *, in_background: bool) -> None:
        with self._state.evaluation_weights():
            weights = self._state.weights(which, self._run.parallelism)
            self._checkpointer.save_weights(name, weights, in_background=in_background)

    def _check_loadable(self) -> None:
        try:
            with self._world.together():
                self._state.as_built.check_loadable(self._state.task)
        except InputError as error:
            self._save_weights(store.MODEL, "live", in_background=False)
            raise with_marks_of(error, InputError(f"{error}\nThe present weights are in {store.MODEL}.")) from None

    def _save(self, *, in_background: bool) -> None:
        run, checkpointer = self._run, self._checkpointer
        with self._stopwatch.timing("saving"), self._state.evaluation_weights():
            self._world.watchdog.beat("saving")
            unlogged_sums = self._metrics.all_unlogged_sums()
            if in_background and self._skipped_updates.is_recent:
                return  # these weights may be what is wrong, and must not push the good checkpoints out
            if run.config.checkpoint.compare_replicas:
                replicas.check_replicas(self._state.task, run.parallelism, self._progress.step)
            self._check_loadable()
            about = run.description | {
                "events_offset": self._log.events_offset(),
                "job_id": run.world.rank_info.launch_id,
                "cursors": run.batches.cursors(),
            }
            parts = self._state.checkpoint_parts(
                about, unlogged_sums, run.parallelism, is_writer=checkpointer.is_writer
            )
            checkpointer.save(
                self._progress.step,
                parts,
                keep_forever=self._keeps_next_save,
                in_background=in_background,
                num_shards=run.parallelism.num_shards,
                constants=self._state.constants(),
            )
            self._owes_save = self._keeps_next_save = False
