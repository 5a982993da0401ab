"""The files that the Argoverse leaderboards take."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from samestep.recipes.common.extras import import_extra
from samestep.recipes.forecasting.av2_files import import_arrow
from samestep.recipes.forecasting.versions import AV1, AV2, MODES

_SCENES_AT_A_TIME = 1024


class Worlds(NamedTuple):
    """World k is mode k of every track. The most probable comes first."""

    scene_id: str
    track_ids: list[str]
    positions: np.ndarray
    """(tracks, modes, T, 2)"""
    probabilities: np.ndarray


def worlds_of(scene: dict[str, Any], rows: Sequence[int]) -> Worlds:
    """For these actors of a scene as the task's `predict` gives it."""
    positions, probabilities = scene["positions"].numpy()[rows], scene["probabilities"].double().numpy()[rows].mean(0)
    order = np.argsort(-probabilities, kind="stable")
    # The official reader sorts rows by probability, so a tie would mix up the worlds of different tracks.
    distinct = probabilities[order] + 1e-12 * np.arange(MODES, 0, -1)
    track_ids = [scene["track_ids"][row] for row in rows]
    return Worlds(scene["scene_id"], track_ids, positions[:, order], distinct / distinct.sum())


def import_h5py() -> Any:
    return import_extra("h5py", "An Argoverse 1 submission", "forecasting")


def av1_file(scenes: Sequence[Worlds]) -> bytes:
    stream, rows_a_scene = io.BytesIO(), MODES * AV1.future_steps
    with import_h5py().File(stream, "w") as file:
        table = file.create_dataset("argoverse_forecasting", (len(scenes) * rows_a_scene, 4), "f8", compression="gzip")
        for start in range(0, len(scenes), _SCENES_AT_A_TIME):
            part = scenes[start : start + _SCENES_AT_A_TIME]
            rows = np.empty((len(part), MODES, AV1.future_steps, 4))
            for block, scene in zip(rows, part, strict=True):
                block[..., 0] = int(scene.scene_id)
                block[..., 1:3] = scene.positions[0].astype(np.float32)  # under a millimetre, and it halves the file
                block[..., 3] = scene.probabilities[:, None]
            table[start * rows_a_scene : (start + len(part)) * rows_a_scene] = rows.reshape(-1, 4)
    return stream.getvalue()


def av2_file(scenes: Sequence[Worlds]) -> bytes:
    arrow, stream = import_arrow(), io.BytesIO()
    path = arrow.list_(arrow.float64())
    schema = arrow.schema(
        {
            "scenario_id": arrow.string(),
            "track_id": arrow.string(),
            "probability": arrow.float64(),
            "predicted_trajectory_x": path,
            "predicted_trajectory_y": path,
        }
    )
    with arrow.parquet.ParquetWriter(stream, schema) as writer:
        for start in range(0, len(scenes), _SCENES_AT_A_TIME):
            rows = []
            for scene in scenes[start : start + _SCENES_AT_A_TIME]:
                keys = [(scene.scene_id, track, chance) for track in scene.track_ids for chance in scene.probabilities]
                paths = scene.positions.reshape(-1, AV2.future_steps, 2)
                rows += [(*key, points[:, 0], points[:, 1]) for key, points in zip(keys, paths, strict=True)]
            writer.write_table(arrow.table([list(column) for column in zip(*rows, strict=True)], schema=schema))
    return stream.getvalue()
