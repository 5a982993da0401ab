"""The samples of any micro-batch of any step, computed directly.

`Pace` says which places of the data's `Sequence` a step takes, and here they are dealt to its micro-batches.
"""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np

from samestep.data.permutation import Ints, permuted
from samestep.data.sequences import Sequence, Shuffled
from samestep.data.sort_windows import SortWindows, Window
from samestep.pace import Pace, Place, Stage
from samestep.randomness import derive

_PLACES_AHEAD = 1024


def shrunk(sizes: list[int], batch_size: int) -> list[int]:
    """The micro-batches of a smaller batch. They stay as many as can have two samples, and the rest are empty."""
    if batch_size == sum(sizes):
        return sizes
    count, room = min(max(batch_size // 2, 1), len(sizes)), list(accumulate(sizes))
    while room[count - 1] < batch_size:
        count += 1
    smaller = [0] * len(sizes)
    for position in reversed(range(count)):  # the short ones first
        smaller[position] = min(sizes[position], batch_size // (position + 1))
        batch_size -= smaller[position]
    return smaller


class DataOrder:
    """By default, each epoch is one permutation keyed by the seed and the epoch, without its remainder."""

    def __init__(
        self,
        length: int,
        micro_batch_sizes: list[int],
        seed: int,
        *,
        pace: Pace | None = None,
        sequence: Sequence | None = None,
        lanes: Ints | None = None,
        sort_key: Callable[[int], Any] | None = None,
    ) -> None:
        """`lanes` are those that the `sequence` was arranged for."""
        self.length, self.batch_size = length, sum(micro_batch_sizes)
        self.pace = pace or Pace(length, [Stage(0, self.batch_size)])
        self.steps_per_epoch = self.pace.length // self.batch_size
        self.sequence = sequence or Shuffled(length, seed)
        self._sizes, self._seed, self._sort_key = list(micro_batch_sizes), seed, sort_key
        self._lanes = lanes if self.sequence.follows_lanes else None
        has_windows = sort_key is not None and any(stage.sort_steps > 1 for stage in self.pace.stages)
        self._windows = SortWindows(self.pace) if has_windows else None
        self._window, self._sorted = Window(-1, 0, ()), dict[int, Ints]()
        self._step, self._edges = -1, [0]
        self._whole_batch: list[int] | None = None
        is_simple = type(self.sequence) in (Sequence, Shuffled) and sort_key is None and self.pace.is_steady
        self._looks_ahead = is_simple and self.batch_size == self.pace.place(0).batch_size <= _PLACES_AHEAD // 4
        self._starts, self._ahead_from, self._ahead = [0, *accumulate(self._sizes)], 0, list[int]()

    def place(self, step: int) -> Place:
        return self.pace.place(step)

    def _turn_to(self, step: int) -> None:
        if step == self._step:
            return
        place = self._place = self.place(step)
        self._step, self._whole_batch = step, None
        size = min(place.batch_size, self.batch_size)  # a trial may ask for a step from before a change of size
        if size != self._edges[-1]:
            self._edges = [0, *accumulate(shrunk(self._sizes, size))]
        self._places = np.arange(size) + self._first_place(place)
        if self._lanes is not None:  # whatever the batch size, a process gets places of the same few lanes
            self._places = self._places[np.argsort(self._lanes[self._places % len(self._lanes)], kind="stable")]

    def _first_place(self, place: Place) -> int:
        return place.epoch * self.length + place.offset if self.sequence.has_epochs else place.seen

    def filled_positions(self, step: int) -> float:
        """How many micro-batches have samples, where a warm-up's batch is too small for all."""
        size = self.batch_size if self.pace.is_steady else self.place(step).batch_size
        return math.inf if size >= self.batch_size else sum(map(bool, shrunk(self._sizes, size)))

    def batch(self, step: int) -> list[int]:
        return [index for position in range(len(self._sizes)) for index in self.micro_batch(step, position)]

    def micro_batch(self, step: int, position: int) -> list[int]:
        """Empty where a warm-up's batch is too small to reach this position."""
        if self._looks_ahead:
            return self._from_ahead(self._first_place(self.place(step)) + self._starts[position], self._sizes[position])
        self._turn_to(step)
        first, last = self._edges[position : position + 2]
        if first == last:
            return []
        if self._sort_key is None or self.pace.stages[-1].sort_steps > 1:
            return self._samples(self._places[first:last])
        if self._whole_batch is None:
            self._whole_batch = sorted(self._samples(self._places), key=self._sort_key)
        return self._whole_batch[first:last]

    def _from_ahead(self, first: int, count: int) -> list[int]:
        """NumPy takes as long for a few places as for a thousand, and that would show in a tiny step."""
        if not self._ahead_from <= first <= self._ahead_from + len(self._ahead) - count:
            stop = max(min(first + _PLACES_AHEAD, (first // self.length + 1) * self.length), first + count)
            self._ahead_from, self._ahead = first, self.sequence.at(np.arange(first, stop)).tolist()
        return self._ahead[first - self._ahead_from : first - self._ahead_from + count]

    def _samples(self, places: Ints) -> list[int]:
        places = places if self._lanes is None else np.sort(places)
        if self._windows is None:
            return self.sequence.at(places).tolist()
        epoch, origin = self._place.epoch, self._first_place(self._place) - self._place.offset
        samples: list[int] = []
        while len(places):
            offset, window = int(places[0]) - origin, self._window
            if window.epoch != epoch or not window.start <= offset < window.stop:
                self._window, self._sorted = self._windows.around(epoch, offset), {}
            inside = np.searchsorted(places, origin + self._window.stop)
            samples += self._from_window(places[:inside], origin + self._window.start)
            places = places[inside:]
        return samples

    def _from_window(self, places: Ints, first: int) -> list[int]:
        """Each lane is sorted by itself, or every host would need every block. Then the batches are shuffled."""
        epoch, start, sizes = self._window
        samples, lanes = np.empty_like(places), self._lanes_at(places)
        for lane in set(lanes.tolist()):
            if lane not in self._sorted:
                turns = permuted(len(sizes), derive(self._seed, "sorted", epoch, start)[0], np.arange(len(sizes)))
                own = np.flatnonzero(self._lanes_at(first + np.arange(sum(sizes))) == lane)
                in_order = sorted(self.sequence.at(first + own).tolist(), key=self._sort_key)  # type: ignore[arg-type]
                dealt = np.empty_like(own)
                dealt[np.argsort(np.repeat(turns, sizes)[own], kind="stable")] = in_order
                self._sorted[lane] = np.stack([own, dealt])
            own, dealt = self._sorted[lane]
            samples[lanes == lane] = dealt[np.searchsorted(own, places[lanes == lane] - first)]
        return samples.tolist()

    def _lanes_at(self, places: Ints) -> Ints:
        return np.zeros_like(places) if self._lanes is None else self._lanes[places % len(self._lanes)]
