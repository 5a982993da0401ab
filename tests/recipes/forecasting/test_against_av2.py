"""Tracks, centrelines, metrics and submissions against the official package, on real scenarios."""

import numpy as np
import pytest
import torch
from made_up_scenes import batch_of, read_all

import harness
from samestep.recipes.forecasting import av2_files, submission
from samestep.recipes.forecasting.batch import to_city
from samestep.recipes.forecasting.decoder import Forecast
from samestep.recipes.forecasting.design import Design
from samestep.recipes.forecasting.metrics import focal_metrics, world_metrics
from samestep.recipes.forecasting.task import Forecasting

pytest.importorskip("av2", reason="pip install --no-deps -r requirements-references.txt")
from av2.datasets.motion_forecasting.eval import metrics as official
from av2.datasets.motion_forecasting.eval.submission import ChallengeSubmission
from av2.datasets.motion_forecasting.scenario_serialization import load_argoverse_scenario_parquet
from av2.map.map_api import ArgoverseStaticMap


@pytest.fixture(scope="module")
def cases():
    """Each scenario's folder, the official reading of it, and ours. The last has no future."""
    data = harness.real_data("argoverse2")
    folders = [folder for split in ("train", "val", "test") for folder in sorted((data / split).iterdir())]
    theirs = [load_argoverse_scenario_parquet(next(folder.glob("*.parquet"))) for folder in folders]
    return list(zip(folders, theirs, read_all(data), strict=True))


def test_tracks(cases):
    for folder, scenario, _ in cases:
        file = next(folder.glob("*.parquet"))
        ours = av2_files.read_tracks(file, file.read_bytes())
        theirs = {track.track_id: track for track in scenario.tracks}
        assert sorted(ours.ids) == sorted(theirs) and ours.ids[:2].tolist() == [scenario.focal_track_id, "AV"]
        for row, track in enumerate(theirs[name] for name in ours.ids):
            states, real = track.object_states, ours.real[row]
            assert np.flatnonzero(real).tolist() == [state.timestep for state in states]
            assert ours.positions[row, real].tolist() == [list(state.position) for state in states]
            assert ours.velocities[row, real].tolist() == [list(state.velocity) for state in states]
            assert ours.headings[row, real].tolist() == [state.heading for state in states]
            assert ours.scored[row] == (track.category.value >= 2)
            kind = track.object_type.value
            assert (*av2_files.KINDS, kind)[ours.kinds[row]] == kind


def test_centrelines(cases):
    for folder, _, _ in cases:
        file = next(folder.glob("*.json"))
        theirs, ours = ArgoverseStaticMap.from_json(file), av2_files.read_lanes(file, file.read_bytes())
        lines = np.array([theirs.get_lane_segment_centerline(lane)[:, :2] for lane in theirs.vector_lane_segments])
        np.testing.assert_allclose(ours.centrelines.points.reshape(-1, 10, 2), lines, rtol=0, atol=1e-9)
        flags = [
            [lane.is_intersection, lane.lane_type.value == "BIKE", lane.right_neighbor_id is not None]
            for lane in theirs.vector_lane_segments.values()
        ]
        assert ours.attributes[:, [0, 2, 11]].tolist() == flags


def test_metrics(cases):
    torch.manual_seed(0)
    batch = batch_of(*(scene for _, _, scene in cases[:-1]))
    drift = torch.randn(len(batch.future), 6, 1, 2) * torch.linspace(0, 3, 60)[:, None]
    positions = batch.future[:, None] + drift + 0.3 * torch.randn(len(batch.future), 6, 60, 2)
    city, (one, other) = to_city(positions, batch.actor_poses), batch.scored_actors[0, :2]
    offset, (cos, sin) = city[one, :, 30] - batch.actor_poses[other, :2], batch.actor_poses[other, 2:]
    positions[other, :, 30] = (offset @ torch.tensor([[cos, -sin], [sin, cos]])).float()  # a collision
    forecast = Forecast(positions, positions, torch.randn(len(positions), 6).softmax(1))
    city, ours = to_city(positions, batch.actor_poses).numpy(), focal_metrics(forecast, batch)
    ours |= world_metrics(forecast, batch)
    misses, collisions = [], []
    for place, (_, scenario, _) in enumerate(cases[:-1]):
        rows = [row for row in batch.scored_actors[place].tolist() if row >= 0]
        scored = {
            t.track_id: [s.position for s in t.object_states[50:]] for t in scenario.tracks if t.category.value > 1
        }
        truth, paths = np.array([scored.pop(batch.track_ids[row]) for row in rows]), city[rows]
        assert not scored
        chances, expected = forecast.probabilities[rows].double().numpy(), {}
        for suffix, kept in (("1", [chances[0].argmax()]), ("k", list(range(6)))):
            modes = paths[0, kept], truth[0]
            best = official.compute_fde(*modes).argmin()
            expected[f"minade_{suffix}"] = official.compute_ade(*modes)[best]
            expected[f"minfde_{suffix}"] = official.compute_fde(*modes)[best]
            expected[f"mr_{suffix}"] = float(official.compute_is_missed_prediction(*modes)[best])
            expected[f"brier_fde_{suffix}"] = official.compute_brier_fde(*modes, chances[0, kept], True)[best]
        best = official.compute_world_fde(paths, truth).argmin()
        expected["world_minade"] = official.compute_world_ade(paths, truth)[best]
        expected["world_minfde"] = official.compute_world_fde(paths, truth)[best]
        expected["world_brier_fde"] = official.compute_world_brier_fde(paths, truth, chances.mean(0), True)[best]
        assert {name: float(ours[name][place]) for name in expected} == pytest.approx(expected, abs=1e-5)
        misses += official.compute_world_misses(paths, truth)[:, best].tolist()
        collisions += official.compute_world_collisions(paths)[:, best].tolist()
    for name, flags in (("actor_mr", misses), ("actor_cr", collisions)):
        assert any(flags) and not all(flags)
        assert ours[name].value[ours[name].weight].tolist() == flags


@pytest.mark.parametrize("multi_actor", [False, True])
@pytest.mark.parametrize("tied", [False, True])
@torch.no_grad()
def test_the_official_reader_takes_our_submission(tmp_path, monkeypatch, cases, multi_actor, tied):
    task = Forecasting(Design("av2", "bezier", width=8, fusion_layers=1)).eval()
    if tied:
        task.net.decoder.score.weight.zero_()
    batch = batch_of(*(scene for _, _, scene in cases))
    scenes = task.predict(batch)
    monkeypatch.setattr(submission, "_SCENES_AT_A_TIME", 4)
    worlds = [submission.worlds_of(scene, np.flatnonzero(scene["scored"]) if multi_actor else [0]) for scene in scenes]
    (tmp_path / "out.parquet").write_bytes(submission.av2_file(worlds))
    read = ChallengeSubmission.from_parquet(tmp_path / "out.parquet").predictions
    assert len(read) == len(cases)
    for scene, (_, scenario, _) in zip(scenes, cases, strict=True):
        chances, paths = read[scene["scene_id"]]
        wanted = {track.track_id for track in scenario.tracks if track.category.value >= (2 if multi_actor else 3)}
        assert set(paths) == wanted and len(set(chances)) == 6
        rows = [scene["track_ids"].index(name) for name in paths]
        expected, order = scene["probabilities"][rows].double().mean(0).sort(descending=True, stable=True)
        np.testing.assert_allclose(chances, expected, atol=1e-6)
        np.testing.assert_array_equal(list(paths.values()), scene["positions"][rows][:, order])
