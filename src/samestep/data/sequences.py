"""Endless sequences of a data set's indices. What stands at a place follows from the seed and the place alone.

A sequence knows nothing of steps, so a batch of any size can go on where another has ended.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samestep.data.permutation import LARGEST_SORTED, Ints, permuted, runs, uniform
from samestep.data.settings import ShuffleSettings
from samestep.randomness import derive

_PAGE = 4096


@dataclass(frozen=True)
class Arrangement:
    """All that a data set's sequence follows from."""

    seed: int
    shuffle: ShuffleSettings
    lanes: Ints
    """For each place, repeating, the micro-batch of a step that will take it."""
    taken: int = 0
    """The places that are used up as this start begins."""
    decisions: dict[str, Any] = field(default_factory=dict)
    """This data set's own, which the run stores."""


class Sequence:
    """In order. Each `length` places are one pass over the data."""

    follows_lanes = False
    """Whether reads are sequential only if each micro-batch takes the places of its lane."""
    has_epochs = True
    """Whether each epoch begins a new pass. Otherwise it goes on where the last has ended."""

    def __init__(self, length: int) -> None:
        self.length = length

    def at(self, places: Ints) -> Ints:
        number = int(places[0]) // self.length
        if int(places[-1]) // self.length == number:  # places ascend
            return self._in_pass(number, places - number * self.length)
        passes, offsets = np.divmod(places, self.length)
        return np.concatenate([self._in_pass(number, offsets[part]) for number, part in runs(passes)])

    def _in_pass(self, number: int, offsets: Ints) -> Ints:
        return offsets

    def replacement(self, index: int, draw: int) -> int:
        """What stands in for a sample that cannot be read. `draw` is 64 random bits."""
        return draw % self.length

    def logged_values(self, taken: int) -> dict[str, float]:
        return {}


class Shuffled(Sequence):
    """Each pass is one permutation."""

    def __init__(self, length: int, seed: int) -> None:
        super().__init__(length)
        self._seed = seed
        self._latest_page: tuple[int, int, Ints] = (-1, -1, np.empty(0, np.int64))

    def _in_pass(self, number: int, offsets: Ints) -> Ints:
        key, page = _key(self._seed, number), int(offsets[0]) // _PAGE
        if self.length <= LARGEST_SORTED or int(offsets[-1]) // _PAGE != page:
            return permuted(self.length, key, offsets)
        if self._latest_page[:2] != (number, page):  # a page takes hardly longer than a few places
            places = np.arange(page * _PAGE, min((page + 1) * _PAGE, self.length))
            self._latest_page = (number, page, permuted(self.length, key, places))
        return self._latest_page[2][offsets - page * _PAGE]


@functools.lru_cache(maxsize=64)
def _key(seed: int, number: int) -> int:
    return derive(seed, "order", number)[0]


class Weighted(Sequence):
    """Drawn with replacement, each sample in proportion to its weight."""

    def __init__(self, weights: NDArray[np.float64], seed: int) -> None:
        super().__init__(len(weights))
        self._ends, self._key = np.cumsum(weights), derive(seed, "weighted")[0]
        self._ends /= self._ends[-1]
        self._slots: Sequence | None = None

    def slot_edges(self, edges: Ints) -> Ints:
        """Cut the total weight into as many equal slots as there are samples: at which of them these blocks begin."""
        return np.unique(np.rint(np.append(0, self._ends[edges[1:] - 1]) * self.length).astype(np.int64))

    def draw_by(self, slots: Sequence) -> None:
        """Make one draw in each slot, in this order. Neighbouring slots hold neighbouring samples."""
        self._slots, self.follows_lanes = slots, slots.follows_lanes

    def at(self, places: Ints) -> Ints:
        shares = uniform(self._key, places)
        return self._at_shares(shares if self._slots is None else (self._slots.at(places) + shares) / self.length)

    def _at_shares(self, shares: Any) -> Ints:
        return np.searchsorted(self._ends, np.minimum(shares, np.nextafter(1, 0)), side="right")

    def replacement(self, index: int, draw: int) -> int:
        return int(self._at_shares(draw / 2**64))


class Repeating(Sequence):
    """The first samples of another, over and over."""

    has_epochs = False

    def __init__(self, inner: Sequence, count: int) -> None:
        super().__init__(count)
        self._samples = inner.at(np.arange(count))

    def at(self, places: Ints) -> Ints:
        return self._samples[places % self.length]

    def replacement(self, index: int, draw: int) -> int:
        return int(self._samples[draw % self.length])
