"""An Argoverse 2 scenario's two files: tracks in parquet, and the map in JSON."""

import json
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

import samestep
from samestep.recipes.common.extras import import_extra
from samestep.recipes.forecasting.geometry import Polylines
from samestep.recipes.forecasting.records import Lanes, Tracks, spread
from samestep.recipes.forecasting.versions import AV2

KINDS = ("vehicle", "pedestrian", "motorcyclist", "cyclist", "bus", "unknown")
"""The type one-hot, whose last place is for anything else."""
STEERING_KINDS = tuple(KINDS.index(kind) for kind in ("vehicle", "motorcyclist", "cyclist", "bus"))

_TEXTS = ("track_id", "object_type", "focal_track_id")
_STATE = ("position_x", "position_y", "heading", "velocity_x", "velocity_y")
_COLUMNS = (*_TEXTS, "object_category", "timestep", *_STATE)
_SCORED = 2  # above it, focal; below it, unscored and then fragments
_LANE_TYPES = ("VEHICLE", "BIKE", "BUS")
_CENTRELINE_POINTS = 10
_NEAR_LANE_METRES = 20.0
_MARK_CLASSES = {
    **{f"{mark}_{colour}": 0 for mark in ("DASHED", "DOUBLE_DASH", "DASH_SOLID") for colour in ("WHITE", "YELLOW")},
    **{f"{mark}_{colour}": 1 for mark in ("SOLID", "DOUBLE_SOLID", "SOLID_DASH") for colour in ("WHITE", "YELLOW")},
    "SOLID_BLUE": 1,
    "NONE": 2,
    "UNKNOWN": 2,
}


def import_arrow() -> ModuleType:
    import_extra("pyarrow.parquet", AV2.title, "forecasting")
    return import_extra("pyarrow", AV2.title, "forecasting")


def read_tracks(path: Path, content: bytes) -> Tracks:
    """All tracks in the order focal, AV, scored, unscored, fragments."""
    arrow = import_arrow()
    try:
        file = arrow.parquet.ParquetFile(arrow.BufferReader(content))
        if missing := [name for name in _COLUMNS if name not in file.schema_arrow.names]:
            raise ValueError(f"there is no column {', '.join(missing)}")
        # Arrow's threads would compete with the model, and do not survive a loader's fork.
        return _tracks(file.read(list(_COLUMNS), use_threads=False))
    except (arrow.ArrowException, OSError) as error:
        raise samestep.SampleError(path, f"this is not a whole scenario in parquet ({error})") from None
    except ValueError as error:
        raise samestep.SampleError(path, str(error)) from None


def _coded(column: Any) -> tuple[np.ndarray, np.ndarray]:
    """A text column's distinct values, sorted, and each row's place among them."""
    coded = column.combine_chunks().dictionary_encode()
    values, places = np.unique(np.array(coded.dictionary.to_pylist(), str), return_inverse=True)
    return values, places[coded.indices.to_numpy()]


def _tracks(table: Any) -> Tracks:
    if table.num_rows == 0:
        raise ValueError("there are no rows")
    if holed := [name for name in _COLUMNS if table[name].null_count]:
        raise ValueError(f"the column {holed[0]} has empty cells")
    ids, track = _coded(table["track_id"])
    step = table["timestep"].to_numpy().astype(np.int64)
    state = np.stack([table[name].to_numpy() for name in _STATE], 1).astype(np.float64)
    if step.min() < 0 or step.max() >= AV2.steps:
        raise ValueError(f"timestep runs from {step.min()} to {step.max()}, outside 0 to {AV2.steps - 1}")
    if not (finite := np.isfinite(state).all(0)).all():
        raise ValueError(f"the column {_STATE[int(finite.argmin())]} holds a value that is not a finite number")
    shape = (len(ids), AV2.steps)
    real, grid = spread(np.ones(len(step), bool), track, step, shape), spread(state, track, step, shape)
    if (clashes := (grid[track, step] != state).any(1)).any():
        row = int(clashes.argmax())
        raise ValueError(f"track {ids[track[row]]} has two different rows for timestep {step[row]}")

    focal_id = str(table["focal_track_id"][0].as_py())
    is_focal, first_rows = ids == focal_id, np.unique(track, return_index=True)[1]
    category = table["object_category"].to_numpy().astype(np.int64)[first_rows]
    types, row_types = _coded(table["object_type"])
    kinds = np.array([KINDS.index(kind) if kind in KINDS else len(KINDS) for kind in types])[row_types[first_rows]]
    scored = is_focal | (category >= _SCORED)
    if not is_focal.any():
        raise ValueError(f"the scene has no agent: the focal track {focal_id} has no rows")
    order = np.lexsort((-np.minimum(category, _SCORED), ids != "AV", ~is_focal))
    return Tracks(ids, real, grid[..., :2], scored, grid[..., 2], grid[..., 3:], kinds).select(order)


