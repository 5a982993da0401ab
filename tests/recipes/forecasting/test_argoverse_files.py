"""Reading and preprocessing, against values worked out by hand, and bad input."""

import json
import random
import sys

import made_up_scenes as made
import numpy as np
import pytest
from made_up_scenes import HEADER, assert_same_scene, av1_rows, av2_lane, av2_track, csv_text, read_scene, write_file

import samestep
from samestep.recipes.forecasting.recipe import build
from samestep.recipes.forecasting.scene import moving_actors, nearest_tokens

FOCAL = av2_track("focal", 3, (0, 0), (10, 0))
LANE = av2_lane((0, 0), (100, 0))


def scene_from(folder, content):
    write_file(folder / "train" / "7.csv", content)
    return read_scene(folder)


def test_av1_actors(tmp_path):
    scene = scene_from(tmp_path, csv_text(av1_rows()))
    assert scene.track_ids.tolist() == ["agent", "recorder", "b-late", "c-parked"]
    assert scene.scored.tolist() == [True, False, False, False]
    np.testing.assert_allclose(scene.actor_poses[1:3], [[2004.5, 699.5, 0, 1], [2031, 705.5, -1, 0]])
    np.testing.assert_allclose(scene.actor_poses[3, 2:], scene.actor_poses[0, 2:])  # it stands, so the scene's axis
    late = scene.history[2]
    assert late[:, 0].tolist() == [0] * 11 + [1, 1, 1, 1, 0, 0, 3, 1, 1] and not late[:, 1].any()
    assert late[:, 2].tolist() == [0] * 10 + [1] * 5 + [0, 0, 1, 1, 1]
    assert scene.future[2, :, 0].tolist() == [*range(1, 12)] + [11] * 19
    assert scene.future_real[2].tolist() == [True] * 11 + [False] * 19


def test_av1_lanes(tmp_path):
    made.write_av1_map(made.write_av1(tmp_path, train=1))
    scene = read_scene(tmp_path)
    third = 35 / 3
    anchors = [[1990 + third * (piece + 0.5), 700, 1, 0] for piece in range(3)]
    anchors += [[2011.5, 707, 0.6, 0.8], [2020, 690, *scene.actor_poses[0, 2:]]]
    np.testing.assert_allclose(scene.lane_poses, anchors, atol=1e-9)
    shape = [[(interval - 4.5) * third / 10, 0, third / 10, 0] for interval in range(10)]
    np.testing.assert_allclose(scene.lanes[1, :, :4], shape, atol=1e-6)
    assert scene.lanes[:, 3, 4:].tolist() == [[1, 0, 0, 0, 1, 0]] * 3 + [[0, 0, 1, 1, 0, 1], [0] * 6]
    assert len(read_scene(tmp_path, use_map=False).lanes) == 0

    np.save(tmp_path / "map_files" / "PIT_10314_halluc_bbox_table.npy", [[2050.0, 690, 2520, 710]])
    write_file(tmp_path / "map_files" / "PIT_10314_tableidx_to_laneid_map.json", json.dumps({"0": 903}))
    assert len(read_scene(tmp_path).lanes) == 7  # the far lane's listed box reaches the agent


def test_av2_actors_and_lanes(tmp_path):
    rows = av2_track("1", 0, (5, 3), (0, 2), range(40, 55), "static") + av2_track("2", 1, (9, 1), (0, 1), kind="bus")
    rows += av2_track("3", 2, (0, 300), (1, 0), kind="pedestrian") + av2_track("AV", 1, (0, 400), (1, 0)) + FOCAL
    rows += av2_track("arrives-later", 1, (0, 80), (0, -10), range(45, 110))
    rows += av2_track("was-near", 1, (0, 15), (0, 10)) + av2_track("left", 1, (0, 0), (1, 0), range(49))
    lane = av2_lane((0, 0), (31, 0), lane_type="BUS", is_intersection=True, right_lane_mark_type="NONE")
    scene = read_scene(made.write_av2(tmp_path, rows, [lane]))
    assert scene.track_ids.tolist() == ["focal", "AV", "3", "2", "was-near", "1"]
    assert scene.scored.tolist() == [True, False, True, False, False, False]
    assert scene.steers.tolist() == [True, True, False, True, True, False]
    assert scene.history.shape == (6, 48, 14)
    np.testing.assert_allclose(scene.history[5, -1], [0.2, 0, 1, 0, 2, 0, 0, 0, 0, 0, 0, 0, 1, 1], atol=1e-6)
    np.testing.assert_allclose(scene.history[5, 37], [0, 0, 1] + [0] * 11, atol=1e-6)
    assert scene.history[3, 0, 6:13].tolist() == [0, 0, 0, 0, 1, 0, 0]
    np.testing.assert_allclose(scene.lane_poses, [[7.75, 0, 1, 0], [23.25, 0, 1, 0]], atol=1e-9)
    assert scene.lanes[0, 0, 4:].tolist() == [1, 0, 0, 1, 1, 0, 0, 0, 0, 1, 1, 0]


