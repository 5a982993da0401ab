"""Settings of the log."""

from typing import Literal

from pydantic import Field

from samestep.settings import Settings
from samestep.units import IntervalOrTime


class LogSettings(Settings):
    every: IntervalOrTime = Field(default="10 steps")
    axis: Literal["steps", "samples"] = "steps"
