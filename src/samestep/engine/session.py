"""One stretch of training in one run folder: from taking the lock to writing the summary."""

import contextlib
import logging
import sys
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

from samestep.checkpoint import files
from samestep.checkpoint.lock import FolderLock
from samestep.config.changes import Change, compare_settings
from samestep.config.schema import Config
from samestep.engine import checks, resume
from samestep.engine.assembly import build_state
from samestep.engine.kernels import kernel_settings
from samestep.engine.layout import Split
from samestep.engine.loop import Loop
from samestep.engine.recorder import Recorder
from samestep.engine.run_folder import RunFolder
from samestep.engine.setup import make_setup
from samestep.engine.state import RunState
from samestep.engine.stored_run import StoredRun
from samestep.errors import describe
from samestep.parallel.world import World
from samestep.report import machine
from samestep.report.console import Display, format_number
from samestep.task import Job

logger = logging.getLogger(__name__)

_ARRIVAL_SECONDS = 10.0


@dataclass
class Plan:
    """What the user asked for."""

    job: Job
    config: Config
    folder: RunFolder | None
    started: float
    """When the time limit began, on the monotonic clock."""
    accept_changes: bool = False
    reset_optimizer: bool = False
    defaulted_options: frozenset[str] = frozenset()
    split: Split = field(default_factory=Split)


@dataclass
class LiveRun:
    """A run's state in memory, and the checkpoint that it equals."""

    state: RunState
    checkpoint_identity: str | None
    events_offset: int = 0
    changes: list[Change] = field(default_factory=list)


def load_state(plan: Plan, world: World, earlier: LiveRun | None, *, to_train: bool) -> tuple[LiveRun, resume.Found]:
    """A collective that changes no file. The `earlier` state is kept if the folder holds no other."""
    found = resume.Found()
    with world.together(), world.watchdog.excusing("checking the checkpoints"):
        if world.is_first and plan.folder is not None:
            found = resume.find_checkpoint(plan.folder)
    identity = world.broadcast(found.checkpoint and found.checkpoint.identity)
    if earlier is not None and earlier.checkpoint_identity == identity:
        found.events_offset = earlier.events_offset
        return earlier, found
    stored = StoredRun(world, found.checkpoint, 0) if identity else None
    about = stored.state if stored else {}
    config = plan.config.resolved(about.get("config"))
    if not to_train:  # sharding cannot be undone, and the task may yet be trained
        config = config.model_copy(update={"sharding": "none"})
    setup = make_setup(plan.job, config, world, plan.split)
    checks.check_ranks_match(setup)
    with world.together():
        is_training = stored is not None and to_train
        changes = resume.judge_changes(setup, about, plan.defaulted_options, plan.accept_changes) if is_training else []
    # After a restart by the launcher, a checkpoint of this same job has had its reset.
    reset = plan.reset_optimizer and not (world.member.job_id and about.get("job_id") == world.member.job_id)
    with kernel_settings(setup.threads, setup.config, world.device):
        changed = {change.key for change in changes if change.alters_steps}
        state = build_state(setup, stored, changed=changed, reset_optimizer=reset)
    if reset and stored:
        changes.append(Change("optimiser state", "kept", "reset"))
    found.events_offset = about.get("events_offset", 0)
    return LiveRun(state, identity, found.events_offset, changes), found


