"""TensorBoard, MLflow and Weights & Biases, read back by their own libraries."""

import json
import os

import pytest

from harness import NOISY, TASKS, assert_same_bits, make_run, wait_until

OFFLINE = {"WANDB_MODE": "offline", "MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_TRACKING_URI": ""}
RECIPE = f"""
import dataclasses, os, sys, time
sys.path.insert(0, {str(TASKS)!r})
import noisy

class Shown(noisy.Noisy):
    def evaluate(self, batch):
        self.log_image("inputs", batch[0][:, :1])
        self.log_histogram("weights", self.net[0].weight)
        self.log_text("story", "# <b>once</b>\\n*upon*")
        return super().evaluate(batch)

    def before_step(self):
        super().before_step()
        time.sleep(200 * (str(self.step) == os.environ.get("WAIT_AT")))

def build():
    return dataclasses.replace(noisy.build(), task=Shown(6))
"""
TRACKERS = ("tensorboard", "mlflow", "wandb")


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """Saved at step 6, killed once every tracker has step 10, and resumed."""
    folder = tmp_path_factory.mktemp("trackers")
    (folder / "shown.py").write_text(RECIPE)
    log = {"every": 1, **dict.fromkeys(TRACKERS, True)}
    run = make_run(folder, "run", NOISY, recipe="shown.py:build", log=log, checkpoint={"every": 6})
    environment = OFFLINE | {f"WANDB_{name}_DIR": folder for name in ("CACHE", "CONFIG", "DATA")}
    environment |= {"SM_TRAINING_ENV": "{}", "TRAINING_JOB_NAME": "job"}  # where W&B would choose the run's id

    def has_caught_up(name):
        note = run.out / "trackers" / f"{name}.json"
        return note.exists() and json.loads(note.read_text())["marks"].get("scalars/train") == 10

    command = run.start(env=environment | {"WAIT_AT": 10})
    wait_until(lambda: all(map(has_caught_up, TRACKERS)), 150)
    os.kill(command.pid, 9)
    wait_until(lambda: not command.processes())
    assert run.saved_steps() == [6]
    assert "Warning" not in run.start(env=environment).expect(0).output
    return run


def losses(run, split):
    return [(line["step"], pytest.approx(line["loss"])) for line in run.metrics(split)]


def test_tensorboard_has_each_step_once(resumed):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(
        str(resumed.out / "tensorboard"), purge_orphaned_data=False, size_guidance={"histograms": 0}
    )
    events.Reload()
    for split in ("train", "val"):
        assert [(event.step, event.value) for event in events.Scalars(f"{split}/loss")] == losses(resumed, split)
    assert [event.step for event in events.Images("inputs")] == [4, 8, 12]
    stories = [(event.step, *event.tensor_proto.string_val) for event in events.Tensors("text/val/story")]
    assert stories == [(step, b"    # <b>once</b>\n    *upon*") for step in (4, 8, 12)]
    assert [(event.step, event.histogram_value.num) for event in events.Histograms("val/weights")] == [
        (4, 108),
        (8, 108),
        (12, 108),
    ]


def test_mlflow_has_one_run_and_each_step_once(resumed, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{resumed.out}/mlflow.db")
    from mlflow import MlflowClient

    client = MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("samestep").experiment_id])
    assert (run.info.status, run.info.run_name, run.data.params["optimizer.lr"]) == ("FINISHED", "run", "0.01")
    for split in ("train", "val"):
        history = client.get_metric_history(run.info.run_id, f"{split}/loss")
        assert sorted((metric.step, metric.value) for metric in history) == losses(resumed, split)
    for folder in ("images/inputs", "histograms/val_weights", "text/val_story"):
        assert len(client.list_artifacts(run.info.run_id, folder)) == 3


def test_wandb_has_one_run_and_each_step_once(resumed):
    from wandb.proto.wandb_internal_pb2 import Record

    def records(file):
        """LevelDB's log format, after a header of 7 bytes: blocks of 32 KiB, and 7 bytes before each piece."""
        content, place, pending = file.read_bytes(), 7, b""
        while place + 7 <= len(content):
            length, kind = int.from_bytes(content[place + 4 : place + 6], "little"), content[place + 6]
            pending += content[place + 7 : place + 7 + length]
            place += 7 + length
            place += -place % 32768 if -place % 32768 < 7 else 0
            if kind in (1, 4):
                yield Record.FromString(pending)
                pending = b""

    files = sorted(resumed.out.glob("wandb/offline-run-*/run-*.wandb"))
    assert len(files) == 2 and len({file.name for file in files}) == 1
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for file in files
        for record in records(file)
        if record.HasField("history")
    ]
    for split in ("train", "val"):
        assert [(row["step"], row[f"{split}/loss"]) for row in rows if f"{split}/loss" in row] == losses(resumed, split)
    for key in ("images/inputs", "histograms/val/weights", "text/val/story"):
        assert [row["step"] for row in rows if key in row] == [4, 8, 12]


def test_a_tracker_that_fails_does_not_stop_training_and_catches_up_later(new_run, unbroken, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (tmp_path / "board").write_text("a file in the folder's place")
    run = new_run(NOISY, log={"every": 3, "tensorboard": {"dir": "board"}})
    output = run.start("--stop-at", 7).expect(75, "the tracker tensorboard failed (FileExistsError").output
    assert output.count("Warning") == 1
    (tmp_path / "board").unlink()
    assert_same_bits(run.train(), unbroken(NOISY))
    assert [event.step for event in EventAccumulator(str(tmp_path / "board")).Reload().Scalars("train/loss")] == [
        3,
        6,
        9,
        12,
    ]