def test_the_token_limit_keeps_the_scored_and_the_nearest(tmp_path):
    rows = FOCAL + av2_track("far-scored", 2, (49, 500), (0, 0))
    rows += av2_track("near", 1, (49, 3), (0, 0)) + av2_track("farther", 1, (49, 12), (0, 0))
    scene = read_scene(made.write_av2(tmp_path, rows, [av2_lane((0, 0), (90, 0))]))
    limited = nearest_tokens(scene, 5)
    assert limited.track_ids.tolist() == ["focal", "far-scored", "near"]
    np.testing.assert_allclose(limited.lane_poses[:, 0], [37.5, 52.5])
    assert nearest_tokens(scene, 1).track_ids.tolist() == ["focal", "far-scored"]
    assert moving_actors(scene, 1.0).track_ids.tolist() == ["focal", "far-scored"]
    assert len(build(tmp_path, max_tokens=5, width=8).train[0].scene.lanes) == 2


def _decimal_commas(rows):
    return [[str(cell).replace(".", ",") for cell in row] for row in rows]


SPREADSHEETS = {
    "byte-order mark and CRLF": lambda rows: "\ufeff" + csv_text(rows).replace("\n", "\r\n"),
    "old Mac": lambda rows: csv_text(rows).replace("\n", "\r"),
    "semicolons": lambda rows: "sep=;\n" + csv_text(rows, delimiter=";"),
    "decimal commas": lambda rows: csv_text(_decimal_commas(rows), delimiter=";"),
    "quoted decimal commas": lambda rows: csv_text([[f'"{cell}"' for cell in row] for row in _decimal_commas(rows)]),
    "thousands": lambda rows: csv_text([[*row[:3], f"{row[3]:,}", *row[4:]] for row in rows], delimiter=";"),
    "UTF-16 with tabs": lambda rows: csv_text(rows, delimiter="\t").encode("utf-16"),
    "column order": lambda rows: csv_text([[9, *row[::-1]] for row in rows], ["", *HEADER[::-1]]),
    "letter case": lambda rows: csv_text(rows).lower(),
    "shuffled": lambda rows: csv_text(random.Random(0).sample(rows, len(rows))),
    "title and empty rows": lambda rows: "Scene 7,,\n\n" + csv_text([*rows[:9], [], [""] * 6, *rows[9:], []]),
    "spaces": lambda rows: csv_text(rows, delimiter=" , "),
    "a repeated row": lambda rows: csv_text([*rows, rows[0]]),
}


@pytest.mark.parametrize("save", SPREADSHEETS.values(), ids=SPREADSHEETS)
def test_a_spreadsheets_file_gives_the_same_scene(tmp_path, save):
    assert_same_scene(scene_from(tmp_path, save(av1_rows())), scene_from(tmp_path, csv_text(av1_rows())))


def _with_cell(rows, column, value):
    rows[3][column] = value
    return csv_text(rows)


BAD_TABLES = [
    ("probably rounded", lambda rows: csv_text([[round(row[0], 1), *row[1:]] for row in rows])),
    ("probably rounded", lambda rows: csv_text([[f"{row[0]:.2E}", *row[1:]] for row in rows])),
    ("TIMESTAMP has 49 distinct", lambda rows: csv_text(av1_rows(steps=49))),
    ("no agent", lambda rows: csv_text([row for row in rows if row[2] != "AGENT"])),
    ("one AGENT", lambda rows: _with_cell(rows, 2, "AGENT")),
    ("no future", lambda rows: csv_text(av1_rows(steps=20))),
    ("only 29 of its 30", lambda rows: csv_text(rows[:-4] + rows[-3:])),
    ("line 5: X is '#REF!'", lambda rows: _with_cell(rows, 3, "#REF!")),
    ("line 5: Y is 'nan'", lambda rows: _with_cell(rows, 4, "nan")),
    ("line 5: TRACK_ID is empty", lambda rows: _with_cell(rows, 1, "")),
    ("line 5: OBJECT_TYPE is 'BUS'", lambda rows: _with_cell(rows, 2, "BUS")),
    ("line 5 has 7 cells", lambda rows: _with_cell(rows, 3, "2200,5")),
    ("another position", lambda rows: _with_cell(rows, 1, "recorder")),
    ("MIA and PIT", lambda rows: _with_cell(rows, 5, "MIA")),
    ("no column Y", lambda rows: csv_text(rows).replace(",Y,", ",Z,")),
    ("no header", lambda rows: csv_text(rows[1:], rows[0])),
    ("no rows", lambda rows: csv_text([])),
    ("is empty", lambda rows: ""),
    ("workbook", lambda rows: b"PK\x03\x04..."),
]


