"""The settings of the data's order."""

from typing import Self

from pydantic import model_validator

from samestep.settings import PositiveCount, SettingError, Settings
from samestep.units import Interval


class ShuffleSettings(Settings):
    enabled: bool = True
    """`shuffle: false` is short for setting this."""
    block: PositiveCount | None = None
    """Neighbouring samples that are read together. `Shards` and `Packed` choose their own; else 1,000."""
    window: PositiveCount | None = None
    """Blocks that a micro-batch draws from at a time. `Shards` and `Packed` choose their own; else 16."""

    @property
    def asks_for_blocks(self) -> bool:
        return self.block is not None or self.window is not None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.asks_for_blocks and not self.enabled:
            raise SettingError("enabled", "`block` and `window` say how to shuffle. Remove them, or this")
        return self


class BatchWarmupSettings(Settings):
    start: PositiveCount
    """The first step's batch size."""
    over: Interval
    """How long the batch takes to reach `batch_size`."""
