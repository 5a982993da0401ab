"""The files that a start goes on from."""

from dataclasses import dataclass, field
from typing import Any

from samestep.checkpoint import store
from samestep.checkpoint.reader import CheckpointReader


@dataclass(frozen=True)
class Stored:
    """What a start goes on from: a checkpoint, or for evaluation any of a run's weight files."""

    files: CheckpointReader
    step: int
    total_steps: int
    is_average: bool = False
    """Whether the average's weights stand in for the live ones."""
    state: dict[str, Any] = field(default_factory=dict)
    """The content of the state file, if there is one."""

    @classmethod
    def from_checkpoint(cls, files: CheckpointReader) -> "Stored":
        state = files.read(store.STATE) or {}
        return cls(files, state["progress"]["step"], state["total_steps"], state=state)
