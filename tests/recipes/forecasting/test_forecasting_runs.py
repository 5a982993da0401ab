"""The presets and the commands, run as a user runs them."""

import csv
import json
import shutil
import subprocess
import sys

import h5py
import made_up_scenes as made
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from plain_simpl import PlainSimpl

import harness
from harness import Command, Run
from samestep.recipes.forecasting.pictures import COLOURS

TINY = ["options.width=16", "options.fusion_layers=2", "options.max_tokens=24", "workers=0"]
SHORT = ["steps=6", "batch_size=3", "micro_batch_size=1", "eval.every=3", "eval.batch_size=2", "log.every=1"]


def forecasting(folder, *arguments):
    return Command(["forecasting", *arguments], folder)


def predict(folder, run, *arguments):
    return Command(["predict", run, *arguments, "--out", "out"], folder)


def colours_in(file):
    pixels = np.array(Image.open(file).convert("RGB")).astype(int)
    return {name for name, colour in COLOURS.items() if (abs(pixels[32:-32] - colour).max(2) < 8).sum() > 20}


@pytest.fixture(scope="module")
def av1(tmp_path_factory):
    """A finished run of the published preset on real scenes without maps, and what it printed."""
    folder = tmp_path_factory.mktemp("av1")
    for split, count in (("train", 6), ("val", 7)):
        for file in sorted((harness.real_data("argoverse1") / split).iterdir())[:count]:
            made.write_file(folder / "data" / split / file.name, file.read_bytes())
    made.write_av1(folder / "data", test=3)
    before, run = sorted((folder / "data").rglob("*")), Run(folder / "run", "forecasting")
    command = run.start("options.data=data", *TINY, *SHORT, "steps=20", "eval.every=10", nproc=2).expect(0)
    assert sorted((folder / "data").rglob("*")) == before
    return run, command.output


def test_a_run_without_maps_says_so_and_follows_the_schedule(av1):
    run, output = av1
    assert output.count("actors alone") == 1
    rates = [line["lr"] for line in run.metrics("train")]
    assert rates == pytest.approx([1e-4, 5.5e-4, *[1e-3] * 13, 5.5e-4, *[1e-4] * 4])
    pictures = list(run.out.rglob("*.png"))
    assert len(pictures) == 2 * 4 and {"history", "truth"} <= colours_in(pictures[0])


def test_eval_repeats_the_logged_values(av1, tmp_path):
    run, _ = av1
    output = Command(["eval", run.out], tmp_path).expect(0).output
    assert json.loads(output[output.index("{") :]) == {**run.summary()["val"], "step": 20}


def brier_fde(file, ends, probabilities):
    last = [row for row in csv.DictReader(file.read_text().splitlines()) if row["OBJECT_TYPE"] == "AGENT"][-1]
    errors = np.hypot(*(ends - [float(last["X"]), float(last["Y"])]).T)
    return errors.min() + (1 - probabilities[errors.argmin()]) ** 2


def test_an_av1_submission_scores_as_the_run_did(av1, tmp_path):
    run, _ = av1
    val = run.out.parent / "data" / "val"
    predict(tmp_path, run.out, val, "submission=true", "batch_size=3").expect(0)
    with h5py.File(tmp_path / "out" / "submission.h5") as file:
        assert file["argoverse_forecasting"].compression == "gzip"
        scenes = file["argoverse_forecasting"][:].reshape(7, 6, 30, 4)
    scores = [brier_fde(val / f"{modes[0, 0, 0]:.0f}.csv", modes[:, -1, 1:3], modes[:, 0, 3]) for modes in scenes]
    assert {line["samples"] for line in run.metrics("val")} == {7}
    assert np.mean(scores) == pytest.approx(run.summary()["val"]["brier_fde_k"], abs=1e-3)


def test_so_do_the_forecasts_of_all_actors(av1, tmp_path):
    run, _ = av1
    files, scores = sorted((run.out.parent / "data" / "val").iterdir()), []
    predict(tmp_path, run.out, *files, "actors=all").expect(0)
    for file in files:
        focal, *others = json.loads((tmp_path / "out" / f"{file.stem}.json").read_text())["tracks"]
        assert others and focal["probabilities"] == sorted(focal["probabilities"], reverse=True)
        scores.append(brier_fde(file, np.array(focal["positions"])[:, -1], focal["probabilities"]))
    assert np.mean(scores) == pytest.approx(run.summary()["val"]["brier_fde_k"], abs=1e-3)


