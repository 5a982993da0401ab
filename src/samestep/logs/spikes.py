"""What counts as a spike in a run's train lines, for the report and for `checkpoint.keep_before_spikes`."""

import math
import shlex
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

LINES_BEFORE, _FEWEST_LINES_BEFORE = 20, 5
_DEVIATIONS, _LEAST_RISE = 10, 0.1


def replay_command(run: str, step: int) -> str:
    return f"samestep replay {shlex.quote(run)} --step {step}"


def loss_names(names: Iterable[str]) -> list[str]:
    """The phases' own losses where there are several, since their sum jumps when a phase begins."""
    names = list(names)
    of_phases = [name for name in names if name.endswith("/loss") and f"{name[:-4]}grad_norm" in names]
    return of_phases or ["loss"] * ("loss" in names)


def find_spikes(losses: NDArray[np.float64]) -> list[tuple[int, float]]:
    """The place of each, and the median of the lines before it.

    A spike is above all of those lines, and above their median by a tenth of it and by ten median deviations.
    """
    if not len(losses):
        return []
    padded = np.concatenate([np.full(LINES_BEFORE, -np.inf), losses[:-1]])
    records = np.flatnonzero(losses > sliding_window_view(padded, LINES_BEFORE).max(1))
    spikes = []
    for place in records[records >= _FEWEST_LINES_BEFORE].tolist():
        before = losses[max(place - LINES_BEFORE, 0) : place]
        usual = float(np.median(before))
        if losses[place] - usual > max(_DEVIATIONS * np.median(np.abs(before - usual)), _LEAST_RISE * abs(usual)):
            spikes.append((place, usual))
    return spikes


class SpikeWatch:
    """The same, line by line."""

    def __init__(self) -> None:
        self._recent: dict[str, deque[float]] = {}

    def is_spike(self, line: Mapping[str, Any]) -> bool:
        found = False
        for name in loss_names(line):
            if isinstance(loss := line[name], int | float) and math.isfinite(loss):
                recent = self._recent.setdefault(name, deque(maxlen=LINES_BEFORE + 1))
                is_record = loss > max(list(recent)[-LINES_BEFORE:], default=math.inf)
                recent.append(loss)
                found |= is_record and any(place == len(recent) - 1 for place, _ in find_spikes(np.array(recent)))
        return found
