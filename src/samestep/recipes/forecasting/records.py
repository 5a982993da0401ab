"""What the readers of both data sets deliver: tracks and lanes in the city frame."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from samestep.recipes.forecasting.geometry import Polylines
from samestep.recipes.forecasting.versions import LANE_SHAPE_CHANNELS, Version


class Replay(NamedTuple):
    """How a recording is played."""

    backwards: bool = False
    """Time runs the other way, with every actor and lane turned round."""
    shift: int = 0
    """The present lies so many steps later, and the future is that much shorter."""


AS_RECORDED = Replay()


@dataclass(frozen=True, eq=False)
class Tracks:
    """A tracks over all S steps. The focal one comes first."""

    ids: np.ndarray
    real: np.ndarray
    """(A, S): the step was recorded. SpreadTensor every value is zero."""
    positions: np.ndarray
    scored: np.ndarray
    headings: np.ndarray | None = None
    velocities: np.ndarray | None = None
    kinds: np.ndarray | None = None
    """(A,): the place in the type one-hot."""

    def select(self, chosen: np.ndarray) -> "Tracks":
        return replace(self, **{name: value[chosen] for name, value in vars(self).items() if value is not None})

    def replayed(self, replay: Replay) -> "Tracks":
        if replay == AS_RECORDED:
            return self

        def moved(values: np.ndarray) -> np.ndarray:
            later = values[:, :: -1 if replay.backwards else 1][:, replay.shift :]
            return np.concatenate([later, np.zeros_like(values[:, : replay.shift])], 1)

        tracks = replace(self, real=moved(self.real), positions=moved(self.positions))
        if self.headings is None or self.velocities is None:
            return tracks
        turn, sign = (np.pi, -1) if replay.backwards else (0, 1)
        return replace(
            tracks, headings=moved(self.headings + turn * self.real), velocities=moved(self.velocities * sign)
        )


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
