"""Scenes joined into a batch. Actors, lane pieces and their pairs are packed end to end, without padding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samestep.recipes.forecasting.scene import Scene


class Sample(NamedTuple):
    number: int
    scene_id: str
    scene: Scene


class Pairs(NamedTuple):
    """Every (receiver, sender) of tokens within one scene, by receiver. All actors are numbered before all pieces."""

    receivers: Tensor
    senders: Tensor
    mask: Tensor
    """(receivers, tokens of the largest scene): the grid that attention runs on, true where a pair stands."""
    slots: Tensor
    """Each pair's place in the flattened grid."""


class Batch(NamedTuple):
    """The fields that a `Scene` also has hold all B scenes' rows."""

    numbers: list[int]
    scene_ids: list[str]
    track_ids: list[str]
    actor_poses: Tensor
    history: Tensor
    future: Tensor
    future_headings: Tensor
    future_real: Tensor
    scored: Tensor
    steers: Tensor
    lane_poses: Tensor
    lanes: Tensor
    actor_scenes: Tensor
    lane_scenes: Tensor
    scored_actors: Tensor
    """(B, most in a scene): the rows of each scene's scored actors, the focal one first, padded with -1."""
    pairs: Pairs
    actor_pairs: int
    """How many pairs have an actor as their receiver. They come first."""


def _by_scene(rows: np.ndarray, scenes: np.ndarray) -> np.ndarray:
    """A table with each scene's rows in their order, padded with -1."""
    counts = np.bincount(scenes)
    table = np.full((len(counts), counts.max()), -1)
    table[np.arange(counts.max()) < counts[:, None]] = rows[np.argsort(scenes, kind="stable")]
    return table


def collate(samples: Sequence[Sample]) -> Batch:
    scenes = [sample.scene for sample in samples]
    joined = Scene(*map(np.concatenate, zip(*scenes, strict=True)))
    actor_scenes = np.repeat(np.arange(len(scenes)), [len(scene.history) for scene in scenes])
    lane_scenes = np.repeat(np.arange(len(scenes)), [len(scene.lanes) for scene in scenes])
    token_scenes = np.concatenate([actor_scenes, lane_scenes])
    senders = _by_scene(np.arange(len(token_scenes)), token_scenes)[token_scenes]
    mask = senders >= 0
    slots = np.flatnonzero(mask)
    arrays = {
        **joined._asdict(),
        "actor_scenes": actor_scenes,
        "lane_scenes": lane_scenes,
        "scored_actors": _by_scene(np.flatnonzero(joined.scored), actor_scenes[joined.scored]),
    }
    return Batch(
        numbers=[sample.number for sample in samples],
        scene_ids=[sample.scene_id for sample in samples],
        track_ids=arrays.pop("track_ids").tolist(),
        pairs=Pairs(*map(torch.from_numpy, (slots // mask.shape[1], senders[mask], mask, slots))),
        actor_pairs=int(mask[: len(actor_scenes)].sum()),
        **{name: torch.from_numpy(array) for name, array in arrays.items()},
    )


def to_device(batch: Batch, device: torch.device) -> Batch:
    moved: dict[str, Any] = {name: part.to(device) for name, part in batch._asdict().items() if torch.is_tensor(part)}
    return batch._replace(**moved, pairs=Pairs(*(part.to(device) for part in batch.pairs)))


def to_city(points: Tensor, poses: Tensor) -> Tensor:
    """Points (N, ..., 2) from the frames of N poses, as float64: float32 is too coarse kilometres from the origin."""
    x, y = points.to(poses.dtype).unbind(-1)
    px, py, cos, sin = poses.reshape(len(poses), *[1] * (points.dim() - 2), 4).unbind(-1)
    return torch.stack([px + x * cos - y * sin, py + x * sin + y * cos], -1)
