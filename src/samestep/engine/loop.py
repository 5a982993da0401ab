"""The training loop."""

import contextlib
import logging
import time
from collections.abc import Generator, Iterator
from typing import Any

from samestep.checkpoint import store
from samestep.engine.agreement import Agreement
from samestep.engine.checks import check_monitor
from samestep.engine.evaluation import Evaluation, Evaluator
from samestep.engine.kernels import Switches
from samestep.engine.ledger import Ledger
from samestep.engine.pace import Pace
from samestep.engine.profiling import Profiler
from samestep.engine.recorder import Recorder
from samestep.engine.resume import describe_run
from samestep.engine.state import RunState
from samestep.engine.step import Stepper
from samestep.engine.timetable import Timetable
from samestep.errors import RunError
from samestep.parallel.world import raised_everywhere
from samestep.report import machine
from samestep.report.console import Display, format_number
from samestep.stopwatch import PAUSED

logger = logging.getLogger(__name__)

_SPEED_EVENT_SECONDS = 10.0


class Loop:
    """Every process runs the same loop, and each of these methods is a collective."""

    def __init__(
        self, state: RunState, recorder: Recorder, display: Display, switches: Switches, started: float
    ) -> None:
        self._switches = switches
        self._state, self._recorder, self._display = state, recorder, display
        self._setup, self._world, self._progress = state.setup, state.setup.world, state.progress
        self._agreement = Agreement(self._world, self._setup.config, started)
        self._timetable = Timetable(self._setup, self._agreement)
        self._ledger = Ledger(self._setup, self._progress, [r.phase.name for r in state.runners], recorder.event)
        self._stepper = Stepper(state, self._agreement, self._ledger, recorder)
        self._evaluator = Evaluator(state)
        self._pace = Pace(self._setup, self._progress)
        self._profiler = Profiler(self._setup, recorder.folder.traces)
        self._stopwatch = self._setup.stopwatch
        self._next_speed_event = 0.0
        self._owes_save = self._spare_next_save = False
        self.stop_reason: str | None = None
        """Set if a signal or the time limit has ended the loop."""

    def run(self, stop_at: int | None) -> Generator[int | None, None, dict[str, Any]]:
        """Yields None when it is ready, then each step that is not the last, and returns the summary."""
        progress, first_step = self._progress, self._progress.step
        with self._stepper.running(), contextlib.ExitStack() as stack:
            stack.callback(lambda: self._profiler.finish(progress.step))
            yield from self._hand_over(None)
            self._agreement.confer()
            while True:
                took_step = progress.step > first_step
                if took_step and (self._timetable.is_due("log", progress.step) or self._is_over()):
                    self._log()
                if self._timetable.evaluates_at(progress.step):  # also on resuming, if a stop had cut it short
                    self._evaluate()
                self._spare_next_save |= took_step and self._timetable.is_due("spare", progress.step)
                if self._is_over() or self._agreement.stop_reason or (stop_at is not None and progress.step >= stop_at):
                    break
                if took_step:
                    self._owes_save |= self._timetable.is_due("save", progress.step) or self._spare_next_save
                    if self._owes_save:
                        self._save(in_background=True)
                    yield from self._hand_over(progress.step)
                self._profiler.before_step(progress.step)
                self._stepper.take_step()
                if self._pace.refresh_is_due():
                    self._display.move_bar(self._pace.position(self._ledger.latest_loss))
        return self.end("stop_at")

    def _hand_over(self, step: int | None) -> Iterator[int | None]:
        """The caller may take its time, and may step another trainer with other settings."""
        self._world.watchdog.excused = True
        self._stopwatch.switch(PAUSED)
        self._switches.unset()
        try:
            yield step
        finally:
            self._switches.set()
            self._stopwatch.switch("other")
            self._world.watchdog.excused = False

    def end(self, own_reason: str) -> dict[str, Any]:
        """Finish the run if it is over, or else leave it ready to be resumed."""
        progress, recorder = self._progress, self._recorder
        if self._is_over():
            if progress.logged_step < progress.step:
                self._log()
            self._ledger.check_something_was_learnt()
            self._evaluate()
        is_finished = self._is_over() and not self._awaits_evaluation()
        self.stop_reason = None if is_finished else self._agreement.stop_reason
        self._save(in_background=False)
        self._stopwatch.switch("saving")
        recorder.weights(store.MODEL, self._state.weights("live"), in_background=False)
        if self._state.model.ema is not None:
            recorder.weights(store.EMA, self._state.weights("ema"), in_background=False)
        self._world.raise_failures()
        if is_finished:
            summary = recorder.summary("finished", progress, progress.early_end(self._setup.config.eval))
        else:
            summary = recorder.summary("interrupted", progress, self.stop_reason or own_reason)
        self._note_speed(is_last=True)
        self._stopwatch.switch(PAUSED)
        logger.info("%s", self._pace.describe_time())
        recorder.conclude(summary)
        self._world.raise_failures()
        return self._world.broadcast(summary)

    def _is_over(self) -> bool:
        progress = self._progress
        return progress.step >= self._setup.size.total_steps or progress.early_end(self._setup.config.eval) is not None

    def _awaits_evaluation(self) -> bool:
        return bool(self._setup.job._val_sets) and self._progress.evaluated_step < self._progress.step

    def _log(self) -> None:
        values = self._ledger.take_train_values()
        self._recorder.metrics("train", self._progress, values)
        position = self._pace.position(values["loss"])
        self._display.train_line(position, values, is_last=self._is_over())
        if time.monotonic() >= self._next_speed_event:
            self._note_speed(is_last=False)

    def _note_speed(self, *, is_last: bool) -> None:
        self._next_speed_event = time.monotonic() + _SPEED_EVENT_SECONDS
        speed = {
            "samples_per_second": round(self._pace.position(None).samples_per_second, 2),
            "seconds": self._pace.seconds(),
        }
        self._recorder.event("speed", self._progress.step, **speed, **machine.peak_memory(self._world.device))
        self._pace.advise(is_last=is_last)

    def _evaluate(self) -> None:
        progress, settings = self._progress, self._setup.config.eval
        if not self._awaits_evaluation() or self._agreement.stop_reason:
            return
        self._ledger.read_records()
        self._display.move_bar(self._pace.position(None), "evaluating")
        self._recorder.tell_observer("evaluating", progress.step)
        with self._stopwatch.timing("evaluation"):
            if (evaluation := self._run_evaluation()) is None:
                return
        is_best = progress.note_evaluation(evaluation.values, settings)
        self._recorder.metrics("val", progress, evaluation.values)
        self._recorder.media(evaluation.media, "val", progress.step)
        if is_best:
            with self._stopwatch.timing("saving"):
                self._recorder.weights(store.BEST, self._state.weights(settings.weights), in_background=True)
        epoch = format_number(round(progress.step / self._setup.size.steps_per_epoch, 2))
        title = (
            f"Evaluation at step {progress.step} (epoch {epoch}){', averaged weights' * (settings.weights == 'ema')}"
        )
        self._display.evaluation(title, evaluation.values, settings.monitored, is_best)
        self._display.move_bar(self._pace.position(self._ledger.latest_loss))

    def _run_evaluation(self) -> Evaluation | None:
        self._world.raise_failures()
        try:
            if (evaluation := self._evaluator.run(self._agreement)) is not None:
                with self._world.together():
                    check_monitor(self._setup.config.eval, evaluation)
                self._ledger.note_bad_samples(evaluation.bad_samples, evaluation.lengths, self._progress.step)
        except Exception as error:
            if raised_everywhere(error):  # the training is sound, and need not be done again
                with contextlib.suppress(RunError):
                    self._save(in_background=False)
            raise
        return evaluation

    def _save(self, *, in_background: bool) -> None:
        with self._stopwatch.timing("saving"):
            self._write_checkpoint(in_background)

    def _write_checkpoint(self, in_background: bool) -> None:
        self._world.watchdog.beat("saving")
        unlogged_sums = self._ledger.all_unlogged_sums()
        if in_background and self._ledger.is_skipping:
            return  # these weights may be what is wrong, and must not push the good checkpoints out
        optimizer_states, parts = self._state.optimizer_states(), {}
        with self._world.together():
            if self._recorder.is_writer or self._setup.sharding != "none":
                self._state.check_weights_are_finite()
                about = {"events_offset": self._recorder.events_offset(), "job_id": self._world.member.launch_id}
                parts = self._state.encode(optimizer_states, unlogged_sums, describe_run(self._setup) | about)
        self._recorder.checkpoint(self._progress.step, parts, spared=self._spare_next_save, in_background=in_background)
        self._owes_save = self._spare_next_save = False
