"""Random changes to a training scene."""

import random
from dataclasses import dataclass

import numpy as np

from samestep.recipes.forecasting.records import Replay
from samestep.recipes.forecasting.scene import Scene
from samestep.recipes.forecasting.versions import Version


@dataclass(frozen=True)
class Augmentation:
    mirror: float = 0.0
    reverse: float = 0.0
    """The probabilities of mirroring, and of letting time run backwards."""
    shift: int = 0
    """The present is moved on by up to so many steps."""
    zoom: float = 1.0
    """Every length is multiplied by a factor between 1 / zoom and zoom."""

    def draw_replay(self) -> Replay:
        """Drawn before the scene is read, since it changes who is present and where each frame lies."""
        return Replay(random.random() < self.reverse, random.randint(0, self.shift))

    def __call__(self, scene: Scene, version: Version) -> Scene:
        if random.random() < self.mirror:
            scene = mirrored(scene, version)
        return scene if self.zoom == 1 else zoomed(scene, version, self.zoom ** random.uniform(-1, 1))


def _times(array: np.ndarray, channels: tuple[int, ...], factor: float) -> np.ndarray:
    factors = np.ones(array.shape[-1], array.dtype)
    factors[list(channels)] = factor
    return array * factors


def mirrored(scene: Scene, version: Version) -> Scene:
    return scene._replace(
        actor_poses=_times(scene.actor_poses, (1, 3), -1),
        history=_times(scene.history, version.actor_y_channels, -1),
        future=_times(scene.future, (1,), -1),
        future_headings=-scene.future_headings,
        lane_poses=_times(scene.lane_poses, (1, 3), -1),
        lanes=_times(scene.lanes, (1, 3), -1).take(version.other_side, axis=-1),
    )


def zoomed(scene: Scene, version: Version, factor: float) -> Scene:
    return scene._replace(
        actor_poses=_times(scene.actor_poses, (0, 1), factor),
        history=_times(scene.history, (0, 1, 4, 5) if version.has_headings else (0, 1), factor),
        future=_times(scene.future, (0, 1), factor),
        lane_poses=_times(scene.lane_poses, (0, 1), factor),
        lanes=_times(scene.lanes, (0, 1, 2, 3), factor),
    )
