"""The files that the Argoverse leaderboards take, written a batch at a time."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

import samestep
from samestep.recipes.forecasting.av2_files import import_arrow
from samestep.recipes.forecasting.versions import AV1, AV2, MODES, import_extra

Predictions = Iterable[list[dict[str, Any]]]
"""What the task's `predict` gives, for each batch."""


def _worlds(scene: dict[str, Any], multi_actor: bool) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Track ids, their positions (tracks, modes, T, 2) and the modes' probabilities, the most probable first."""
    rows = np.flatnonzero(scene["scored"].numpy()) if multi_actor else np.array([0])
    positions, probabilities = scene["positions"].numpy()[rows], scene["probabilities"].double().numpy()[rows].mean(0)
    if not (np.isfinite(positions).all() and np.isfinite(probabilities).all()):
        raise samestep.RunError(f"The forecast for scene {scene['scene_id']} is not finite. Nothing was written.")
    order = np.argsort(-probabilities, kind="stable")
    # The official reader sorts rows by probability, so a tie would mix up the worlds of different tracks.
    distinct = probabilities[order] + 1e-12 * np.arange(MODES, 0, -1)
    return [scene["track_ids"][row] for row in rows], positions[:, order], distinct / distinct.sum()


def write_av1(file: Path, predictions: Predictions) -> None:
    h5py = import_extra("h5py", "An Argoverse 1 submission")
    with h5py.File(file, "w") as opened:
        table = opened.create_dataset(
            "argoverse_forecasting", (0, 4), "f8", maxshape=(None, 4), chunks=(16384, 4), compression="gzip"
        )
        for scenes in predictions:
            rows = np.empty((len(scenes), MODES, AV1.future_steps, 4))
            for block, scene in zip(rows, scenes, strict=True):
                _, positions, probabilities = _worlds(scene, multi_actor=False)
                block[..., 0] = int(scene["scene_id"])
                block[..., 1:3] = positions[0].astype(np.float32)  # under a millimetre, and it halves the file
                block[..., 3] = probabilities[:, None]
            start = len(table)
            table.resize(start + rows.size // 4, axis=0)
            table[start:] = rows.reshape(-1, 4)


def write_av2(file: Path, predictions: Predictions, multi_actor: bool) -> None:
    arrow = import_arrow()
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
    with arrow.parquet.ParquetWriter(file, schema) as writer:
        for scenes in predictions:
            rows = []
            for scene in scenes:
                track_ids, positions, probabilities = _worlds(scene, multi_actor)
                keys = [(scene["scene_id"], track, chance) for track in track_ids for chance in probabilities]
                paths = positions.reshape(-1, AV2.future_steps, 2)
                rows += [(*key, points[:, 0], points[:, 1]) for key, points in zip(keys, paths, strict=True)]
            writer.write_table(arrow.table([list(column) for column in zip(*rows, strict=True)], schema=schema))
