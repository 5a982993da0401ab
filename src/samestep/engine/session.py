"""A job in a run folder: open the folder, start, loop, close. `Trainer` and the commands both work through this."""

import atexit
import contextlib
import functools
import logging
import weakref
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

from samestep.checkpoint.checkpointer import Checkpointer
from samestep.checkpoint.reader import CheckpointReader
from samestep.checkpoint.run_folder import RunFolder
from samestep.checkpoint.storage import Storage, find_checkpoint, open_storage
from samestep.config.changes import without_harmless
from samestep.data.cache import shared_cache
from samestep.engine import checks, gpu_advice
from samestep.engine.as_begun import as_begun
from samestep.engine.evaluation.evaluator import Evaluation
from samestep.engine.loop import Loop
from samestep.engine.resume import is_same_run
from samestep.engine.run import RunSpec
from samestep.engine.start import Started, start
from samestep.engine.stored import Stored
from samestep.errors import InputError, RunError, Stopped, describe
from samestep.fileio.streams import guarded_output
from samestep.launch.causes import naming_causes
from samestep.launch.limits import check_room
from samestep.launch.resources import default_cache_bytes, tune_allocator
from samestep.logs.console import Display, format_number
from samestep.logs.run_log import RunLog
from samestep.parallel.world import World, with_marks_of
from samestep.processes import stop_request
from samestep.randomness import CallersGenerators

logger = logging.getLogger(__name__)

_Steps = Generator[int | None, None, None]


@dataclass
class _InMemory:
    """A run that has been started, and the checkpoint that its state equals."""

    started: Started
    checkpoint_identity: str | None
    events_offset: int