def test_a_scene_that_cannot_be_submitted_is_named_and_the_others_are_done(av1, tmp_path):
    run, test = av1[0], made.write_av1(tmp_path / "data", test=2) / "test"
    made.write_file(test / "3.csv", "")
    shutil.copy(test / "1.csv", test / "copy.csv")
    parquet = next(harness.real_data("argoverse2").rglob("*.parquet"))
    predict(tmp_path, run.out, parquet.parent.parent).expect_error(2, "The model is for Argoverse 1")
    predict(tmp_path, run.out, test, "submission=true", "actors=all").expect_error(2, "actors=scored")
    causes = ("3.csv: the file is empty", "copy.csv: a submission names each scene by its number", "are CSV files")
    predict(tmp_path, run.out, test, parquet, "submission=true").expect(2, *causes)
    with h5py.File(tmp_path / "out" / "submission.h5") as file:
        assert file["argoverse_forecasting"][::180, 0].tolist() == [1, 2]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("preset", ["forecasting", "forecasting/small"])
def test_the_same_bits_on_any_process_count_across_a_resume_and_with_any_cache(tmp_path, preset):
    data = harness.real_data("argoverse2")
    same = [f"options.data={data}", *TINY, *SHORT, "bitwise=true", "options.dropout=0.1", "options.pictures=0"]
    reference, two, resumed = (Run(tmp_path / name, preset) for name in ("one", "two", "resumed"))
    reference.train(*same)
    assert {"world_minfde", "actor_cr", "mr_1"} < set(reference.metrics("val")[0])
    assert "yaw" in reference.metrics("train")[0]
    cache = "options.cache=cache"
    harness.assert_same_bits(two.train(*same, cache, "workers=1", nproc=2), reference)  # cold, with racing writers
    resumed.train(*same, cache, "--stop-at", 2, nproc=3, status=75)  # warm
    harness.assert_same_bits(resumed.train(*same, "options.cache=another", nproc=2), reference)


def test_training_lowers_the_error_and_predicting_needs_only_the_maps(tmp_path):
    made.write_av1_map(made.write_av1(tmp_path / "data", train=8, val=4))
    settings = ["options.data=data", "steps=60", "batch_size=8", "eval.every=60", "options.pictures=0"]
    run = Run(tmp_path / "run", "forecasting").train(*TINY, *settings, "options.network=compact", "optimizer.lr=1e-2")
    assert run.metrics("val")[-1]["minfde_k"] < 8  # the agents go 15 to 36 m
    (tmp_path / "data").rename(tmp_path / "moved")
    predict(tmp_path, run.out, "moved/val/1.csv").expect_error(2, "maps=DIR")
    predict(tmp_path, run.out, "moved/val/1.csv", "maps=moved", "pictures=true").expect(0)
    assert "lanes" in colours_in(tmp_path / "out" / "1.png")


def test_a_misspelt_metric_stops_the_run_before_its_first_step(tmp_path):
    made.write_av1(tmp_path / "data", train=3, val=1)
    run = Run(tmp_path / "run", "forecasting")
    run.start("options.data=data", *TINY, *SHORT, "eval.monitor=min_fde_k").expect_error(2, "minfde_k")
    assert not run.metrics()


def test_the_cache_command_fills_the_cache_and_names_bad_scenes(tmp_path):
    made.write_av1(tmp_path / "data", train=3, val=1, test=1)
    made.write_file(tmp_path / "data" / "train" / "2.csv", made.csv_text(made.av1_rows()).replace("AGENT", "OTHERS"))
    command = forecasting(tmp_path, "cache", "data", "--out", "cache", "--workers", 2)
    command.expect_error(2, "100%", "4 Argoverse 1 scenes", "2.csv: the scene has no agent")
    assert len(list((tmp_path / "cache").rglob("*.safetensors"))) == 4


@pytest.mark.slow
def test_imported_weights_are_scored_submitted_drawn_and_exported_as_they_came(tmp_path):
    data, plain = harness.real_data("argoverse2"), PlainSimpl("av2", "bezier")
    plain.pred_net.reg[6].weight.data *= 10
    torch.save({"epoch": 49, "state_dict": plain.state_dict(), "opt_state": {}}, tmp_path / "ckpt.tar")
    forecasting(tmp_path, "import-weights", "ckpt.tar", "--out", "simpl").expect(0, "Argoverse 2")
    forecasting(tmp_path, "import-weights", "ckpt.tar", "--out", "simpl").expect_error(2, "new or empty")
    Command(["eval", "simpl", f"options.data={data}"], tmp_path).expect(0, "world_minfde")
    (scenario,) = (data / "val").iterdir()
    predict(tmp_path, "simpl", scenario, data / "test", "submission=true", "pictures=true").expect(0)
    assert pq.read_table(tmp_path / "out" / "submission.parquet").num_rows == 2 * 6
    assert colours_in(tmp_path / "out" / f"scenario_{scenario.name}.png") == set(COLOURS)
    Command(["export", "simpl", "--out", "simpl.pth"], tmp_path).expect(0)
    torch.testing.assert_close(torch.load(tmp_path / "simpl.pth"), plain.state_dict(), rtol=0, atol=0)


def test_the_commands_import_nothing_heavy():
    code = "import sys, samestep.recipes.forecasting.commands; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
