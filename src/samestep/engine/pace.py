"""How fast a run goes, for the progress bar and for `events.jsonl`."""

import logging
import time
from collections import deque

from samestep.engine.progress import Progress
from samestep.engine.setup import Setup
from samestep.report import machine
from samestep.report.console import Position, format_duration

logger = logging.getLogger(__name__)

_REFRESH_SECONDS = 0.2
_MARKS = 150
_DATA_IS_THE_LIMIT = 1 / 3
_ADVICE_AFTER_SECONDS = 30.0


class Pace:
    def __init__(self, setup: Setup, progress: Progress) -> None:
        self._setup = setup
        self._progress = progress
        self._marks = deque([(time.monotonic(), progress.step)], maxlen=_MARKS)
        self._next_refresh = 0.0
        self._before = setup.stopwatch.read()
        self._has_advised = False

    def refresh_is_due(self) -> bool:
        now = time.monotonic()
        if now < self._next_refresh:
            return False
        self._next_refresh = now + _REFRESH_SECONDS
        self._marks.append((now, self._progress.step))
        return True

    def seconds(self) -> dict[str, float]:
        """By activity, since this start."""
        return {name: round(total - self._before[name], 3) for name, total in self._setup.stopwatch.read().items()}

    def advise(self, *, is_last: bool) -> None:
        seconds, setup = self.seconds(), self._setup
        share = seconds["data"] / max(seconds["data"] + seconds["compute"] + seconds["exchange"], 1e-9)
        if (
            self._has_advised
            or share < _DATA_IS_THE_LIMIT
            or seconds["data"] < (1 if is_last else _ADVICE_AFTER_SECONDS)
        ):
            return
        self._has_advised = True
        logger.info(
            "Data is the limit: %.0f%% of the training time was spent waiting for it. Try workers=%d, if cores are "
            "free or the disk is slow. Make samples cheaper: decode under @samestep.cached, with a `cache` that holds "
            "them, or store them smaller and on a local disk.",
            *(100 * share, max(2 * setup.workers, 2)),
        )

    def describe_time(self) -> str:
        seconds = self.seconds()
        total = max(sum(seconds.values()), 1e-9)
        shares = ", ".join(f"{name} {value / total:.0%}" for name, value in seconds.items() if value / total >= 0.005)
        memory = machine.peak_memory(self._setup.world.device)
        on_device = f", and {memory['peak_device_memory_mb']:,.0f} MB on the GPU" if len(memory) > 1 else ""
        return f"Time {format_duration(total)}: {shares}. Peak memory {memory['peak_memory_mb']:,.0f} MB{on_device}."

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
