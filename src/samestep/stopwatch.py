"""Where a process's time goes."""

import contextlib
from collections.abc import Callable, Iterator
from time import perf_counter

ACTIVITIES = ("data", "compute", "exchange", "evaluation", "saving", "other")
PAUSED = "paused"


class Stopwatch:
    """Every moment counts towards one activity."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys((*ACTIVITIES, PAUSED), 0.0)
        self.on_switch: Callable[[str], None] | None = None
        self._activity, self._since = PAUSED, perf_counter()

    def switch(self, activity: str) -> None:
        now = perf_counter()
        self.seconds[self._activity] += now - self._since
        self._activity, self._since = activity, now
        if self.on_switch is not None:
            self.on_switch(activity)

    @contextlib.contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        earlier = self._activity
        self.switch(activity)
        try:
            yield
        finally:
            self.switch(earlier)

    def read(self) -> dict[str, float]:
        self.switch(self._activity)
        return {activity: self.seconds[activity] for activity in ACTIVITIES}
