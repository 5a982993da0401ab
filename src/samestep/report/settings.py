"""Settings of the log."""

from typing import Literal

from samestep.settings import Count, Patterns, PositiveCount, Settings, written
from samestep.units import IntervalOrTime


class LogSettings(Settings):
    every: IntervalOrTime = written("10 steps")
    axis: Literal["steps", "samples"] = "steps"
    grad_norms: dict[str, Patterns] = {}


class ProfileSettings(Settings):
    after: Count = 5
    steps: PositiveCount = 3
