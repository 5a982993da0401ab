"""What differs between Argoverse 1 and 2."""

from dataclasses import dataclass
from typing import Literal

OutputForm = Literal["raw", "bezier", "monomial"]

MODES = 6
STEP_SECONDS = 0.1
LANE_INTERVALS = 10
LANE_SHAPE_CHANNELS = 4
"""An interval's midpoint and vector. The lane's attributes follow them."""


@dataclass(frozen=True)
class Version:
    name: str
    title: str
    observed_steps: int
    history_steps: int
    """The observed steps that the network is given: the last ones, as many as its pyramid can halve."""
    future_steps: int
    has_headings: bool
    piece_metres: float
    actor_channels: int
    actor_stages: int
    lane_channels: int
    actor_y_channels: tuple[int, ...]
    """The channels that a mirror negates."""
    lane_side_channels: tuple[tuple[int, int], ...]
    """The pairs of a left and a right channel, such as the two neighbour flags."""
    output: OutputForm
    degree: int

    @property
    def steps(self) -> int:
        return self.observed_steps + self.future_steps

    @property
    def other_side(self) -> list[int]:
        """For each lane channel, the one that takes its place when left and right are exchanged."""
        partners = dict(self.lane_side_channels) | {right: left for left, right in self.lane_side_channels}
        return [partners.get(channel, channel) for channel in range(self.lane_channels)]


AV1 = Version(
    name="av1",
    title="Argoverse 1",
    observed_steps=20,
    history_steps=20,
    future_steps=30,
    has_headings=False,
    piece_metres=10.0,
    actor_channels=3,
    actor_stages=3,
    lane_channels=10,
    actor_y_channels=(1,),
    lane_side_channels=((4, 5), (8, 9)),
    output="raw",
    degree=5,
)
AV2 = Version(
    name="av2",
    title="Argoverse 2",
    observed_steps=50,
    history_steps=48,
    future_steps=60,
    has_headings=True,
    piece_metres=15.0,
    actor_channels=14,
    actor_stages=4,
    lane_channels=16,
    actor_y_channels=(1, 3, 5),
    lane_side_channels=((8, 11), (9, 12), (10, 13), (14, 15)),
    output="bezier",
    degree=7,
)
VERSIONS = {version.name: version for version in (AV1, AV2)}