class Session:
    """Each method is a collective."""

    def __init__(self, spec: RunSpec, world: World, *, always_watch: bool = True, is_synced: bool = False) -> None:
        """Without `always_watch`, a single process has no watchdog. `is_synced`: the platform uploads the folder."""
        self._is_synced = is_synced
        self._spec, self._world, self._is_watched = spec, world, always_watch or world.size > 1
        self._in_memory: _InMemory | None = None
        """None after a failure too, when the state in memory is not to be trusted."""
        self._is_partly_trained = False
        self._open_steps: weakref.ref[_Steps] | None = None
        self.summary: dict[str, Any] = {}

    def steps(self, stop_at: int | None = None, *, yields_steps: bool = True) -> Iterator[int]:
        """Loads the run at once. The iterator takes one step each time, or without `yields_steps` all of them.

        It saves the run if it is left early.
        """
        _close(self._open_steps)
        steps = self._steps(stop_at, yields_steps)
        self._open_steps = weakref.ref(steps)
        next(steps, None)
        return cast(Iterator[int], steps)

    def _steps(self, stop_at: int | None, yields_steps: bool) -> _Steps:
        """Yields None once the run is loaded, and then the steps."""
        self.summary, took_last_step = {}, False
        generators = CallersGenerators(self._world.device)
        with generators, self._guarding(), self._leaving_together(), self._open_storage(to_write=True) as storage:
            if self._finished_without_checkpoints(storage.folder):
                return
            loaded = self._load(storage)
            state = loaded.started.state
            if self._finished_earlier(loaded.started, storage.folder):
                self._in_memory = loaded
                return
            with self._training(loaded, storage) as loop:
                try:
                    self.summary = yield from loop.run(stop_at, generators, yields_steps=yields_steps)
                    took_last_step = state.step > loop.first_step
                except GeneratorExit:
                    self._wait_for_all_to_leave(loop.first_step, state.step)
                    self.summary = loop.end("the caller of steps()")
            self._say_outcome()
        if loop.stop_reason is not None:
            raise Stopped
        if took_last_step:  # only now, so that a caller who stops here has a finished run
            yield state.step

    def evaluate(self, stored: Stored | None = None) -> Evaluation:
        """The `stored` weights; else those in memory, of the folder's last checkpoint, or as built."""
        with CallersGenerators(self._world.device), self._watching():
            if self._in_memory is not None and stored is None:
                run, state, _ = self._in_memory.started
            elif self._spec.out is None or stored is not None:
                run, state, _ = start(self._spec, self._world, stored, to_train=False)
            else:
                with self._open_storage(to_write=False) as storage:
                    find_checkpoint(storage, self._world)
                    run, state, _ = start(self._spec, self._world, self._read_checkpoint(storage), to_train=False)
            with run.backend_flags.applied(), state.tuning.applied():
                evaluation = run.evaluator.run()
        assert evaluation is not None
        return evaluation

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        watch = self._world.watchdog.watching(self._spec.config.timeout.seconds)
        with self._world.keeping_step(), guarded_output(), naming_causes():
            check_room(0, 1, self._spec.config.threads)
            with watch if self._is_watched else contextlib.nullcontext():
                yield

    @contextlib.contextmanager
    def _leaving_together(self) -> Iterator[None]:
        """mpirun kills all ranks as soon as one has ended with status 75, so none ends while another still uploads."""
        yield
        self._world.barrier()

    @contextlib.contextmanager
    def _guarding(self) -> Iterator[None]:
        """Listens for signals and watches for hangs."""
        tune_allocator(self._world.device.type, memory_is_short=self._spec.config.sharding != "none")
        # An iterator that is still open at exit is saved, and its workers ended, while that is still possible.
        atexit.register(at_exit := functools.partial(_close, self._open_steps))
        try:
            with stop_request.listening(), self._watching():
                yield
        finally:
            atexit.unregister(at_exit)
            if self._in_memory is not None:  # a reset is done once
                self._spec = replace(self._spec, reset_optimizer=False)
            elif self._spec.job.task.step > 0:
                self._is_partly_trained = True

    def _open_storage(self, *, to_write: bool) -> contextlib.AbstractContextManager[Storage]:
        spec = self._spec
        assert spec.out is not None
        mirror, timeout = spec.config.checkpoint.mirror, spec.config.timeout.seconds
        return open_storage(spec.out, mirror, timeout, self._world, to_write=to_write, on_every_host=spec.on_every_host)

    def _read_checkpoint(self, storage: Storage) -> Stored | None:
        if storage.source is None:
            return None
        own = storage.checkpoint
        files = {name: own.folder / name for name in own.manifest["files"]} if own else {}
        return Stored.from_checkpoint(CheckpointReader(self._world, files, storage.source))

    def _load(self, storage: Storage) -> _InMemory:
        """The state in memory is kept if the folder holds no other."""
        earlier, self._in_memory, identity = self._in_memory, None, None
        find_checkpoint(storage, self._world, is_synced=self._is_synced)
        if storage.source is not None:
            identity = self._world.broadcast(
                storage.checkpoint.identity if storage.checkpoint else None, storage.source
            )
            if earlier is not None and earlier.checkpoint_identity == identity:
                return earlier
        elif self._is_partly_trained:
            raise InputError(
                "The run failed before its first checkpoint, and this task's weights are partly trained. "
                "Build the job again, and give it to a new Trainer."
            )
        stored = self._read_checkpoint(storage)
        self._spec = as_begun(self._spec, stored, self._world)
        started = start(self._spec, self._world, stored, to_train=True)
        return _InMemory(started, identity, stored.state.get("events_offset", 0) if stored else 0)

    @contextlib.contextmanager
    def _training(self, loaded: _InMemory, storage: Storage) -> Iterator[Loop]:
        """All that lasts as long as the loop. It is closed in the reverse order."""
        (run, state, _), world, job = loaded.started, self._world, self._spec.job
        config, progress = run.config, state.progress
        observer = job.observer and functools.partial(state.tuning.call_hook, job.observer)
        log = RunLog(storage.folder, config.log, observer, world, storage.ownership)
        checkpointer = Checkpointer(storage, config.checkpoint.keep, job.metadata, log, world)
        with contextlib.ExitStack() as stack:
            stack.enter_context(shared_cache(default_cache_bytes() if config.cache is None else config.cache, world))
            stack.enter_context(state.tuning.applied())
            stack.enter_context(run.backend_flags.applied())

            stack.callback(checkpointer.finish_mirror, config.timeout.seconds / 4)
            stack.callback(log.finish_trackers)
            stack.callback(checkpointer.wait)
            last_lines = {"train": progress.logged_step, "val": progress.evaluated_step}
            log.rewind(config.plain(), state.step, last_lines, loaded.events_offset)
            checkpointer.rewind(has_best=progress.best is not None)

            display = Display()
            loop = Loop(run, state, log, checkpointer, display, self._spec.started)
            if storage.ownership is not None:
                storage.ownership.call_on_loss(functools.partial(loop.request_stop, "the loss of its folder"))
            with self._reporting_failure(loop, checkpointer), contextlib.closing(display):
                self._announce(loaded, log)
                self._in_memory = loaded
                if world.is_first:
                    display.open()
                yield loop
                self._check_folder(loop, checkpointer, storage)
                identity = world.broadcast(checkpointer.last.identity if checkpointer.last else None)
                self._in_memory = _InMemory(loaded.started._replace(changes=[]), identity, log.events_offset())

    def _check_folder(self, loop: Loop, checkpointer: Checkpointer, storage: Storage) -> None:
        """The run has not ended well until its results lie in a folder that is still its own."""
        world = self._world
        for is_last_try in (False, True):
            lacks_results = False
            with world.together():
                if (lacks_results := checkpointer.lacks_results()) and is_last_try:
                    raise RunError(f"Something keeps deleting the run's files in {storage.folder.path}.")
            if not world.add_counts([lacks_results])[0]:
                break
            self.summary = loop.end(self.summary["reason"] or "")
        with world.together():
            if storage.ownership is not None and (loss := storage.ownership.loss):
                world.forbid_restart()
                raise RunError(
                    f"{loss}, so nothing more was written there.\n"
                    f"The run is saved at step {self.summary['step']}. To go on, give --out {storage.folder.path}"
                )

    def _wait_for_all_to_leave(self, first_step: int, step: int) -> None:
        """The caller has left its loop. If that was for an error on one rank, the others will not come."""
        if not self._world.all_arrive(f"{self._spec.out}/{first_step}/{step}", self._spec.config.timeout.seconds):
            logger.warning("Not every process has left steps() here, so the run is not saved.")
            self._in_memory = None
            raise GeneratorExit

    @contextlib.contextmanager
    def _reporting_failure(self, loop: Loop, checkpointer: Checkpointer) -> Iterator[None]:
        self._world.watchdog.on_verdict = report = functools.partial(loop.write_summary, "failed")
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException as error:
            self._in_memory = None
            checkpointer.wait()
            report(describe(error))
            self._world.forget_failure()
            if isinstance(error, InputError) and self._spec.job.task.step > loop.first_step:
                raise with_marks_of(error, RunError(str(error))) from None  # status 2 says that nothing was trained
            raise
        finally:
            self._world.watchdog.on_verdict = None

    def _finished_earlier(self, started: Started, folder: RunFolder) -> bool:
        is_over = started.state.progress.is_over(started.run.size.total_steps, started.run.config.eval)
        is_finished = is_over and self._world.is_first and folder.is_finished()
        if is_finished and started.run.test is not None:  # it may be new, or another one
            is_changed = any(change.key.startswith("options.") for change in started.changes)
            is_finished = "test" in folder.read_summary() and not is_changed
        return is_over and self._report_if_finished(folder, is_finished)

    def _finished_without_checkpoints(self, folder: RunFolder) -> bool:
        """People delete the checkpoints of a finished run. The same command must still leave it alone."""
        is_same = False
        with self._world.together():
            if self._world.is_first and folder.checkpoints.is_empty() and folder.is_finished():
                is_same = is_same_run(self._spec, folder.read_config())
        return self._report_if_finished(folder, is_same)

    def _report_if_finished(self, folder: RunFolder, is_finished: bool) -> bool:
        self.summary = self._world.broadcast(folder.read_summary() if is_finished else {})
        if self.summary:
            logger.info("The run in %s has already finished, at step %s.", self._spec.out, self.summary["step"])
        return bool(self.summary)

    def _announce(self, loaded: _InMemory, log: RunLog) -> None:
        (run, state, changes), world = loaded.started, self._world
        checks.announce(self._spec.job, run.config, run.size, run.batches.num_samples, run.resources, world.device)
        gpu_advice.advise(state.task, run.config, world)
        if resumed := loaded.checkpoint_identity is not None:
            logger.info("Resuming from step %d.", state.step)
        log.start(state.step, without_harmless(run.config.plain()), run.resources, resumed=resumed)
        log.tell_observer(
            "start",
            state.step,
            out=log.folder.path,
            config=run.config.plain(),
            steps_per_epoch=run.size.steps_per_epoch,
            total_steps=run.size.total_steps,
            processes=world.size,
            local_processes=world.rank_info.local_size,
            device=world.device.type,
        )
        if changes:
            listed = [{"key": c.key, "old": c.old, "new": c.new, "alters_steps": c.alters_steps} for c in changes]
            log.event("changed_settings", state.step, changes=listed)

    def _say_outcome(self) -> None:
        summary = self.summary
        if summary["status"] == "interrupted":
            reason = "" if summary["reason"] == "stop_at" else f" by {summary['reason']}"
            logger.info("Stopped at step %d%s, and saved. Run it again to resume.", summary["step"], reason)
            return
        reason = f": {summary['reason']}" if summary["reason"] else ""
        best = summary["best"]
        score = f" Best {best['monitor']}: {format_number(best['value'])}, at step {best['step']}." if best else ""
        logger.info("Finished at step %d%s.%s The run is in %s", summary["step"], reason, score, self._spec.out)


def _close(steps: "weakref.ref[_Steps] | None") -> None:
    if steps is not None and (generator := steps()) is not None:
        generator.close()