class Session:
    def __init__(self, plan: Plan, folder: RunFolder, world: World, live: LiveRun | None) -> None:
        self._plan, self._folder, self._world = plan, folder, world
        self.live = live
        """None after a failure, when the state in memory is not to be trusted."""
        self.summary: dict[str, Any] = {}
        self.was_stopped = False
        self.last_step_taken: int | None = None
        """Set if the run ended on a step that has not been yielded."""

    def steps(self, stop_at: int | None) -> Generator[int, None, None]:
        with self._locked():
            if self._finished_without_checkpoints():
                return
            earlier, self.live = self.live, None
            live, found = load_state(self._plan, self._world, earlier, to_train=True)
            state, setup = live.state, live.state.setup
            if self._is_finished(state):
                self.live = live
                return
            recorder = Recorder(setup, self._folder, self._world.is_first)
            with kernel_settings(setup.threads, setup.config, self._world.device):
                checks.check_evaluation(state)
                with recorder.recording(state.progress, found), self._reporting_failure(state, recorder):
                    self._announce(live, recorder, resumed=live.checkpoint_identity is not None)
                    self.live = live
                    yield from self._loop(state, recorder, stop_at)
                    identity = self._world.broadcast(recorder.last_checkpoint and recorder.last_checkpoint.identity)
                    self.live = LiveRun(state, identity, recorder.events_offset())

    def _loop(self, state: RunState, recorder: Recorder, stop_at: int | None) -> Generator[int, None, None]:
        display, first_step = Display(), state.progress.step
        if self._world.is_first:
            display.open()
        with contextlib.closing(display):
            loop = Loop(state, recorder, display, self._plan.started)
            try:
                self.summary = yield from loop.run(stop_at)
                self.last_step_taken = state.progress.step if state.progress.step > first_step else None
            except GeneratorExit:
                # The caller has left its loop. If that was for an error on one rank, the others will not come.
                occasion = f"{self._folder.path.name}/{first_step}/{state.progress.step}"
                if sys.is_finalizing() or not self._world.all_arrive(occasion, _ARRIVAL_SECONDS):
                    self.live = None
                    raise
                self._world.watchdog.excused = False
                self.summary = loop.end("the caller of steps()")
        self.was_stopped = loop.stop_reason is not None
        self._say_outcome()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        lock = FolderLock(self._folder.path)
        try:
            with self._world.together():
                if self._world.is_first:
                    self._folder.create()
                    with files.explaining(f"write to {self._folder.path}"):
                        lock.acquire()
            yield
        finally:
            lock.release()

    @contextlib.contextmanager
    def _reporting_failure(self, state: RunState, recorder: Recorder) -> Iterator[None]:
        def report(reason: str) -> None:
            recorder.conclude(recorder.summary("failed", state.progress, reason))

        self._world.watchdog.on_verdict = report
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException as error:
            self.live = None
            recorder.wait()
            report(describe(error))
            self._world.forget_failure()
            raise
        finally:
            self._world.watchdog.on_verdict = None

    def _is_finished(self, state: RunState) -> bool:
        progress, setup = state.progress, state.setup
        is_over = progress.step >= setup.size.total_steps or progress.early_end(setup.config.eval)
        return bool(is_over) and self._report_if_finished(self._world.is_first and self._folder.is_finished())

    def _finished_without_checkpoints(self) -> bool:
        """People delete the checkpoints of a finished run. The same command must still leave it alone."""
        folder, is_same = self._folder, False
        with self._world.together():
            if self._world.is_first and folder.checkpoints.is_empty() and folder.is_finished():
                earlier = folder.read_config()
                changes = compare_settings(earlier, self._plan.config.resolved(earlier).plain())
                is_same = not any(change.alters_steps or change.key in ("epochs", "steps") for change in changes)
        return self._report_if_finished(is_same)

    def _report_if_finished(self, is_finished: bool) -> bool:
        self.summary = self._world.broadcast(self._folder.read_summary() if is_finished else {})
        if self.summary:
            logger.info("The run in %s has already finished, at step %s.", self._folder.path, self.summary["step"])
        return bool(self.summary)

    def _announce(self, live: LiveRun, recorder: Recorder, *, resumed: bool) -> None:
        state, setup = live.state, live.state.setup
        checks.announce(state)
        if resumed:
            logger.info("Resuming from step %d.", state.progress.step)
        resources = {"processes": self._world.size, "threads": setup.threads, "workers": setup.workers}
        recorder.event("start", state.progress.step, resumed=resumed, **resources, versions=machine.versions())
        layout = {"steps_per_epoch": setup.size.steps_per_epoch, "total_steps": setup.size.total_steps}
        cluster = {
            "processes": self._world.size,
            "local_processes": self._world.member.local_size,
            "device": self._world.device.type,
        }
        recorder.tell_observer(
            "start", state.progress.step, out=self._folder.path, config=setup.config.plain(), **layout, **cluster
        )
        if live.changes:
            listed = [{"key": c.key, "old": c.old, "new": c.new, "alters_steps": c.alters_steps} for c in live.changes]
            recorder.event("changed_settings", state.progress.step, changes=listed)

    def _say_outcome(self) -> None:
        summary = self.summary
        if summary["status"] == "interrupted":
            reason = "" if summary["reason"] == "stop_at" else f" by {summary['reason']}"
            logger.info("Stopped at step %d%s, and saved. Run it again to resume.", summary["step"], reason)
            return
        reason = f": {summary['reason']}" if summary["reason"] else ""
        best = summary["best"]
        score = f" Best {best['monitor']}: {format_number(best['value'])}, at step {best['step']}." if best else ""
        logger.info("Finished at step %d%s.%s The run is in %s", summary["step"], reason, score, self._folder.path)
