"""The checkpoints that pruning spares, so that a skipped update or a spike can be replayed from nearby."""

import bisect
import math
from collections.abc import Iterable, Mapping
from itertools import pairwise


class Sparing:
    """The training thread notes steps, and the threads that prune ask."""

    def __init__(self, limits: Mapping[str, int] | None = None) -> None:
        """For each kind of trouble, for how many of the latest a checkpoint is spared."""
        self._limits = {kind: limit for kind, limit in (limits or {}).items() if limit}
        self._steps: dict[str, list[int]] = {kind: [] for kind in self._limits}
        self.undecided: int | None = None
        """The step of the last train line, if the next may be a spike."""

    def note(self, kind: str, steps_done: int) -> None:
        """A replay must begin with at most this many steps done."""
        if kind in self._steps:
            bisect.insort(self._steps[kind], steps_done)

    def __bool__(self) -> bool:
        return self.undecided is not None or any(self._steps.values())

    def choose(self, saved: Iterable[int]) -> set[int]:
        spans = list(pairwise([*sorted(saved), math.inf]))
        spared = {first for first, end in spans if self.undecided is not None and first <= self.undecided < end}
        for kind, steps in self._steps.items():
            troubled = [
                first for first, end in spans if bisect.bisect_left(steps, first) < bisect.bisect_left(steps, end)
            ]
            spared.update(troubled[-self._limits[kind] :])
        return set(map(int, spared))
