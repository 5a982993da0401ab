"""What any one process may notice and all must act on at the same step. It travels with the gradients."""

import time

from samestep.config.schema import Config
from samestep.parallel.world import World
from samestep.processes import stop_request
from samestep.units import Quantity

_FAILED, _SIGNAL, _TIME_UP, _NEWS, _FIRST_CLOCK = range(5)
CLOCKS = ("log", "save", "spare")


class Agreement:
    LENGTH = _FIRST_CLOCK + len(CLOCKS)

    def __init__(self, world: World, config: Config, started: float) -> None:
        self._world = world
        self._deadline = started + config.time_limit.seconds if config.time_limit else None
        intervals: list[Quantity | None] = [config.log.every, config.checkpoint.every, config.checkpoint.keep_every]
        self._periods = {
            place: interval.seconds
            for place, interval in enumerate(intervals, _FIRST_CLOCK)
            if interval is not None and interval.is_time and world.is_first
        }
        self._rings_at = {place: time.monotonic() + period for place, period in self._periods.items()}
        self._heard = [False] * self.LENGTH
        self.has_news = False
        """Set by a process that has something for the log which the others lack."""

    def own_counts(self) -> list[int]:
        now = time.monotonic()
        counts = [0] * self.LENGTH
        counts[_FAILED] = self._world.has_failed
        counts[_SIGNAL] = stop_request.signal_name is not None
        counts[_TIME_UP] = self._deadline is not None and now >= self._deadline
        counts[_NEWS] = self.has_news
        for place, rings_at in self._rings_at.items():
            counts[place] = now >= rings_at
        return counts

    def hear(self, totals: list[int]) -> None:
        if totals[_FAILED]:
            self._world.raise_failures()
        self._heard = [heard or total > 0 for heard, total in zip(self._heard, totals, strict=True)]

    def confer(self) -> None:
        self.hear(self._world.add_counts(self.own_counts()))

    @property
    def stop_reason(self) -> str | None:
        if self._heard[_SIGNAL]:
            return stop_request.signal_name or "a signal to another rank"
        return "the time limit" if self._heard[_TIME_UP] else None

    def take_news(self) -> bool:
        heard, self._heard[_NEWS], self.has_news = self._heard[_NEWS], False, False
        return heard

    def take_clock(self, name: str) -> bool:
        place = _FIRST_CLOCK + CLOCKS.index(name)
        heard, self._heard[place] = self._heard[place], False
        if heard and place in self._periods:
            self._rings_at[place] = time.monotonic() + self._periods[place]
        return heard