def read_lanes(path: Path, content: bytes) -> Lanes | None:
    """None for a map without lanes."""
    try:
        segments = list(json.loads(content)["lane_segments"].values())
        if not segments:
            return None
        left, right = (_boundaries(segments, side).resample(_CENTRELINE_POINTS) for side in ("left", "right"))
        attributes = np.array([_attributes(segment) for segment in segments], np.float32)
    except KeyError as error:
        raise samestep.SampleError(path, f"the map lacks the key {error}") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise samestep.SampleError(path, f"the map is damaged ({error})") from None
    points = ((left + right) / 2)[..., :2].reshape(-1, 2)
    return Lanes(Polylines(points, np.full(len(segments), _CENTRELINE_POINTS)), attributes)


def _boundaries(segments: list[dict[str, Any]], side: str) -> Polylines:
    lines = [segment[f"{side}_lane_boundary"] for segment in segments]
    counts = np.array([len(line) for line in lines])
    if counts.min() == 0:
        raise ValueError(f"lane {segments[int(counts.argmin())]['id']} has no {side} boundary")
    points = np.array([(point["x"], point["y"], point["z"]) for line in lines for point in line], np.float64)
    if not np.isfinite(points).all():
        raise ValueError(f"a point of a {side} boundary is not a finite number")
    return Polylines(points, counts)


def _attributes(segment: dict[str, Any]) -> list[bool]:
    lane_type, marks = segment["lane_type"], [segment["left_lane_mark_type"], segment["right_lane_mark_type"]]
    if lane_type not in _LANE_TYPES or not all(mark in _MARK_CLASSES for mark in marks):
        raise ValueError(f"lane {segment['id']} has an unknown type or mark: {lane_type}, {marks[0]}, {marks[1]}")
    return [
        bool(segment["is_intersection"]),
        *(lane_type == known for known in _LANE_TYPES),
        *(_MARK_CLASSES[mark] == place for mark in marks for place in range(3)),
        segment["left_neighbor_id"] is not None,
        segment["right_neighbor_id"] is not None,
    ]


def near_lanes(tracks: Tracks, lanes: Lanes) -> Tracks:
    """Without the unscored tracks that were never seen near a lane. The future has no say, as at test time."""
    points = lanes.centrelines.points

    def is_near(positions: np.ndarray) -> np.ndarray:
        dx, dy = positions[..., 0, None] - points[:, 0], positions[..., 1, None] - points[:, 1]
        return (dx * dx + dy * dy).min(-1) <= _NEAR_LANE_METRES**2

    history = slice(AV2.observed_steps)
    kept = tracks.scored | (tracks.ids == "AV") | is_near(tracks.positions[:, AV2.observed_steps - 1])
    doubtful = ~kept  # the present settles most tracks, at a fiftieth of the cost
    kept[doubtful] = (is_near(tracks.positions[doubtful, history]) & tracks.real[doubtful, history]).any(1)
    return tracks.select(kept)
