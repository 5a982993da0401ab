"""Settings of the log."""

from typing import Literal

from samestep.settings import Settings, written
from samestep.units import IntervalOrTime


class LogSettings(Settings):
    every: IntervalOrTime = written("10 steps")
    axis: Literal["steps", "samples"] = "steps"
