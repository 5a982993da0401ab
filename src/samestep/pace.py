"""Where in the data each step stands, when the batch grows in a warm-up or was changed on a resume."""

import bisect
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

ENDLESS = 1 << 60
"""The length of an epoch that nobody knows."""


class Stage(NamedTuple):
    """The settings that hold from `step` on. Checkpoints hold these fields, in this order."""

    step: int
    batch_size: int
    warmup_start: int = 0
    warmup_length: int = 0
    warmup_in_samples: bool = False
    sort_steps: int = 1

    def size_and_duration(self, step: int, seen: int) -> tuple[int, int]:
        """The batch size at a step, and for how many steps it stays so."""
        done, growth = seen if self.warmup_in_samples else step, self.batch_size - self.warmup_start
        if done >= self.warmup_length or growth == 0:
            return self.batch_size, ENDLESS
        grown = growth * done // self.warmup_length
        size, to_go = self.warmup_start + grown, -(-(grown + 1) * self.warmup_length // growth) - done
        return size, -(-to_go // size) if self.warmup_in_samples else to_go


class Place(NamedTuple):
    """Of one step's batch."""

    epoch: int
    offset: int
    """The samples of this epoch before it."""
    seen: int
    """The samples of the run before it."""
    batch_size: int


class Pace:
    """Each step goes on where the one before has ended. An epoch is over when the next batch does not fit."""

    def __init__(self, length: int, stages: Sequence[Stage]) -> None:
        self.length, self.stages = length, list(stages)
        self._used = (-1, 0)  # an epoch, and its samples without the remainder
        self._steps: list[int] = []
        self._places: list[Place] = []
        for stage, end in zip(stages, [*(later.step for later in stages[1:]), ENDLESS], strict=True):
            step = stage.step
            while step < end:
                place = self.place(step) if self._steps else Place(0, 0, 0, 0)
                size, duration = stage.size_and_duration(step, place.seen)
                if size != place.batch_size:
                    self._steps.append(step)
                    self._places.append(place._replace(batch_size=size))
                step += duration

    @property
    def is_steady(self) -> bool:
        return len(self._steps) == 1

    def place(self, step: int) -> Place:
        leg = bisect.bisect_right(self._steps, step) - 1
        (epoch, offset, seen, size), steps = self._places[leg], step - self._steps[leg]
        seen += steps * size
        if steps < (steps_left := (self.length - offset) // size):
            return Place(epoch, offset + steps * size, seen, size)
        epochs, steps = divmod(steps - steps_left, max(self.length // size, 1))
        return Place(epoch + 1 + epochs, steps * size, seen, size)

    def step_at(self, epoch: int, offset: int = 0) -> int:
        """The first step that begins there or later."""
        return bisect.bisect_left(range(ENDLESS), (epoch, offset), key=lambda step: self.place(step)[:2])

    def done(self, step: int, unit: str) -> Fraction:
        """The `samples` or `epochs` that so many steps amount to."""
        epoch, offset, seen, _ = self.place(step)
        if unit == "samples":
            return Fraction(seen)
        if self._used[0] != epoch:
            last = self.place(self.step_at(epoch + 1) - 1)
            self._used = (epoch, last.offset + last.batch_size)
        return epoch + Fraction(offset, self._used[1])

    def steps_for(self, amount: Fraction, unit: str) -> Fraction:
        """The inverse of `done`."""
        if amount == 0:
            return amount
        step = bisect.bisect_left(range(ENDLESS), amount, key=lambda step: self.done(step, unit))
        before, after = self.done(step - 1, unit), self.done(step, unit)
        return step - (after - amount) / (after - before)
