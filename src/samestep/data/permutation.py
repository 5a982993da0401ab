"""Keyed permutations and draws that can be evaluated at any place.

Stored runs depend on these numbers, so they use only arithmetic of their own, and no library's generator.
"""

import functools
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]
Ints = NDArray[np.int64]

LARGEST_SORTED = 1 << 16
_FEISTEL_ROUNDS = 8


def _mix(words: Words) -> Words:
    """The finaliser of SplitMix64."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def _words(key: int, places: Ints) -> Words:
    return _mix(np.uint64(key) + places.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15))


def uniform(key: int, places: Ints) -> NDArray[np.float64]:
    """A number in [0, 1) for each place."""
    return (_words(key, places) >> np.uint64(11)) / 2.0**53


def _feistel(values: Words, half_bits: int, round_keys: Words) -> Words:
    shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    left, right = values >> shift, values & mask
    for key in round_keys:
        left, right = right, left ^ (_mix(right + key) & mask)
    return (left << shift) | right


@functools.lru_cache(maxsize=512)
def _table(length: int, key: int) -> NDArray[np.uint16]:
    return np.argsort(_words(key, np.arange(length)), kind="stable").astype(np.uint16)


def permuted(length: int, key: int, places: Ints) -> Ints:
    """What a permutation of `range(length)` has at these places."""
    if length <= LARGEST_SORTED:  # a Feistel network shuffles a small range unevenly
        return _table(length, key)[places].astype(np.int64)
    half_bits = ((length - 1).bit_length() + 1) // 2
    round_keys = _words(key, np.arange(_FEISTEL_ROUNDS))
    values = _feistel(places.astype(np.uint64), half_bits, round_keys)
    while (outside := values >= length).any():  # follow each cycle back into the range
        values[outside] = _feistel(values[outside], half_bits, round_keys)
    return values.astype(np.int64)


def runs(values: Ints) -> Iterator[tuple[int, slice]]:
    """Each stretch of equal values: the value, and where it lies."""
    edges = (np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()
    return ((int(values[start]), slice(start, stop)) for start, stop in pairwise([0, *edges, len(values)]))


def occurrences(values: Ints) -> Ints:
    """For each value, how often it has come before."""
    order, counts = np.argsort(values, kind="stable"), np.bincount(values)
    numbers = np.empty(len(values), np.int64)
    numbers[order] = np.arange(len(values)) - np.repeat(np.cumsum(counts) - counts, counts)
    return numbers