@pytest.mark.parametrize(("cause", "save"), BAD_TABLES, ids=[cause for cause, _ in BAD_TABLES])
def test_a_bad_table_is_named_with_its_cause(tmp_path, cause, save):
    file = write_file(tmp_path / "train" / "7.csv", save(av1_rows()))
    with pytest.raises(samestep.SampleError, match=cause) as caught:
        build(tmp_path, width=8).train[0]
    assert caught.value.filename == str(file)


@pytest.mark.parametrize(
    ("suffix", "cause", "rows", "spoil"),
    [
        ("json", "map is missing", FOCAL, lambda file: file.unlink()),
        ("json", "map is damaged", FOCAL, lambda file: file.write_text(file.read_text()[:50])),
        ("json", "lacks the key 'lane_segments'", FOCAL, lambda file: file.write_text("{}")),
        ("parquet", "not a whole scenario", FOCAL, lambda file: file.write_bytes(file.read_bytes()[:500])),
        ("parquet", "no agent", av2_track("AV", 1, (0, 0), (1, 0)), None),
        ("parquet", "no agent at its last observed step", FOCAL[:49] + FOCAL[50:], None),
        ("parquet", "no future", FOCAL[:50], None),
        ("parquet", "heading has empty cells", [*FOCAL[1:], FOCAL[0] | {"heading": None}], None),
        ("parquet", "position_y holds", [*FOCAL[1:], FOCAL[0] | {"position_y": np.inf}], None),
        ("parquet", "two different rows", [*FOCAL, FOCAL[0] | {"position_y": 1.0}], None),
        ("parquet", "outside 0 to 109", av2_track("focal", 3, (0, 0), (1, 0), range(111)), None),
    ],
)
def test_a_bad_scenario_is_named_with_its_cause(tmp_path, suffix, cause, rows, spoil):
    (file,) = made.write_av2(tmp_path, rows, [LANE]).rglob(f"*.{suffix}")
    if spoil:
        spoil(file)
    with pytest.raises(samestep.SampleError, match=cause) as caught:
        build(tmp_path, width=8).train[0]
    assert caught.value.filename == str(file)


def test_a_city_without_its_map_and_a_damaged_map(tmp_path):
    file = made.write_av1_map(made.write_av1(tmp_path, train=1), city="MIA_10316")
    with pytest.raises(samestep.SampleError, match=r"1\.csv: there is no map of its city PIT"):
        read_scene(tmp_path)
    file.write_text(file.read_text()[:-9])
    with pytest.raises(samestep.InputError, match=r"Cannot read the map .*MIA_10316"):
        build(tmp_path)


def test_the_folders_as_downloaded(tmp_path):
    for name in ("train/data/10.csv", "train/data/9.csv", "train/data/._9.csv", "train/LICENSE"):
        write_file(tmp_path / name, csv_text(av1_rows()))
    write_file(tmp_path / "test_obs/data/3.csv", csv_text(av1_rows(steps=20)))
    train = build(tmp_path, width=8).train
    assert [train[index].scene_id for index in range(len(train))] == ["9", "10"]
    np.testing.assert_array_equal(read_scene(tmp_path, "test").history, read_scene(tmp_path).history)


def test_bad_folders_and_options(tmp_path, monkeypatch):
    def refused(cause, data, **options):
        with pytest.raises(samestep.InputError, match=cause):
            build(data, **options)

    av1, av2 = made.write_av1(tmp_path / "av1", train=1), made.write_av2(tmp_path / "av2", FOCAL, [LANE])
    refused("no data folder", tmp_path / "absent")
    refused("no folder train/ or val/", av1 / "train")
    refused("no map in", av1, maps=tmp_path)
    refused("needs headings", av1, yaw_loss=True)
    refused("would not be used", av2, maps=tmp_path)
    refused("Cannot make the cache", av1, cache=av1 / "train" / "1.csv")
    (av1 / "val").mkdir()
    refused("holds no scenes", av1)
    refused("mixes two data sets", made.write_av2(av1, FOCAL, [LANE], "val"))
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    refused(r"needs pyarrow .*samestep\[forecasting\]", av2)
