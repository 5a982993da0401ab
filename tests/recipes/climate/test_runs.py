"""The small preset through the real command, and its MLPerf log through the real checker."""

import json
import re
import subprocess
import sys

import pytest
import torch

import samestep
from harness import Run, assert_same_bits
from samestep.recipes.climate.recipe import build
from samestep.recipes.climate.synthetic import write_set


def log_path(run, number=1):
    return run.out / "mlperf" / f"run-{number}.log"


def records(run, number=1):
    return [json.loads(line.removeprefix(":::MLLOG ")) for line in log_path(run, number).read_text().splitlines()]


def values(log, key):
    return [record["value"] for record in log if record["key"] == key]


def marks(log, prefix):
    return [(record["key"], record["metadata"]["epoch_num"]) for record in log if record["key"].startswith(prefix)]


def status(log):
    assert log[-1]["key"] == "run_stop"
    return log[-1]["metadata"]["status"]


def failed_keys(path):
    """What the checker objects to."""
    command = ["-m", "mlperf_logging.compliance_checker", "--usage", "hpc", "--ruleset", "3.0.0", "--werror"]
    done = subprocess.run(
        [sys.executable, *command, path], cwd=path.parent, capture_output=True, text=True, timeout=100
    )
    output = done.stdout + done.stderr
    faults = output.split("WARNING - ")[1].split("-" * 30) if "WARNING - " in output else []
    assert "Traceback" not in output and (done.returncode != 0) == bool(faults), output
    return sorted(re.search(r"[a-z]+_[a-z_]+|seed", fault)[0] for fault in faults)


@pytest.fixture(scope="module")
def converged(tmp_path_factory):
    """As the docs run it."""
    folder = tmp_path_factory.mktemp("converged")
    write_set(folder / "data", {"train": 256, "validation": 32}, (64, 96))
    run = Run(folder / "run", "climate/small")
    return run.train("options.data=data", nproc=2)


@pytest.mark.slow
def test_the_small_preset_reaches_the_target_and_stops_there(converged):
    scores, summary = [line["iou"] for line in converged.metrics("val")], converged.summary()
    assert max(scores[:-1]) < 0.82 <= scores[-1]
    assert summary["status"] == "finished" and summary["step"] < summary["total_steps"]
    assert summary["val"]["samples"] == 32


