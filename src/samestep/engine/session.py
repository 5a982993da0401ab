"""One stretch of training in one run folder: from taking the lock to writing the summary."""

import contextlib
import logging
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from samestep.config.changes import Change, compare_settings
from samestep.config.schema import Config
from samestep.engine import checks, resume
from samestep.engine.assembly import build_state
from samestep.engine.kernels import Switches, kernel_settings
from samestep.engine.layout import Split
from samestep.engine.loop import Loop
from samestep.engine.preparation import has_lazy_weights
from samestep.engine.recorder import Recorder
from samestep.engine.run_folder import RunFolder
from samestep.engine.setup import make_setup
from samestep.engine.shared_cache import shared_cache
from samestep.engine.state import RunState
from samestep.engine.storage import Storage, find_checkpoint, open_storage
from samestep.engine.stored_run import StoredRun
from samestep.errors import InputError, RunError, describe
from samestep.parallel.world import World
from samestep.report.console import Display, format_number
from samestep.task import Job
from samestep.tuning.layers import faster_layers

logger = logging.getLogger(__name__)


@dataclass
class Plan:
    """What the user asked for."""

    job: Job
    config: Config
    out: str | None
    started: float
    """When the time limit began, on the monotonic clock."""
    accept_changes: bool = False
    reset_optimizer: bool = False
    defaulted_options: frozenset[str] = frozenset()
    split: Split = field(default_factory=Split)
    on_every_host: bool = True
    must_resume: bool = False
    """Set after a failure, which has left the task's weights somewhere along the way."""


@dataclass
class LiveRun:
    """A run's state in memory, and the checkpoint that it equals."""

    state: RunState
    checkpoint_identity: str | None
    events_offset: int = 0
    changes: list[Change] = field(default_factory=list)


def open_plan(plan: Plan, world: World, *, to_write: bool) -> contextlib.AbstractContextManager[Storage]:
    assert plan.out is not None
    return open_storage(plan.out, plan.config, world, to_write=to_write, on_every_host=plan.on_every_host)


def load_state(
    plan: Plan, world: World, storage: Storage | None, earlier: LiveRun | None, *, to_train: bool
) -> LiveRun:
    """A collective. The `earlier` state is kept if the folder holds no other."""
    identity, stored = None, None
    if storage is not None:
        find_checkpoint(storage, world)
    if storage is not None and storage.source is not None:
        identity = world.broadcast(storage.checkpoint.identity if storage.checkpoint else None, storage.source)
        if earlier is not None and earlier.checkpoint_identity == identity:
            return earlier
        own = storage.checkpoint
        stored = StoredRun(
            world, {name: own.folder / name for name in own.manifest["files"]} if own else {}, storage.source
        )
    if plan.must_resume and stored is None and to_train:
        raise InputError(
            "The run failed before its first checkpoint, and this task's weights are partly trained. "
            "Build the job again, and give it to a new Trainer."
        )
    about = stored.state if stored else {}
    job, config = plan.job, plan.config.resolved(about.get("config"))
    if not to_train:  # sharding cannot be undone, and the task may yet be trained
        config = config.model_copy(update={"sharding": "none"})
        if not has_lazy_weights(job.task):
            job = replace(job, train=None)
    setup = make_setup(job, config, world, plan.split)
    if not to_train:  # the task may use the run's length
        setup = replace(setup, size=replace(setup.size, total_steps=about.get("total_steps", 0)))
    checks.check_ranks_match(setup)
    with world.together():
        is_training = stored is not None and to_train
        changes = resume.judge_changes(setup, about, plan.defaulted_options, plan.accept_changes) if is_training else []
    # After a restart by the launcher, a checkpoint of this same job has had its reset.
    is_restart = bool(world.member.launch_id) and about.get("job_id") == world.member.launch_id
    reset = plan.reset_optimizer and not world.broadcast(is_restart)
    with kernel_settings(setup.threads, setup.config, world.device):
        changed = {change.key for change in changes if change.alters_steps}
        state = build_state(setup, stored, changed=changed, reset_optimizer=reset)
    if reset and stored:
        changes.append(Change("optimiser state", "kept", "reset"))
    return LiveRun(state, identity, about.get("events_offset", 0), changes)


