"""How fast a run goes, for the progress bar and for `events.jsonl`."""

import time
from collections import deque

from samestep.engine.progress import Progress
from samestep.engine.setup import Setup
from samestep.report.console import Position

_REFRESH_SECONDS = 0.2
_MARKS = 150


class Pace:
    def __init__(self, setup: Setup, progress: Progress) -> None:
        self._setup = setup
        self._progress = progress
        self._marks = deque([(time.monotonic(), progress.step)], maxlen=_MARKS)
        self._next_refresh = 0.0

    def refresh_is_due(self) -> bool:
        now = time.monotonic()
        if now < self._next_refresh:
            return False
        self._next_refresh = now + _REFRESH_SECONDS
        self._marks.append((now, self._progress.step))
        return True

    def position(self, loss: float | None) -> Position:
        """The speed is that of the recent past, evaluation and saving included."""
        progress, size = self._progress, self._setup.size
        then, step_then = self._marks[0]
        steps_per_second = (progress.step - step_then) / max(time.monotonic() - then, 1e-9)
        steps_left = size.total_steps - progress.step
        seconds_left = steps_left / steps_per_second if steps_per_second else None
        if self._setup.config.log.axis == "samples":
            place = ("samples", progress.samples_seen, progress.samples_seen + steps_left * size.batch_size)
        else:
            place = ("step", progress.step, size.total_steps)
        return Position(*place, loss, steps_per_second * size.batch_size, seconds_left)