@pytest.mark.slow
def test_its_log_passes_in_the_open_division_and_tells_the_truth(converged):
    assert failed_keys(log_path(converged)) == []
    log = records(converged)
    assert status(log) == "success"
    assert values(log, "eval_accuracy") == [line["iou"] for line in converged.metrics("val")]
    assert values(log, "train_loss") == [line["loss"] for line in converged.metrics("train")]
    stated = {"submission_division": "open", "global_batch_size": 8, "number_of_ranks": 2, "train_samples": 256}
    for key, value in (stated | {"cache_clear": False, "synthetic_data": True, "published_network": False}).items():
        assert values(log, key) == [value], key
    order = ("epoch_start", "eval_start", "eval_accuracy", "eval_loss", "eval_stop", "epoch_stop")
    epochs = range(1, converged.summary()["step"] // 32 + 1)
    assert marks(log, ("epoch_", "eval_st", "eval_acc", "eval_loss")) == [(key, n) for n in epochs for key in order]
    times = [record["time_ms"] for record in log]
    assert times == sorted(times)


@pytest.mark.slow
@pytest.mark.parametrize("schedule", [["schedule.name=cosine"], ["schedule.name=multistep", "schedule.milestones=[5]"]])
def test_a_closed_division_log_fails_on_the_sample_counts_alone(converged, tmp_path, schedule):
    """From the converged weights, so that one small step is enough."""
    run = Run(tmp_path / "run", converged.out / "config.yaml")
    closed = "options.mlperf={division: closed, organization: Example Lab, platform: two cores}"
    start = f"init_from={converged.out / 'model.safetensors'}"
    run.start(closed, start, "steps=1", "optimizer.lr=1e-6", *schedule).expect(0, "not fit for MLPerf's closed")
    assert failed_keys(log_path(run)) == ["eval_samples", "train_samples"]
    assert values(records(run), "submission_org") == ["Example Lab"]
    text = log_path(run).read_text().replace('"train_samples", "value": 256', '"train_samples", "value": 121266')
    (tmp_path / "edited.log").write_text(text.replace('"eval_samples", "value": 32', '"eval_samples", "value": 15158'))
    assert failed_keys(tmp_path / "edited.log") == []


@pytest.fixture(scope="module")
def bitwise(tiny_set):
    return [f"options.data={tiny_set}", "bitwise=true", "epochs=3", "log.every=2"]


@pytest.fixture(scope="module")
def unbroken_run(bitwise, tmp_path_factory):
    return Run(tmp_path_factory.mktemp("unbroken") / "run", "climate/small").train(*bitwise)


@pytest.mark.slow
def test_two_processes_with_workers_give_the_same_bits_as_one(bitwise, unbroken_run, tmp_path):
    assert_same_bits(Run(tmp_path / "run", "climate/small").train(*bitwise, "workers=1", nproc=2), unbroken_run)


def test_a_resumed_run_gives_the_same_bits_and_a_fresh_log(bitwise, unbroken_run, tmp_path):
    run = Run(tmp_path / "run", "climate/small").train(*bitwise, "--stop-at", 4, nproc=2, status=75)
    first = records(run)
    assert_same_bits(run.train(*bitwise), unbroken_run)
    second = records(run, 2)
    assert records(run) == first and status(first) == "aborted"
    assert marks(first, "epoch_start") == [("epoch_start", 1), ("epoch_start", 2)]
    assert marks(second, "epoch_start") == [("epoch_start", 2), ("epoch_start", 3)]
    assert values(second, "resumed_from_step") == [4]
    assert failed_keys(log_path(run, 2)) == ["eval_accuracy"]


def test_a_run_that_misses_the_target_is_logged_as_aborted(unbroken_run):
    assert unbroken_run.summary()["status"] == "finished" and unbroken_run.summary()["best"]["value"] < 0.82
    log = records(unbroken_run)
    assert status(log) == "aborted" and not values(log, "target_accuracy_reached")
    assert values(log, "gradient_accumulation_frequency") == [2]


def test_a_failed_run_is_logged_as_aborted(own_set, tmp_path):
    damaged = sorted((own_set / "validation").iterdir())[-1]
    damaged.write_text("text")
    run = Run(tmp_path / "run", "climate/small")
    run.start(f"options.data={own_set}").expect_error(1, damaged.name)
    assert status(records(run)) == "aborted"


def test_the_log_can_be_turned_off_and_the_weights_load_into_a_new_task(tiny_set, tmp_path):
    options = (f"options.data={tiny_set}", "options.channels=[PSL, 0]", "options.mlperf=null")
    run = Run(tmp_path / "run", "climate/small").train(*options, "steps=2")
    assert not (run.out / "mlperf").exists()
    job = build(tiny_set, [7, 0], width=0.125, middle_blocks=2)
    job.task.load_state_dict(run.weights(), strict=True)
    scores = samestep.Trainer(job, {"workers": 0, "batch_size": 1}).evaluate()
    assert scores == pytest.approx(run.summary()["val"], abs=1e-3)
    assert job.task.predict(job.val.__getitems__([0, 1])).shape == (2, 32, 48)


def test_a_batch_norm_group_of_two_processes_equals_one_micro_batch_of_both(tiny_set, tmp_path):
    settings = (f"options.data={tiny_set}", "steps=1")
    grouped = Run(tmp_path / "grouped", "climate/small").train(*settings, "shared_batch_norm=2", nproc=2)
    whole = Run(tmp_path / "whole", "climate/small").train(*settings, "micro_batch_size=8")
    for key in ("loss", "grad_norm"):
        assert grouped.metrics("train")[0][key] == pytest.approx(whole.metrics("train")[0][key], rel=1e-3)
    statistics = [{k: v for k, v in run.weights().items() if "running_" in k} for run in (grouped, whole)]
    torch.testing.assert_close(*statistics, rtol=1e-3, atol=1e-4)
    assert [values(records(run), "batchnorm_group_size") for run in (grouped, whole)] == [[2], [1]]