class Session:
    def __init__(self, plan: Plan, world: World, live: LiveRun | None) -> None:
        self._plan, self._world = plan, world
        self.live = live
        """None after a failure, when the state in memory is not to be trusted."""
        self.summary: dict[str, Any] = {}
        self.was_stopped = False
        self.last_step_taken: int | None = None
        """Set if the run ended on a step that has not been yielded."""

    def steps(self, stop_at: int | None) -> Generator[int | None, None, None]:
        """Yields None once the run is loaded, and then the steps."""
        with open_plan(self._plan, self._world, to_write=True) as storage:
            if self._finished_without_checkpoints(storage.folder):
                return
            earlier, self.live = self.live, None
            live = load_state(self._plan, self._world, storage, earlier, to_train=True)
            state, setup = live.state, live.state.setup
            if self._is_finished(state, storage.folder):
                self.live = live
                return
            recorder = Recorder(setup, storage)
            switches = Switches(setup.threads, setup.config, self._world.device)
            with contextlib.ExitStack() as stack:
                stack.enter_context(shared_cache(setup.config, self._world))
                if setup.config.memory_format != "as_built" and not setup.config.compile:
                    stack.enter_context(faster_layers(setup.task))
                stack.callback(switches.unset)
                switches.set()
                checks.check_evaluation(state)
                with recorder.recording(state.progress, live.events_offset), self._reporting_failure(state, recorder):
                    self._announce(live, recorder, resumed=live.checkpoint_identity is not None)
                    self.live = live
                    yield from self._loop(state, recorder, switches, stop_at)
                    identity = self._world.broadcast(saved.identity if (saved := recorder.last_checkpoint) else None)
                    self.live = LiveRun(state, identity, recorder.events_offset())

    def _loop(
        self, state: RunState, recorder: Recorder, switches: Switches, stop_at: int | None
    ) -> Generator[int | None, None, None]:
        display, first_step = Display(), state.progress.step
        if self._world.is_first:
            display.open()
        with contextlib.closing(display):
            loop = Loop(state, recorder, display, switches, self._plan.started)
            try:
                self.summary = yield from loop.run(stop_at)
                self.last_step_taken = state.progress.step if state.progress.step > first_step else None
            except GeneratorExit:
                # The caller has left its loop. If that was for an error on one rank, the others will not come.
                occasion = f"{self._plan.out}/{first_step}/{state.progress.step}"
                if not self._world.all_arrive(occasion, self._plan.config.timeout.seconds):
                    logger.warning("Not every process has left steps() here, so the run is not saved.")
                    self.live = None
                    raise
                self.summary = loop.end("the caller of steps()")
        self.was_stopped = loop.stop_reason is not None
        self._say_outcome()

    @contextlib.contextmanager
    def _reporting_failure(self, state: RunState, recorder: Recorder) -> Iterator[None]:
        def report(reason: str) -> None:
            recorder.conclude(recorder.summary("failed", state.progress, reason))

        first_step = state.progress.step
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
            if isinstance(error, InputError) and state.progress.step > first_step:
                late = RunError(str(error))  # status 2 says that nothing was trained
                vars(late).update(vars(error))
                raise late from None
            raise
        finally:
            self._world.watchdog.on_verdict = None

    def _is_finished(self, state: RunState, folder: RunFolder) -> bool:
        progress, setup = state.progress, state.setup
        is_over = progress.step >= setup.size.total_steps or progress.early_end(setup.config.eval)
        return bool(is_over) and self._report_if_finished(folder, self._world.is_first and folder.is_finished())

    def _finished_without_checkpoints(self, folder: RunFolder) -> bool:
        """People delete the checkpoints of a finished run. The same command must still leave it alone."""
        is_same = False
        with self._world.together():
            if self._world.is_first and folder.checkpoints.is_empty() and folder.is_finished():
                earlier = folder.read_config()
                changes = compare_settings(
                    earlier, self._plan.config.resolved(earlier).plain(), self._plan.job.harmless_options
                )
                is_same = not any(change.alters_steps or change.key in ("epochs", "steps") for change in changes)
        return self._report_if_finished(folder, is_same)

    def _report_if_finished(self, folder: RunFolder, is_finished: bool) -> bool:
        self.summary = self._world.broadcast(folder.read_summary() if is_finished else {})
        if self.summary:
            logger.info("The run in %s has already finished, at step %s.", self._plan.out, self.summary["step"])
        return bool(self.summary)

    def _announce(self, live: LiveRun, recorder: Recorder, *, resumed: bool) -> None:
        state, setup = live.state, live.state.setup
        checks.announce(state)
        if resumed:
            logger.info("Resuming from step %d.", state.progress.step)
        recorder.start(state.progress.step, resumed=resumed)
        layout = {"steps_per_epoch": setup.size.steps_per_epoch, "total_steps": setup.size.total_steps}
        cluster = {
            "processes": self._world.size,
            "local_processes": self._world.member.local_size,
            "device": self._world.device.type,
        }
        recorder.tell_observer(
            "start", state.progress.step, out=recorder.folder.path, config=setup.config.plain(), **layout, **cluster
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
        logger.info("Finished at step %d%s.%s The run is in %s", summary["step"], reason, score, self._plan.out)
