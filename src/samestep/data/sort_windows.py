"""Which stretches of an epoch are sorted together, under `sort_window`.

Sorting only moves samples inside a window. A window that has begun is finished as it was planned, even if the run is
resumed with other sizes, so no sample is repeated or passed over.
"""

from typing import NamedTuple

from samestep.pace import Pace


class Window(NamedTuple):
    epoch: int
    start: int
    sizes: tuple[int, ...]
    """Of the batches that it was planned for."""

    @property
    def stop(self) -> int:
        return self.start + sum(self.sizes)


class SortWindows:
    def __init__(self, pace: Pace) -> None:
        *earlier, stage = pace.stages
        self._pace, self._steps = pace, stage.sort_steps
        self._earlier = SortWindows(Pace(pace.length, earlier)) if earlier else None
        self._begins = (0, 0)
        if self._earlier is not None:
            last = pace.place(stage.step - 1)
            self._begins = (last.epoch, self._earlier.around(last.epoch, last.offset + last.batch_size - 1).stop)
        self._first_step = pace.step_at(*self._begins)

    def around(self, epoch: int, offset: int) -> Window:
        pace = self._pace
        if self._earlier is not None and (epoch, offset) < self._begins:
            return self._earlier.around(epoch, offset)
        step, end = pace.step_at(epoch, offset + 1) - 1, pace.step_at(epoch + 1)
        if step < self._first_step:  # the rest of the batch in which the earlier window has ended
            place = pace.place(step)
            return Window(epoch, self._begins[1], (place.offset + place.batch_size - self._begins[1],))
        step -= (step - max(self._first_step, pace.step_at(epoch))) % self._steps
        sizes = tuple(pace.place(each).batch_size for each in range(step, min(step + self._steps, end)))
        return Window(epoch, pace.place(step).offset, sizes)
