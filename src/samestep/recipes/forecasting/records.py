"""What the readers of both data sets deliver: tracks and lanes in the city frame."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

import samestep
from samestep.recipes.forecasting.geometry import Polylines
from samestep.recipes.forecasting.versions import LANE_SHAPE_CHANNELS, Version


@dataclass(frozen=True, eq=False)
class Tracks:
    """The A tracks that are present at the last observed step, the focal one first, over all S steps."""

    ids: np.ndarray
    real: np.ndarray
    """(A, S): the step was recorded. Elsewhere every value is zero."""
    positions: np.ndarray
    scored: np.ndarray
    headings: np.ndarray | None = None
    velocities: np.ndarray | None = None
    kinds: np.ndarray | None = None
    """(A,): the place in the type one-hot."""

    def select(self, chosen: np.ndarray) -> "Tracks":
        return Tracks(**{name: None if value is None else value[chosen] for name, value in vars(self).items()})


@dataclass(frozen=True, eq=False)
class Lanes:
    centrelines: Polylines
    attributes: np.ndarray
    """A row a lane: the channels that follow each interval's midpoint and vector."""

    def select(self, chosen: np.ndarray) -> "Lanes":
        return Lanes(self.centrelines.select(chosen), self.attributes[chosen])

    def backwards(self, version: Version) -> "Lanes":
        """As traffic that runs the other way sees them."""
        sides = np.array(version.other_side[LANE_SHAPE_CHANNELS:]) - LANE_SHAPE_CHANNELS
        lines = self.centrelines
        return Lanes(Polylines(lines.points[::-1], lines.counts[::-1]), self.attributes[::-1, sides])


def spread(values: np.ndarray, track: np.ndarray, step: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """A value a row, laid out by track and step."""
    grid = np.zeros(shape + values.shape[1:], values.dtype)
    grid[track, step] = values
    return grid


def read_bytes(path: Path, role: str) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise samestep.SampleError(path, f"{role} is missing") from None
    except OSError as error:
        raise samestep.SampleError(path, f"{role} cannot be read ({error.strerror})") from None
