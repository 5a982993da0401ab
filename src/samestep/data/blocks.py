"""A shuffle that reads block by block, and lets each host read only its own blocks.

For each pass, the blocks are put in a random row. The row is cut into one stretch for each lane, as long as that lane's
share of the pass. A stretch is cut into windows of a few blocks, and each window is shuffled. A lane is a micro-batch's
position in the step, so which process reads it has no bearing on the order.
"""

import functools
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from samestep.data.permutation import Ints, occurrences, permuted, runs
from samestep.data.sequences import Sequence
from samestep.randomness import derive

DEFAULT_BLOCK, DEFAULT_WINDOW = 1000, 16


class Blocks(NamedTuple):
    edges: Ints
    """The first sample of each block, and then the data's length."""
    window: int = DEFAULT_WINDOW


def even_edges(length: int, block: int) -> Ints:
    return np.append(np.arange(0, length, block), length)


class _Pass:
    """A spot is a place in the row of blocks."""

    def __init__(self, blocks: Blocks, lanes: Ints, seed: int, number: int) -> None:
        length, count = int(blocks.edges[-1]), len(blocks.edges) - 1
        self._key = functools.partial(derive, seed, "blocks", number)
        row = permuted(count, self._key()[0], np.arange(count))
        self._first_samples = blocks.edges[row]
        self._block_spots = np.append(0, np.cumsum(np.diff(blocks.edges)[row]))

        period = lanes[(number * length + np.arange(min(length, len(lanes)))) % len(lanes)]
        in_period = np.bincount(period)
        periods, rest = divmod(length, len(period))
        lane_spots = np.append(0, np.cumsum(periods * in_period + np.bincount(period[:rest], minlength=len(in_period))))
        self._first_spots, self._strides = lane_spots[period] + occurrences(period), in_period[period]

        windows = [self._windows(start, stop, blocks.window) for start, stop in pairwise(lane_spots) if start < stop]
        self._window_spots = np.concatenate([*windows, [length]])
        cuts = lane_spots[~np.isin(lane_spots, self._block_spots)]
        self._shared_blocks = set(self._block_at(cuts).tolist())

    def _block_at(self, spots: Ints) -> Ints:
        return np.searchsorted(self._block_spots, spots, side="right") - 1

    def _windows(self, start: int, stop: int, most_blocks: int) -> Ints:
        """Where a stretch's windows begin. They are made even, as a short last one would be mixed badly."""
        first, last = self._block_at(np.array([start, stop - 1]))
        count = -(-(last + 1 - first) // most_blocks)
        return np.maximum(self._block_spots[first + np.arange(count) * (last + 1 - first) // count], start)

    def samples(self, offsets: Ints) -> Ints:
        periods, phases = np.divmod(offsets, len(self._strides))
        spots = self._first_spots[phases] + periods * self._strides[phases]
        for window, part in runs(np.searchsorted(self._window_spots, spots, side="right") - 1):
            start, stop = self._window_spots[window : window + 2].tolist()
            spots[part] = start + permuted(stop - start, self._key("window", window)[0], spots[part] - start)
        blocks = self._block_at(spots)
        inside = spots - self._block_spots[blocks]
        for block in self._shared_blocks.intersection(blocks.tolist()):  # each lane gets a random part of it
            size, part = int(self._block_spots[block + 1] - self._block_spots[block]), blocks == block
            inside[part] = permuted(size, self._key("shared", block)[0], inside[part])
        return self._first_samples[blocks] + inside


class BlockShuffled(Sequence):
    follows_lanes = True

    def __init__(self, blocks: Blocks, lanes: Ints, seed: int) -> None:
        super().__init__(int(blocks.edges[-1]))
        self._blocks, self._lanes, self._seed = blocks, lanes, seed
        self._passes: dict[int, _Pass] = {}

    def _in_pass(self, number: int, offsets: Ints) -> Ints:
        if number not in self._passes:
            self._passes = {known: own for known, own in self._passes.items() if abs(known - number) == 1}
            self._passes[number] = _Pass(self._blocks, self._lanes, self._seed, number)
        return self._passes[number].samples(offsets)
