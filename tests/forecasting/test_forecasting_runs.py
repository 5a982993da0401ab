"""The presets and the commands, run as a user runs them."""

import csv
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


def test_an_av1_submission_scores_as_the_run_did(av1, tmp_path):
    run, _ = av1
    forecasting(tmp_path, "submit", run.out, "--split", "val", "--out", "val.h5", "--batch-size", 3).expect(0)
    with h5py.File(tmp_path / "val.h5") as file:
        assert file["argoverse_forecasting"].compression == "gzip"
        scenes = file["argoverse_forecasting"][:].reshape(7, 6, 30, 4)
    scores = []
    for modes in scenes:
        text = (run.out.parent / "data" / "val" / f"{modes[0, 0, 0]:.0f}.csv").read_text()
        last = [row for row in csv.DictReader(text.splitlines()) if row["OBJECT_TYPE"] == "AGENT"][-1]
        errors = np.hypot(modes[:, -1, 1] - float(last["X"]), modes[:, -1, 2] - float(last["Y"]))
        scores.append(errors.min() + (1 - modes[errors.argmin(), 0, 3]) ** 2)
    assert {line["samples"] for line in run.metrics("val")} == {7}
    assert np.mean(scores) == pytest.approx(min(line["brier_fde_k"] for line in run.metrics("val")), abs=1e-3)
    forecasting(tmp_path, "submit", run.out, "--out", "test.h5").expect(0, "all 3 of the test scenes")


def test_a_submission_that_fails_leaves_no_file(av1, tmp_path):
    run, _ = av1
    made.write_file(made.write_av1(tmp_path / "data", test=2) / "test" / "3.csv", "")
    submit = ["submit", run.out, "--out", "out/test.h5", "--batch-size", 1, "--workers", 1, "--data"]
    forecasting(tmp_path, *submit, "data").expect_error(1, "3.csv: the file is empty")
    forecasting(tmp_path, *submit, "data", "--multi-actor").expect_error(2, "only the agent")
    forecasting(tmp_path, *submit, harness.real_data("argoverse2")).expect_error(2, "The model is for Argoverse 1")
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("preset", ["forecasting", "forecasting/small"])
def test_the_same_bits_on_any_process_count_across_a_resume_and_with_any_cache(tmp_path, preset):
    data = harness.real_data("argoverse2")
    same = [f"options.data={data}", *TINY, *SHORT, "bitwise=true", "options.dropout=0.1", "options.pictures=0"]
    reference, two, resumed = (Run(tmp_path / name, preset) for name in ("one", "two", "resumed"))
    reference.train(*same)
    assert {"world_minfde", "actor_cr", "mr_1"} < set(reference.metrics("val")[0])
    assert "yaw" in reference.metrics("train")[0]
    same.append("options.cache=cache")
    harness.assert_same_bits(two.train(*same, "workers=1", nproc=2), reference)  # cold, with racing writers
    resumed.train(*same, "--stop-at", 2, nproc=3, status=75)  # warm
    shutil.rmtree(tmp_path / "cache")
    harness.assert_same_bits(resumed.train(*same, nproc=2), reference)


def test_training_lowers_the_error(tmp_path):
    made.write_av1_map(made.write_av1(tmp_path / "data", train=8, val=4))
    settings = ["options.data=data", "steps=60", "batch_size=8", "eval.every=60", "options.pictures=0"]
    run = Run(tmp_path / "run", "forecasting").train(*TINY, *settings, "options.network=compact", "optimizer.lr=1e-2")
    assert run.metrics("val")[-1]["minfde_k"] < 8  # the agents go 15 to 36 m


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


def test_imported_weights_are_submitted_drawn_and_trained_on(tmp_path):
    data, plain = harness.real_data("argoverse2"), PlainSimpl("av2", "bezier")
    plain.pred_net.reg[6].weight.data *= 10
    torch.save({"epoch": 49, "state_dict": plain.state_dict(), "opt_state": {}}, tmp_path / "ckpt.tar")
    forecasting(tmp_path, "submit", "ckpt.tar", "--out", "x").expect_error(2, "import-weights")
    forecasting(tmp_path, "import-weights", "ckpt.tar", "--out", "simpl.safetensors").expect(0, "Argoverse 2")
    forecasting(tmp_path, "submit", "simpl.safetensors", "--data", data, "--out", "test.parquet").expect(0)
    assert pq.read_table(tmp_path / "test.parquet").num_rows == 6
    forecasting(tmp_path, "draw", "simpl.safetensors", "--data", data, "--out", "pictures").expect(0)
    (picture,) = (tmp_path / "pictures").iterdir()
    assert colours_in(picture) == set(COLOURS)

    start = ["init_from.path=simpl.safetensors", "init_from.strict=true", "optimizer.lr=0", "options.max_tokens=8"]
    run = Run(tmp_path / "run", "forecasting").train(f"options.data={data}", *start, "steps=1", "batch_size=1")
    assert torch.equal(run.weights()["net.decoder.points.weight"], plain.pred_net.reg[6].weight)


def test_the_commands_import_nothing_heavy():
    code = "import sys, samestep.recipes.forecasting.commands; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
