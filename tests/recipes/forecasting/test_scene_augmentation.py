"""Each change to a preprocessed scene must equal the same change made to the raw files."""

import random

import made_up_scenes as made
import pytest
from made_up_scenes import assert_same_scene, av1_rows, csv_text, read_scene, write_file

import harness
from samestep.recipes.forecasting.augment import mirrored, zoomed
from samestep.recipes.forecasting.recipe import build
from samestep.recipes.forecasting.versions import AV1, AV2

_OTHER = {"LEFT": "RIGHT", "RIGHT": "LEFT", "l_neighbor_id": "r_neighbor_id", "r_neighbor_id": "l_neighbor_id"}


def av1_scene(folder, rows, lanes, **options):
    write_file(folder / "train" / "1.csv", csv_text(rows))
    made.write_av1_map(folder, lanes)
    return read_scene(folder, **options)


def other_side_tags(tags):
    return {_OTHER.get(key, key): _OTHER.get(value, value) for key, value in tags.items()}


def other_side_lane(lane):
    return {key.replace("left", "@").replace("right", "left").replace("@", "right"): v for key, v in lane.items()}


def test_av1_mirror(tmp_path):
    rows = [[*row[:4], -row[4], row[5]] for row in av1_rows()]
    lanes = [([(x, -y) for x, y in points], other_side_tags(tags)) for points, tags in made.AV1_LANES]
    scene = av1_scene(tmp_path, av1_rows(), made.AV1_LANES)
    assert_same_scene(mirrored(scene, AV1), av1_scene(tmp_path, rows, lanes), 1e-6)


def test_av2_mirror(tmp_path):
    data = harness.real_data("argoverse2")
    rows, lanes = made.av2_content(min((data / "train").iterdir()))
    for row in rows:
        row |= {key: -row[key] for key in ("position_y", "heading", "velocity_y")}
    for point in made.boundary_points(lanes):
        point["y"] *= -1
    scene = read_scene(data)
    assert (scene.lanes[..., 8:11] != scene.lanes[..., 11:14]).any()
    made.write_av2(tmp_path, rows, map(other_side_lane, lanes))
    assert_same_scene(mirrored(scene, AV2), read_scene(tmp_path), 1e-6)


def test_av1_backwards(tmp_path):
    rows = [[-row[0], *row[1:]] for row in av1_rows()]
    lanes = [(points[::-1], other_side_tags(tags)) for points, tags in made.AV1_LANES[::-1]]
    scene = av1_scene(tmp_path, av1_rows(), made.AV1_LANES, backwards=True)
    assert_same_scene(scene, av1_scene(tmp_path, rows, lanes), 1e-6)


def test_shift(tmp_path):
    rows = made.av2_track("focal", 3, (0, 0), (9, 1)) + made.av2_track("late", 1, (0, 5), (3, 1), range(52, 90))
    shifted = read_scene(made.write_av2(tmp_path, rows, []), shift=5)
    later = [row | {"timestep": row["timestep"] - 5} for row in rows if row["timestep"] >= 5]
    assert_same_scene(shifted, read_scene(made.write_av2(tmp_path, later, [])))
    assert shifted.future_real.sum(1).tolist() == [55, 35]


def av2_scene(folder, start, velocity, lane, **options):
    return read_scene(made.write_av2(folder, made.av2_track("focal", 3, start, velocity), [lane]), **options)


def test_av2_backwards_and_zoom(tmp_path):
    lane = made.av2_lane((0, 0), (10, 0))
    turned = other_side_lane(made.av2_lane((10, 0), (0, 0)))
    backwards = av2_scene(tmp_path, (1, 2), (10, 5), lane, backwards=True)
    assert_same_scene(backwards, av2_scene(tmp_path, (110, 56.5), (-10, -5), turned), 1e-5)
    doubled = av2_scene(tmp_path, (2, 4), (20, 10), made.av2_lane((0, 0), (20, 0)))
    assert_same_scene(zoomed(av2_scene(tmp_path, (1, 2), (10, 5), lane), AV2, 2), doubled, 1e-5)


def test_only_training_scenes_are_changed_and_as_often_as_asked(tmp_path):
    job = build(made.write_av1(tmp_path, train=1, val=1), width=8, reverse=0.6, shift=2, zoom=1.05)
    random.seed(0)
    x, y, ux = zip(*(job.train[0].scene.actor_poses[0, :3] for _ in range(1000)), strict=True)
    assert sum(value < 0 for value in y) == pytest.approx(300, abs=50)
    assert sum(value < 0 for value in ux) == pytest.approx(600, abs=50)
    assert max(x) / min(x) == pytest.approx(1.05**2, abs=0.02)
    assert {job.train[0].scene.future_real[0].sum() for _ in range(50)} == {28, 29, 30}
    for _ in range(20):
        assert_same_scene(job.val[0].scene, read_scene(tmp_path, "val"))


def test_a_replay_that_lands_in_a_gap_of_the_agents_history_leaves_the_scene_as_recorded(tmp_path):
    rows = made.av2_track("focal", 3, (0, 0), (9, 1), [step for step in range(110) if step != 45])
    data = made.write_av2(tmp_path, rows, [])
    assert_same_scene(read_scene(data, backwards=True, shift=15), read_scene(data))
