"""Frames and polylines, for many at once. A pose is (x, y, ux, uy): an anchor point and a unit direction."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

_COINCIDE_METRES = 1e-6


def length(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt((vectors * vectors).sum(-1))


def unit(vectors: np.ndarray, fallback: np.ndarray) -> np.ndarray:
    """Unit vectors; `fallback` stands in for those too short to have a direction."""
    size = length(vectors)[..., None]
    return np.where(size > _COINCIDE_METRES, vectors / np.maximum(size, _COINCIDE_METRES), fallback)


def turn_into(vectors: np.ndarray, poses: np.ndarray) -> np.ndarray:
    """Vectors (N, M, 2) along the axes of N poses."""
    x, y, cos, sin = vectors[..., 0], vectors[..., 1], poses[:, 2:3], poses[:, 3:4]
    return np.stack([x * cos + y * sin, y * cos - x * sin], -1)


def into_frames(points: np.ndarray, poses: np.ndarray) -> np.ndarray:
    return turn_into(points - poses[:, None, :2], poses)


def out_of_frames(points: np.ndarray, poses: np.ndarray) -> np.ndarray:
    return turn_into(points, poses * (1, 1, 1, -1)) + poses[:, None, :2]


@dataclass(frozen=True, eq=False)
class Polylines:
    """Lines of any number of points, at least one each, stored end to end."""

    points: np.ndarray
    counts: np.ndarray

    def __len__(self) -> int:
        return len(self.counts)

    def select(self, chosen: np.ndarray) -> "Polylines":
        return Polylines(self.points[np.repeat(chosen, self.counts)], self.counts[chosen])

    @cached_property
    def firsts(self) -> np.ndarray:
        return np.cumsum(self.counts) - self.counts

    @cached_property
    def _arc(self) -> np.ndarray:
        """One arc length runs through all lines, so that a single interpolation serves them all."""
        strides = np.concatenate([[0.0], length(np.diff(self.points, axis=0))])
        strides[self.firsts] = 1.0
        return np.cumsum(strides)

    def lengths(self) -> np.ndarray:
        return self._arc[self.firsts + self.counts - 1] - self._arc[self.firsts]

    def sample(self, lines: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """For each of N line numbers, the M points at these shares (N or 1, M) of its length."""
        start = self._arc[self.firsts[lines], None]
        end = self._arc[(self.firsts + self.counts - 1)[lines], None]
        along = np.minimum(start + shares * (end - start), end)
        return np.stack([np.interp(along, self._arc, axis) for axis in self.points.T], -1)

    def resample(self, count: int) -> np.ndarray:
        return self.sample(np.arange(len(self)), np.linspace(0, 1, count)[None])
