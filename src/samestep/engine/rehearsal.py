"""A run's own steps, taken outside its folder: nothing is logged, evaluated or saved unless it is asked for.

`samestep replay` and `train --smoke` work through this. Each method is a collective.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from samestep.checkpoint.checkpointer import Checkpointer
from samestep.checkpoint.reader import CheckpointReader
from samestep.checkpoint.storage import open_storage
from samestep.data.cache import shared_cache
from samestep.engine.as_begun import as_begun
from samestep.engine.flags import Intervals, StepFlags
from samestep.engine.metrics import TrainMetrics
from samestep.engine.run import RunSpec
from samestep.engine.skips import SkippedUpdates
from samestep.engine.start import start
from samestep.engine.step import train_step
from samestep.engine.stored import Stored
from samestep.engine.update import UpdateResult
from samestep.errors import RunError
from samestep.job import Job
from samestep.launch.resources import default_cache_bytes
from samestep.logs.media import MediaBuffer
from samestep.parallel.world import World


class Saved(NamedTuple):
    """A checkpoint that rank 0 can read."""

    step: int
    files: dict[str, Path]
    sizes: dict[str, int] = {}
    """In bytes."""


class Outcome(NamedTuple):
    """Of one phase's update."""

    step: int
    """Counted as the log does, from 1."""
    phase: str
    loss: float
    grad_norm: float
    is_applied: bool
    is_fault: bool
    """Skipped, and neither for a weight of 0 nor for fp16's loss scale."""

    @classmethod
    def of(cls, result: UpdateResult) -> "Outcome":
        weight, ok = float(result.weight), bool(result.ok)
        is_expected = weight == 0 or (result.loss_scale is not None and bool(result.loss_scale.backed_off))
        loss = float(result.weighted_loss) / (weight or 1)
        return cls(
            result.step + 1, result.phase, loss, float(result.grad_norms["grad_norm"]), ok, not (ok or is_expected)
        )


class _UnloggedSkips(SkippedUpdates):
    def add(self, result: UpdateResult) -> None:
        """The caller has the outcomes, and judges them itself."""


class _NoLog:
    def event(self, kind: str, step: int, /, **details: Any) -> None:
        pass


class Rehearsal:
    def __init__(
        self, spec: RunSpec, world: World, saved: Saved | None, adapt: Callable[[Job], Job] = lambda job: job
    ) -> None:
        stored = Stored.from_checkpoint(CheckpointReader(world, saved.files, source=0)) if saved else None
        spec = as_begun(spec, stored, world)
        spec = replace(spec, job=adapt(spec.job))
        self.job, self.world = spec.job, world
        self.run, self.state, self.changes = start(spec, world, stored, to_train=True)
        self.intervals, self.flags = Intervals(self.run.config, self.run.size), StepFlags(world)
        progress, phases = self.state.progress, [phase.name for phase in self.state.phases]
        self._metrics = TrainMetrics(phases, progress, world, _UnloggedSkips(progress, world, _NoLog().event))
        self._media = MediaBuffer()

    @contextlib.contextmanager
    def opened(self) -> Iterator["Rehearsal"]:
        """Afterwards it lets go of the task, so that the next one finds the device's memory free."""
        cache = self.run.config.cache
        with (
            shared_cache(default_cache_bytes() if cache is None else cache, self.world),
            self.state.tuning.applied(),
            self.run.backend_flags.applied(),
            self._media.attached_to(self.state.task),
        ):
            self._begin_training()
            yield self
        vars(self).clear()
        gc.collect()

    def _begin_training(self) -> None:
        for optimizer in reversed(self.state.optimizers.values()):
            optimizer.train()

    @contextlib.contextmanager
    def loading(self, steps: range) -> Iterator[None]:
        """Around these steps. If they are not the next, those between are left out."""
        self.state.progress.step = steps.start
        self.state.show_step()
        with self.run.batches.loading(steps):
            yield

    def step(self) -> list[Outcome]:
        results = train_step(self.run, self.state, self.flags)
        self._metrics.add(results)
        self._media.take()
        if reason := self.flags.stop_reason:
            with self.world.together():
                raise RunError(f"Stopped by {reason}.")
        return list(map(Outcome.of, results))

    def train_line(self) -> dict[str, Any]:
        return self._metrics.take_values() | self.run.batches.logged_values(self.state.step)

    def follow_plateaus(self, values: dict[str, Any]) -> None:
        """Given the values of an evaluation at this step. Nothing else of one can alter the steps."""
        state, settings = self.state, self.run.config.eval
        score = values.get(settings.monitored)
        if state.progress.evaluated_step < state.step and settings.monitored in values:
            state.progress.evaluated_step = state.step
            for phase in state.phases if self.intervals.evaluates_at(state.step) else ():
                if phase.plateau is not None:
                    phase.plateau.observe(
                        state.step, float("nan") if score is None else score, settings.lower_is_better
                    )

    def save(self, folder: Path) -> Saved:
        """Into a new folder on rank 0's host."""
        run, state, world = self.run, self.state, self.world
        out, timeout = world.broadcast(str(folder)), run.config.timeout.seconds
        shards = run.parallelism.num_shards
        with open_storage(out, None, timeout, world, to_write=True, on_every_host=False) as storage:
            checkpointer = Checkpointer(storage, 1, self.job.metadata, _NoLog(), world)
            with state.evaluation_weights():
                world.watchdog.beat("saving")
                sums, about = self._metrics.all_unlogged_sums(), run.description | {"cursors": run.batches.cursors()}
                parts = state.checkpoint_parts(about, sums, run.parallelism, is_writer=checkpointer.is_writer)
                checkpointer.save(state.step, parts, keep_forever=False, in_background=False, num_shards=shards)
            world.raise_failures()
        entries = checkpointer.last.manifest["files"] if checkpointer.last else {}
        files = {name: storage.folder.checkpoints.path(state.step) / name for name in entries}
        return world.broadcast(Saved(state.step, files, {name: entry["bytes"] for name, entry in entries.items()}))
