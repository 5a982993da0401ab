"""A scene as the network takes it: actors and lane pieces, each in its own frame."""

from typing import NamedTuple

import numpy as np

from samestep.recipes.forecasting import geometry
from samestep.recipes.forecasting.av2_files import KINDS, STEERING_KINDS
from samestep.recipes.forecasting.records import Lanes, Tracks
from samestep.recipes.forecasting.versions import LANE_INTERVALS, Version

_CITY_X_AXIS = np.array([1.0, 0.0])


class Scene(NamedTuple):
    """A actors, of which the first is the focal one, and L lane pieces. Poses are in the city frame, as float64."""

    track_ids: np.ndarray
    actor_poses: np.ndarray
    history: np.ndarray
    """(A, steps, channels)"""
    future: np.ndarray
    """(A, T, 2)"""
    future_headings: np.ndarray
    """(A, T), in radians; zero if the data set has none."""
    future_real: np.ndarray
    scored: np.ndarray
    steers: np.ndarray
    """(A,): it has a recorded heading, and cannot move sideways."""
    lane_poses: np.ndarray
    lanes: np.ndarray
    """(L, 10, channels)"""


def make_scene(version: Version, tracks: Tracks, lanes: Lanes | None) -> Scene:
    observed, real = version.observed_steps, tracks.real
    source = np.arange(len(real))[:, None], _last_known_steps(real)
    positions = tracks.positions[source]
    present = positions[:, observed - 1]
    if tracks.headings is None:
        headings = np.zeros(real.shape)
        travel = present - positions[:, 0]
        directions = geometry.unit(travel, fallback=geometry.unit(travel[0], _CITY_X_AXIS))
    else:
        now = tracks.headings[:, observed - 1]
        headings, directions = tracks.headings[source] - now[:, None], _direction(now)
    poses = np.concatenate([present, directions], 1)
    own = geometry.into_frames(positions, poses)

    moves, flags = np.diff(own[:, :observed], axis=1, prepend=own[:, :1]), real[:, :observed, None]
    if tracks.velocities is None or tracks.kinds is None:
        history, steers = np.concatenate([moves, flags], 2), np.zeros(len(real), bool)
    else:
        velocities = geometry.turn_into(tracks.velocities[:, :observed], poses)
        kinds = np.eye(len(KINDS) + 1)[tracks.kinds, None] * flags
        channels = [moves, _direction(headings[:, :observed]), velocities, kinds, flags]
        history, steers = np.concatenate(channels, 2), np.isin(tracks.kinds, STEERING_KINDS)
    lane_poses, pieces = _lane_pieces(version, lanes, directions[0])
    return Scene(
        track_ids=tracks.ids,
        actor_poses=poses,
        history=history[:, -version.history_steps :].astype(np.float32),
        future=own[:, observed:].astype(np.float32),
        future_headings=headings[:, observed:].astype(np.float32),
        future_real=real[:, observed:].copy(),
        scored=tracks.scored,
        steers=steers,
        lane_poses=lane_poses,
        lanes=pieces,
    )


def _direction(angles: np.ndarray) -> np.ndarray:
    return np.stack([np.cos(angles), np.sin(angles)], -1)


def _last_known_steps(real: np.ndarray) -> np.ndarray:
    """For each step, the latest real one up to it; in a leading gap, the first real one."""
    return np.maximum.accumulate(np.where(real, np.arange(real.shape[1]), real.argmax(1)[:, None]), axis=1)


def _lane_pieces(version: Version, lanes: Lanes | None, scene_axis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if lanes is None or len(lanes.centrelines) == 0:
        return np.zeros((0, 4)), np.zeros((0, LANE_INTERVALS, version.lane_channels), np.float32)
    # The margin keeps rounding from deciding whether a lane of exactly two pieces' length gets one.
    counts = np.maximum(lanes.centrelines.lengths() / version.piece_metres + 1e-9, 1).astype(np.int64)
    lane = np.repeat(np.arange(len(counts)), counts)
    place = np.arange(len(lane)) - (np.cumsum(counts) - counts)[lane]
    shares = (place[:, None] + np.linspace(0, 1, LANE_INTERVALS + 1)) / counts[lane, None]
    points = lanes.centrelines.sample(lane, shares)
    poses = np.concatenate([points.mean(1), geometry.unit(points[:, -1] - points[:, 0], scene_axis)], 1)
    own = geometry.into_frames(points, poses)
    attributes = np.repeat(lanes.attributes[lane, None], LANE_INTERVALS, 1)
    channels = [(own[:, 1:] + own[:, :-1]) / 2, np.diff(own, axis=1), attributes]
    return poses, np.concatenate(channels, 2).astype(np.float32)


def nearest_tokens(scene: Scene, most: int) -> Scene:
    """The scored actors, and as many of the other actors and pieces nearest to the focal actor as fit in `most`."""
    actors = len(scene.history)
    if actors + len(scene.lanes) <= most:
        return scene
    anchors = np.concatenate([scene.actor_poses, scene.lane_poses])[:, :2]
    distances = geometry.length(anchors - anchors[0]).round(6)  # so that ties fall alike in any frame
    distances[:actors][scene.scored] = -1
    kept = np.zeros(len(anchors), bool)
    kept[np.argsort(distances, kind="stable")[: max(most, scene.scored.sum())]] = True
    return _select(scene, kept[:actors], kept[actors:])


def moving_actors(scene: Scene, least_metres: float) -> Scene:
    """Without the unscored actors whose history ends less than this far from where it begins."""
    kept = scene.scored | (geometry.length(scene.history[..., :2].sum(1)) >= least_metres)
    return scene if kept.all() else _select(scene, kept, np.ones(len(scene.lanes), bool))


def _select(scene: Scene, actors: np.ndarray, pieces: np.ndarray) -> Scene:
    return Scene(*(array[pieces if name.startswith("lane") else actors] for name, array in scene._asdict().items()))
