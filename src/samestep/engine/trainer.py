"""The Python interface to the engine."""

import contextlib
import functools
import os
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch.distributed as dist

from samestep.config.check import check_config
from samestep.config.draft import Draft
from samestep.engine.run import RunSpec
from samestep.engine.session import Session
from samestep.errors import InputError
from samestep.fileio.places import absolute_place
from samestep.job import Job, validation_sets
from samestep.launch.launchers import find_rank_info
from samestep.logs.console import show_messages
from samestep.parallel.world import connect
from samestep.processes import RankInfo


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
        checked = check_config(Draft(_as_plain(config or {})))
        if checked.options and checked.recipe is None:
            raise InputError("options: these are a recipe's arguments, and this job is already built. Leave them out.")
        place = None if out is None else absolute_place(out)
        self._spec = RunSpec(job, checked, place, time.monotonic(), accept_changes, reset_optimizer)

    @functools.cached_property
    def _session(self) -> Session:
        """The processes meet at its first use."""
        rank_info, config = _find_own_place(), self._spec.config
        show_messages(rank_info.rank == 0)
        # Alone, in someone's program, a long pause may be a debugger: end the process only if they asked for that.
        return Session(self._spec, connect(rank_info, config.device), always_watch="timeout" in config.model_fields_set)

    def fit(self, *, stop_at: int | None = None) -> dict[str, Any]:
        """Train to the end, or to step `stop_at`, and return the summary.

        A signal or the time limit saves the run and raises `samestep.Stopped`.
        """
        for _ in self._steps(stop_at, yields_steps=False):
            pass
        return self._session.summary

    def steps(self, *, stop_at: int | None = None) -> Iterator[int]:
        """Train one step each time it is advanced, and yield the number done. Leaving it early saves the run.

        The checkpoint is loaded at once, so that jobs which share a network have all loaded before any goes on.
        """
        return self._steps(stop_at, yields_steps=True)

    def _steps(self, stop_at: int | None, *, yields_steps: bool) -> Iterator[int]:
        if self._spec.out is None:
            raise InputError("Training needs a folder for its logs and checkpoints: Trainer(job, config, out=DIR).")
        return self._session.steps(stop_at, yields_steps=yields_steps)

    def evaluate(self) -> dict[str, Any]:
        """The validation values of the run's present weights. Nothing is logged or written."""
        if not validation_sets(self._spec.job):
            raise InputError("The job has no validation set. Give it val=.")
        return self._session.evaluate().values


def _find_own_place() -> RankInfo:
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return find_rank_info()
    with contextlib.suppress(InputError):  # the user's script may know a launcher that we do not
        if (found := find_rank_info()).size > 1:
            return found
    rank, hosts = dist.get_rank(), [""] * dist.get_world_size()
    group: Any = dist.new_group(backend="gloo")
    dist.all_gather_object(hosts, socket.gethostname(), group)
    return RankInfo(rank, len(hosts), hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank]))


def _as_plain(value: Any) -> Any:
    """Hydra's mappings and lists are no dicts and lists."""
    if isinstance(value, Mapping):
        return {key: _as_plain(item) for key, item in value.items()}
    is_list = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    return [_as_plain(item) for item in value] if is_list else value
