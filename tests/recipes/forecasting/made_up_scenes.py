"""Synthetic files in both Argoverse formats, and shortcuts that the tests share."""

import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from samestep.recipes.forecasting.batch import Sample, collate
from samestep.recipes.forecasting.records import Replay
from samestep.recipes.forecasting.source import Source

HEADER = ["TIMESTAMP", "TRACK_ID", "OBJECT_TYPE", "X", "Y", "CITY_NAME"]


def read_scene(data, split="train", index=0, backwards=False, shift=0, **options):
    source = Source(data, **options)
    return source.read(source.splits[split], index, Replay(backwards, shift))


def read_all(data):
    source = Source(data)
    return [source.read(split, index) for split in source.splits.values() for index in range(len(split.entries))]


def batch_of(*scenes):
    return collate([Sample(number, str(number), scene) for number, scene in enumerate(scenes)])


def assert_same_scene(scene, reference, tolerance=0.0):
    for name, mine, theirs in zip(scene._fields, scene, reference, strict=True):
        assert (mine.shape, mine.dtype.kind) == (theirs.shape, theirs.dtype.kind), name
        if mine.dtype.kind == "f":
            np.testing.assert_allclose(mine, theirs, rtol=0, atol=tolerance, err_msg=name)
        else:
            assert mine.tolist() == theirs.tolist(), name


def av1_rows(seed=0, steps=50):
    """An agent on a bend, the AV, a parked car, a late track with a gap, a distant one and one that has left."""
    speed, bend = np.random.default_rng(seed).uniform((0.5, -0.01), (1.2, 0.01))
    tracks = {
        "agent": ("AGENT", range(50), lambda t: (2000 + speed * t, 700.25 + bend * t * t)),
        "recorder": ("AV", range(50), lambda t: (2004.5, 690 + 0.5 * t)),
        "c-parked": ("OTHERS", range(50), lambda t: (2030.5, 710.5)),
        "b-late": ("OTHERS", [*range(10, 15), *range(17, 31)], lambda t: (2050.0 - t, 705.5)),
        "a-far": ("OTHERS", range(50), lambda t: (2200.0 + t, 700.0)),
        "d-gone": ("OTHERS", range(19), lambda t: (2001.0 + t, 703.0)),
    }
    return [
        [round(315970000.013 + 0.1 * t + 0.045 * (t % 2), 6), name, kind, *map(float, place(t)), "PIT"]
        for t in range(steps)
        for name, (kind, present, place) in tracks.items()
        if t in present
    ]


def csv_text(rows, header=HEADER, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in [header, *rows])


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_av1(data, **counts):
    for split, count in counts.items():
        for number in range(1, count + 1):
            rows = av1_rows(number + 100 * len(split), 20 if split == "test" else 50)
            write_file(data / split / f"{number}.csv", csv_text(rows))
    return data


AV1_LANES = [
    ([(1990, 700), (2000, 700), (2025, 700)], {"turn_direction": "LEFT", "l_neighbor_id": "7"}),
    ([(2010, 705), (2013, 709)], {"has_traffic_control": "True", "is_intersection": "True", "r_neighbor_id": "8"}),
    ([(2020, 690), (2020, 690)], {}),
    ([(2500, 700), (2520, 700)], {"turn_direction": "RIGHT"}),
]


def write_av1_map(data, lanes=AV1_LANES, city="PIT_10314"):
    usual = {"has_traffic_control": "False", "turn_direction": "NONE", "is_intersection": "False"}
    usual |= {"l_neighbor_id": "None", "r_neighbor_id": "None", "successor": "5"}
    nodes, ways = [], []
    for number, (points, tags) in enumerate(lanes):
        inside = [f'<tag k="{key}" v="{value}"/>' for key, value in (usual | tags).items()]
        for x, y in points:
            inside.append(f'<nd ref="{len(nodes)}"/>')
            nodes.append(f'<node id="{len(nodes)}" x="{x}" y="{y}"/>')
        ways.append(f'<way lane_id="{900 + number}">{"".join(inside)}</way>')
    text = f"<?xml version='1.0'?><ArgoverseVectorMap>{''.join(nodes + ways)}</ArgoverseVectorMap>"
    return write_file(data / "map_files" / f"pruned_argoverse_{city}_vector_map.xml", text)


def av2_track(name, category, start, velocity, steps=range(110), kind="vehicle"):
    return [
        {
            "track_id": name,
            "object_type": kind,
            "object_category": category,
            "timestep": t,
            "position_x": start[0] + velocity[0] * t / 10,
            "position_y": start[1] + velocity[1] * t / 10,
            "heading": math.atan2(velocity[1], velocity[0]),
            "velocity_x": float(velocity[0]),
            "velocity_y": float(velocity[1]),
            "focal_track_id": "focal",
        }
        for t in steps
    ]


def av2_lane(start, end, **more):
    def boundary(offset):
        return [{"x": x, "y": y + offset, "z": 1.0} for x, y in (start, end)]

    usual = {"is_intersection": False, "lane_type": "VEHICLE", "left_neighbor_id": 3, "right_neighbor_id": None}
    marks = {"left_lane_mark_type": "DASHED_WHITE", "right_lane_mark_type": "SOLID_WHITE"}
    return {"id": 1, "left_lane_boundary": boundary(2), "right_lane_boundary": boundary(-2), **usual, **marks, **more}


def write_av2(data, rows, lanes, split="train", name="scene"):
    folder = data / split / name
    write_file(folder / f"log_map_archive_{name}.json", json.dumps({"lane_segments": dict(enumerate(lanes))}))
    pq.write_table(pa.Table.from_pylist(rows), folder / f"scenario_{name}.parquet")
    return data


def av2_content(folder):
    """A scenario's rows and lanes, as `write_av2` takes them."""
    rows = pq.read_table(next(folder.glob("*.parquet"))).to_pylist()
    return rows, list(json.loads(next(folder.glob("*.json")).read_text())["lane_segments"].values())


def boundary_points(lanes):
    return [point for lane in lanes for side in ("left", "right") for point in lane[f"{side}_lane_boundary"]]
