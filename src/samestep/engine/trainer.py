"""The Python interface to the engine."""

import atexit
import contextlib
import dataclasses
import functools
import os
import time
import weakref
from collections.abc import Generator, Iterator, Mapping
from typing import Any, cast

import torch.distributed as dist

from samestep.checkpoint.places import absolute_place
from samestep.cluster.launchers import find_member
from samestep.cluster.resources import tune_allocator
from samestep.config.check import check_config
from samestep.config.draft import Draft
from samestep.engine.evaluation import Evaluator
from samestep.engine.kernels import kernel_settings
from samestep.engine.session import Plan, Session, load_state, open_plan
from samestep.errors import InputError, Stopped
from samestep.parallel.world import World, connect
from samestep.processes import Member, stop_request
from samestep.report.console import show_messages
from samestep.task import Job


class Trainer:
    """Trains `job` into the folder `out`, resuming the run that is there.

    `config` has the keys of a YAML config. Under a launcher such as torchrun, make one on every process.
    """

    def __init__(
        self,
        job: Job,
        config: Mapping[str, Any] | None = None,
        out: str | os.PathLike[str] | None = None,
        *,
        accept_changes: bool = False,
        reset_optimizer: bool = False,
    ) -> None:
        if not isinstance(job, Job):
            raise InputError(f"A Trainer takes a samestep.Job(task, train=..., val=...), not {type(job).__name__}.")
        if not isinstance(config, Mapping | None):
            raise InputError(f"A Trainer takes its config as a mapping, not {type(config).__name__}.")
        checked = check_config(Draft(_as_dicts(config or {})))
        if checked.options and checked.recipe is None:
            raise InputError("options: these are a recipe's arguments, and this job is already built. Leave them out.")
        self._plan = Plan(
            job,
            checked,
            None if out is None else absolute_place(out),
            time.monotonic(),
            accept_changes,
            reset_optimizer,
        )
        self._member: Member | None = None
        # Alone, in someone's program, a long pause may be a debugger: end the process only if they asked for that.
        self._always_watch = "timeout" in checked.model_fields_set
        self._session: Session | None = None
        self._open_steps: weakref.ref[Generator[int | None, None, None]] | None = None

    @classmethod
    def _for_command(cls, plan: Plan, member: Member) -> "Trainer":
        trainer = cls(plan.job)
        trainer._plan, trainer._member, trainer._always_watch = plan, member, True
        return trainer

    def fit(self, *, stop_at: int | None = None) -> dict[str, Any]:
        """Train to the end, or to step `stop_at`, and return the summary.

        A signal or the time limit saves the run and raises `samestep.Stopped`.
        """
        for _ in self.steps(stop_at=stop_at):
            pass
        assert self._session is not None
        return self._session.summary

    def steps(self, *, stop_at: int | None = None) -> Iterator[int]:
        """Train one step each time it is advanced, and yield the number done. Leaving it early saves the run.

        The checkpoint is loaded at once, so that jobs which share a network have all loaded before any goes on.
        """
        if self._plan.out is None:
            raise InputError("Training needs a folder for its logs and checkpoints: Trainer(job, config, out=DIR).")
        _close(self._open_steps)
        steps = self._steps(stop_at)
        self._open_steps = weakref.ref(steps)
        next(steps, None)
        return cast(Iterator[int], steps)

    def _steps(self, stop_at: int | None) -> Generator[int | None, None, None]:
        world = self._connect()
        tune_allocator(world.device.type, memory_is_short=self._plan.config.sharding != "none")
        self._session = session = Session(self._plan, world, self._session.live if self._session else None)
        # An iterator that is still open at exit is saved, and its workers ended, while that is still possible.
        atexit.register(at_exit := functools.partial(_close, self._open_steps))
        try:
            with stop_request.listening(), self._watching(world):
                yield from session.steps(stop_at)
        finally:
            atexit.unregister(at_exit)
            if session.live is not None:  # a reset is done once
                self._plan = dataclasses.replace(self._plan, reset_optimizer=False)
            elif self._plan.job.task.step > 0:
                self._plan = dataclasses.replace(self._plan, must_resume=True)
        if session.was_stopped:
            raise Stopped
        if session.last_step_taken is not None:
            yield session.last_step_taken

    def evaluate(self) -> dict[str, Any]:
        """The validation values of the run's present weights. Nothing is logged or written."""
        if not self._plan.job._val_sets:
            raise InputError("The job has no validation set. Give it val=.")
        world = self._connect()
        with self._watching(world):
            live = self._session.live if self._session else None
            if live is None:
                with (
                    open_plan(self._plan, world, to_write=False)
                    if self._plan.out
                    else contextlib.nullcontext() as storage
                ):
                    live = load_state(self._plan, world, storage, None, to_train=False)
            setup = live.state.setup
            with kernel_settings(setup.threads, setup.config, world.device):
                evaluation = Evaluator(live.state).run()
        assert evaluation is not None
        return evaluation.values

    def _connect(self) -> World:
        member = self._member or find_member()
        if dist.is_initialized() and member.size == 1 and dist.get_world_size() > 1:
            rank, size = dist.get_rank(), dist.get_world_size()  # the user's own processes, on one host
            member = Member(rank, size, local_rank=rank, local_size=size)
        show_messages(member.rank == 0)
        return connect(member, self._plan.config.device)

    def _watching(self, world: World) -> contextlib.AbstractContextManager[None]:
        if world.size == 1 and not self._always_watch:
            return contextlib.nullcontext()
        return world.watchdog.watching(self._plan.config.timeout.seconds)


def _close(steps: "weakref.ref[Generator[int | None, None, None]] | None") -> None:
    if steps is not None and (generator := steps()) is not None:
        generator.close()


def _as_dicts(value: Any) -> Any:
    return {key: _as_dicts(item) for key, item in value.items()} if isinstance(value, Mapping) else value
