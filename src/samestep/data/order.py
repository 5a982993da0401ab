"""The samples of any step, computed directly: no state, and no memory that grows with the data set.

Stored runs depend on this order, so it uses only arithmetic of its own, and no library's generator.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samestep.randomness import derive

Words = NDArray[np.uint64]

_LARGEST_SORTED = 1 << 16
_FEISTEL_ROUNDS = 8
_BLOCK = 4096


def _mix(words: Words) -> Words:
    """The finaliser of SplitMix64."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def _stream(key: int, length: int) -> Words:
    return _mix(np.uint64(key) + np.arange(length, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15))


def _feistel(values: Words, half_bits: int, round_keys: Words) -> Words:
    shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    left, right = values >> shift, values & mask
    for key in round_keys:
        left, right = right, left ^ (_mix(right + key) & mask)
    return (left << shift) | right


def permuted(length: int, key: int, start: int, stop: int) -> list[int]:
    """Positions `start` to `stop` of a permutation of `range(length)`."""
    if length <= _LARGEST_SORTED:  # a Feistel network shuffles a small range unevenly
        return np.argsort(_stream(key, length), kind="stable")[start:stop].tolist()
    half_bits = ((length - 1).bit_length() + 1) // 2
    round_keys = _stream(key, _FEISTEL_ROUNDS)
    values = _feistel(np.arange(start, stop, dtype=np.uint64), half_bits, round_keys)
    while (outside := values >= length).any():  # follow each cycle back into the range
        values[outside] = _feistel(values[outside], half_bits, round_keys)
    return values.tolist()


class DataOrder:
    """Each epoch is one permutation keyed by the seed and the epoch, without its remainder."""

    def __init__(
        self,
        length: int,
        micro_batch_sizes: Sequence[int],
        seed: int,
        steps_per_epoch: int | None = None,
        sort_key: Callable[[int], Any] | None = None,
    ) -> None:
        self._sort_key = sort_key
        self._sorted: tuple[int, list[int]] = (-1, [])
        self.length = length
        self.batch_size = sum(micro_batch_sizes)
        self.steps_per_epoch = steps_per_epoch or length // self.batch_size
        self._edges = [0, *accumulate(micro_batch_sizes)]
        self._seed = seed
        self._block_key = (-1, -1)
        self._block: list[int] = []

    def batch(self, step: int) -> list[int]:
        return self._part(step, 0, self.batch_size)

    def micro_batch(self, step: int, position: int) -> list[int]:
        first, last = self._edges[position], self._edges[position + 1]
        if self._sort_key is None:
            return self._part(step, first, last)
        if self._sorted[0] != step:
            self._sorted = (step, sorted(self.batch(step), key=self._sort_key))
        return self._sorted[1][first:last]

    def _part(self, step: int, first: int, last: int) -> list[int]:
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        if self.length > _LARGEST_SORTED and self.batch_size > _BLOCK:  # a process needs little of so large a batch
            start = step_in_epoch * self.batch_size
            return permuted(self.length, derive(self._seed, "order", epoch)[0], start + first, start + last)
        block_steps = self.steps_per_epoch if self.length <= _LARGEST_SORTED else -(-_BLOCK // self.batch_size)
        block, step_in_block = divmod(step_in_epoch, block_steps)
        if (epoch, block) != self._block_key:
            start = block * block_steps * self.batch_size
            stop = min(start + block_steps * self.batch_size, self.length)
            self._block = permuted(self.length, derive(self._seed, "order", epoch)[0], start, stop)
            self._block_key = (epoch, block)
        return self._block[step_in_block * self.batch_size + first : step_in_block * self.batch_size + last]
