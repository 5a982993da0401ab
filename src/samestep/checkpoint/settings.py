"""Settings of saving, and of starting from other weights."""

from pathlib import PurePath
from typing import Any, Literal

from pydantic import model_validator

from samestep.settings import AbsolutePath, Count, PositiveCount, Settings, written
from samestep.units import IntervalOrTime


class CheckpointSettings(Settings):
    every: IntervalOrTime = written("10 minutes")
    """There is also a checkpoint at a stop and at the end."""
    keep: PositiveCount = 3
    """How many of the latest are kept."""
    keep_every: IntervalOrTime | None = None
    """Also save at this interval, and never prune those."""
    weights: Literal["all", "trainable"] = "all"
    """`trainable` leaves the frozen base out of every file. It is fixed at the run's first start."""
    keep_before_skips: Count = 2
    """Up to so many more are kept for `samestep replay`: those before the latest skipped updates."""
    keep_before_spikes: Count = 0
    """The same for spikes in the train lines' loss."""
    compare_replicas: bool = True
    """At each save, end the job if the processes' weights differ."""
    mirror: str | None = None
    """A second place for the run: a folder or a URL."""


class InitSettings(Settings):
    path: AbsolutePath
    """A run folder, a safetensors file or a `.pth` file."""
    prefix: str = ""
    """Take only the file's keys that start with this, and cut it off."""
    into: str = ""
    """Put this before each key: the submodule of the task that is loaded."""
    strict: bool = False
    """Refuse a file that does not fit exactly."""

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_path(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str | PurePath) else given
