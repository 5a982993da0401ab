"""What was asked for, and what start-up fixes for the whole run."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from samestep.config.schema import Config
from samestep.data.assignment import Split
from samestep.data.source import BatchSource
from samestep.engine.backend_flags import BackendFlags
from samestep.engine.evaluation.evaluator import Evaluator
from samestep.job import Job
from samestep.parallel.parallelism import Parallelism
from samestep.parallel.world import World
from samestep.stopwatch import Stopwatch
from samestep.units import RunSize


@dataclass(frozen=True)
class RunSpec:
    """A `Trainer`'s arguments, or a command's."""

    job: Job
    config: Config
    out: str | None
    started: float
    """When the time limit began, on the monotonic clock."""
    accept_changes: bool = False
    reset_optimizer: bool = False
    defaulted_options: frozenset[str] = frozenset()
    """The recipe's options that were not given."""
    split: Split = field(default_factory=Split)
    on_every_host: bool = True
    """Whether hosts that do not share the run folder keep one each."""
    first_format: int | None = None
    """Whose rules a start without a checkpoint follows, if it repeats an older run's."""
    as_format_1: "Callable[[RunSpec], RunSpec] | None" = None
    """Set if a run that began in format 1 would have other data, or other settings from its preset."""
    is_last_use: bool = False
    """Whether nothing needs the task after this, so that an evaluation may shard it."""

    def __post_init__(self) -> None:
        if monitor := self.job.monitor_in_place_of.get(self.config.eval.monitor or ""):
            settings = self.config.eval.model_copy(update={"monitor": monitor})
            object.__setattr__(self, "config", self.config.model_copy(update={"eval": settings}))


@dataclass(frozen=True)
class Run:
    """Only the session, the loop and the step are given this. All else gets the fields that it uses."""

    config: Config
    size: RunSize
    world: World
    batches: BatchSource
    parallelism: Parallelism
    evaluator: Evaluator
    backend_flags: BackendFlags
    seed: Callable[..., None]
    """Seeds all generators for a position in the run."""
    autocast: Callable[[], AbstractContextManager[Any]]
    resources: dict[str, int]
    """The numbers of processes, threads and loader workers."""
    description: dict[str, Any]
    """The settings and data, which a resume is compared with."""
    test: Any = None
    """The job's test set."""
    unit: str | None = None
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
