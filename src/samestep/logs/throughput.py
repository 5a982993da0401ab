"""How fast a run goes, for the progress bar and for `events.jsonl`."""

import logging
import time
from collections import deque

import torch

from samestep.logs import machine
from samestep.logs.console import Position, format_duration
from samestep.stopwatch import Stopwatch
from samestep.units import RunSize

logger = logging.getLogger(__name__)

_REFRESH_SECONDS = 0.2
_MARKS = 150
_DATA_IS_THE_LIMIT = 1 / 3
_ADVICE_AFTER_SECONDS = 30.0


class Throughput:
    def __init__(self, size: RunSize, axis: str, stopwatch: Stopwatch, step: int) -> None:
        self._size, self._axis, self._stopwatch = size, axis, stopwatch
        self._marks = deque([(time.monotonic(), step)], maxlen=_MARKS)
        self._next_refresh = 0.0
        self._before = stopwatch.read()
        self._has_advised = False

    def refresh_is_due(self, step: int) -> bool:
        now = time.monotonic()
        if now < self._next_refresh:
            return False
        self._next_refresh = now + _REFRESH_SECONDS
        self._marks.append((now, step))
        return True

    def seconds(self) -> dict[str, float]:
        """By activity, since this start."""
        return {name: round(total - self._before[name], 3) for name, total in self._stopwatch.read().items()}

    def advise(self, workers: int, *, is_last: bool) -> None:
        seconds = self.seconds()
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
            *(100 * share, max(2 * workers, 2)),
        )

    def describe_time(self, device: torch.device) -> str:
        seconds = self.seconds()
        total = max(sum(seconds.values()), 1e-9)
        shares = ", ".join(f"{name} {value / total:.0%}" for name, value in seconds.items() if value / total >= 0.005)
        memory = machine.peak_memory(device)
        on_device = f", and {memory['peak_device_memory_mb']:,.0f} MB on the GPU" if len(memory) > 1 else ""
        return f"Time {format_duration(total)}: {shares}. Peak memory {memory['peak_memory_mb']:,.0f} MB{on_device}."

    def position(self, step: int, samples_seen: int, loss: float | None) -> Position:
        """The speed is that of the recent past, evaluation and saving included."""
        size = self._size
        then, step_then = self._marks[0]
        steps_per_second = (step - step_then) / max(time.monotonic() - then, 1e-9)
        steps_left = size.total_steps - step
        seconds_left = steps_left / steps_per_second if steps_per_second else None
        if self._axis == "samples":
            place = ("samples", samples_seen, samples_seen + size.samples_in(size.total_steps) - size.samples_in(step))
        else:
            place = ("step", step, size.total_steps)
        return Position(*place, loss, steps_per_second * size.batch_size_at(step), seconds_left)
