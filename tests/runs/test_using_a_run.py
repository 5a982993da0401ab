"""eval, predict, export, diff and lr-find on a user's own task."""

import csv
import io
import json
import shutil
import xml.etree.ElementTree as ElementTree

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from torch import nn

import samestep
from harness import NOISY, TASKS, Command, Run, make_run
from samestep.cli.lr_find import _Losses
from samestep.runs.outputs import as_csv
from samestep.runs.prediction import Input, Prediction, _tell_apart
from samestep.runs.saved_run import SavedRun
from samestep.serving import Predictor

ARRAYS = """
import samestep, torch

class Versioned(torch.nn.Linear):
    def _load_from_state_dict(self, state, prefix, metadata, *rest):  # as torchvision's MNASNet
        assert metadata["version"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)

class Fit(samestep.Task):
    def loss(self, batch):
        return self.net(batch).square().mean()

    def predict(self, batch):
        return {"average": self.ema.net(batch)[:, 0], "done": [self.step / self.total_steps] * len(batch)}

def build():
    task = Fit()
    task.net = Versioned(3, 1)
    return samestep.Job(task, torch.randn(64, 3))
"""


@pytest.fixture(scope="module")
def starter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("starter")
    Command(["init"], folder).expect(0, "task.py", "config.yaml")
    return Run(folder / "run", folder / "config.yaml").train("ema.decay=0.9")


@pytest.fixture
def net(starter):
    net = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))
    net.load_state_dict({key.removeprefix("net."): value for key, value in starter.weights().items()})
    return net


def values(run, *arguments):
    output = Command(["eval", run.out, *arguments], run.out.parent).expect(0).output
    return json.loads(output[output.index("{") :])


def logged(run, step):
    return next({k: v for k, v in line.items() if k != "split"} for line in run.metrics("val") if line["step"] == step)


def test_init_writes_a_task_that_learns_and_overwrites_nothing(starter):
    assert starter.summary()["val"]["accuracy"] > 0.95
    Command(["init", starter.out.parent], starter.out.parent).expect_error(2, "Nothing was written")


def test_eval_repeats_the_logged_values_and_changes_nothing(new_run):
    run = new_run(NOISY, bitwise=True).train("eval.monitor=loss", "eval.mode=max")
    before = {path: path.read_bytes() for path in run.out.rglob("*") if path.is_file()}
    best = run.summary()["best"]["step"]
    assert best < 12
    assert values(run, "--nproc", 3) == logged(run, 12)
    assert values(run, "--weights", "best") == logged(run, best)
    assert values(run, "options.val=17")["samples"] == 17
    assert before == {path: path.read_bytes() for path in run.out.rglob("*") if path.is_file()}
    averaged = new_run(NOISY, "averaged", bitwise=True).train("eval.weights=ema")
    assert values(run, "--weights", "ema") == values(run, "eval.weights=ema") == logged(averaged, 12)
    shutil.rmtree(averaged.out / "checkpoints")
    assert values(averaged) == logged(averaged, 12)


def test_a_killed_run_is_read_from_its_newest_checkpoint(new_run, tmp_path):
    run = new_run(NOISY).train("--stop-at", 4, status=75)
    stale = (run.out / "model.safetensors").read_bytes()
    run.train("--stop-at", 8, status=75)
    (run.out / "summary.json").unlink()
    (run.out / "model.safetensors").write_bytes(stale)
    assert values(run) == logged(run, 8)
    (tmp_path / "pruning.py").write_text(
        f"import shutil, sys; sys.path.append({str(TASKS)!r}); import noisy\n"
        f"def build(**options): shutil.rmtree({str(run.checkpoints()[-1])!r}); return noisy.build(**options)"
    )
    assert values(run, "recipe=pruning.py") == logged(run, 4)


def test_other_data_goes_to_the_option_that_the_recipe_has_and_other_classes_are_noted(tmp_path):
    (tmp_path / "named.py").write_text(
        f"import dataclasses, os, sys; sys.path.append({str(TASKS)!r}); import noisy\n"
        "def build(data: str):\n"
        "    return dataclasses.replace(noisy.build(), metadata={'classes': sorted(os.listdir(data)), 'v': '1.10'})"
    )
    for name in ("own/cat", "other/dog"):
        (tmp_path / name).mkdir(parents=True)
    run = make_run(tmp_path, "run", NOISY, recipe="named.py", steps=1, options={"data": "own"}).train()
    Command(["eval", run.out, "--data", "other"], tmp_path).expect(0, "wrong:\n  classes: ['cat'] -> ['dog']\n{")


def test_a_run_that_cannot_be_read_is_bad_input(starter, tmp_path):
    (tmp_path / "metrics.jsonl").mkdir()
    shutil.copy(starter.out / "config.yaml", tmp_path)
    for place in (str(tmp_path), "x" * 300):
        with pytest.raises(samestep.InputError, match="Cannot read"):
            SavedRun(place)


@pytest.mark.parametrize("command", [["eval"], ["predict"], ["export"], ["report"], ["diff", "."]])
def test_a_folder_that_is_no_run(command, starter):
    Command([command[0], starter.out.parent, *command[1:]], starter.out.parent).expect_error(
        2, "is no run", f"Did you mean {starter.out}?"
    )


def test_missing_and_damaged_weights(unbroken, tmp_path):
    run = shutil.copytree(unbroken({**NOISY, "ema": None}).out, tmp_path / "run")
    Command(["export", run, "--weights", "ema"], tmp_path).expect_error(2, "trained without `ema`")
    (run / "model.safetensors").write_bytes((run / "model.safetensors").read_bytes()[:-9])
    Command(["eval", run], tmp_path).expect_error(2, "not a whole safetensors file")
    shutil.rmtree(run / "checkpoints")
    for file in run.glob("*.safetensors"):
        file.unlink()
    Command(["eval", run], tmp_path).expect_error(2, "has no weights yet")


def test_predict_keeps_the_order_and_goes_on_past_bad_inputs(starter, net, tmp_path):
    points = {"z.txt": [0.3, -0.5], "=1+1.txt": [-0.8, 0.1], "folder/a.txt": [0.1, 0.9], "folder/b.txt": [0.5, 0.5]}
    (tmp_path / "folder").mkdir()
    for name, point in points.items():
        (tmp_path / name).write_text("{} {}".format(*point))
    (tmp_path / "bad.txt").write_text("no point")
    arguments = [
        "predict",
        starter.out,
        "z.txt",
        "bad.txt",
        "=1+1.txt",
        "gone",
        "folder",
        "batch_size=3",
        "--out",
        "t.csv",
    ]
    Command(arguments, tmp_path).expect(2, "bad.txt: ValueError", "gone: there is no such file", "2 of the 6")
    rows = list(csv.DictReader(io.StringIO((tmp_path / "t.csv").read_text())))
    assert [row["input"] for row in rows] == ["z.txt", "bad.txt", "'=1+1.txt", "gone", "folder/a.txt", "folder/b.txt"]
    wanted = net(torch.tensor(list(points.values()))).softmax(1).max(1)
    good = [row for row in rows if not row["error"]]
    assert [int(row["spiral"]) for row in good] == wanted.indices.tolist()
    assert [float(row["probability"]) for row in good] == pytest.approx(wanted.values.tolist())
    Command(arguments, tmp_path).expect_error(2, "t.csv already exists")
    Command(["predict", starter.out, "z.txt", "size=1"], tmp_path).expect_error(2, "size: unknown key")


def test_the_table_replaces_no_input_and_no_part_of_the_run(starter, tmp_path):
    (tmp_path / "point.csv").write_text("0 1")
    for out, text in (("point.csv", "is an input"), (starter.out / "metrics.jsonl", "a part of the run")):
        Command(["predict", starter.out, "point.csv", "--out", out, "--overwrite"], tmp_path).expect_error(2, text)
    assert (tmp_path / "point.csv").read_text() == "0 1"


def test_a_submission_in_the_way_is_found_before_the_work(tmp_path):
    class Submits(Predictor):
        def final_files(self):
            return ["submission.h5"]

    (tmp_path / "submission.h5").touch()
    with pytest.raises(samestep.InputError, match="already exists"):
        Prediction(Submits(), [Input(tmp_path / "a", tmp_path / "a")], tmp_path, overwrite=False).rows()


def test_arrays_that_do_not_fit_spare_the_others_and_the_task_is_as_in_training(tmp_path):
    (tmp_path / "arrays.py").write_text(ARRAYS)
    run = make_run(tmp_path, "run", {"recipe": "arrays.py", "workers": 0, "ema": {"decay": 0.5}}).train()
    arrays = {"wide": np.ones(4, "f"), "good": np.ones(3, "f"), "double": np.ones(3), "text": np.array(["a"])}
    for name, array in arrays.items():
        np.save(tmp_path / name, array)
    inputs = [*(f"{name}.npy" for name in arrays), "x" * 300]
    Command(["predict", run.out, *inputs, "batch_size=4", "--out", "t.json"], tmp_path).expect(2, "4 of the 5")
    wide, good, double, text, _ = json.loads((tmp_path / "t.json").read_text())
    assert "shape (4,)" in wide["error"] and "float64" in double["error"] and "TypeError" in text["error"]
    average = sum(value.sum().item() for value in run.weights("ema").values())
    assert good == {"input": "good.npy", "average": pytest.approx(average), "done": 1}


def test_predict_without_input_takes_the_validation_set(starter, tmp_path):
    Command(["predict", starter.out, "--out", "all.json"], tmp_path).expect(0, "all.json")
    assert [row["input"] for row in json.loads((tmp_path / "all.json").read_text())] == [f"val/{n}" for n in range(512)]


def test_text_stays_text_in_a_spreadsheet():
    texts = ["=cmd()", "+1", "-x", "@a", " =1", "\t=1", 'a",=1', "a;=1", "bad \udcff name"]
    rows = list(csv.reader(io.StringIO(as_csv([{"=name": text, "number": -1.5} for text in texts]))))
    assert rows[0] == ["'=name", "number"] and {row[1] for row in rows[1:]} == {"-1.5"}
    assert [row[0] for row in rows[1:]] == [*(f"'{text}" for text in texts[:6]), *texts[6:8], "bad \\udcff name"]


def test_inputs_never_share_their_outputs(tmp_path):
    inputs = [Input(tmp_path, tmp_path / name) for name in ("a", "A", "a-2", "a", "b")]
    _tell_apart(inputs)
    assert [item.stem.name for item in inputs] == ["a", "A-3", "a-2", "a-4", "b"]


def test_exports_load_without_samestep(starter, net, tmp_path):
    Command(["export", starter.out, "module=net", "--out", "net.pth"], tmp_path).expect(0, "net.pth")
    torch.testing.assert_close(torch.load(tmp_path / "net.pth", weights_only=True), net.state_dict(), rtol=0, atol=0)
    Command(["export", starter.out, "--out", "net.pth"], tmp_path).expect_error(2, "already exists")
    own = starter.out / "model.safetensors"
    Command(["export", starter.out, "--out", own, "--overwrite"], tmp_path).expect_error(
        2, "would replace a part of the run"
    )
    Command(["export", starter.out, "--out", "net.onnx"], tmp_path).expect(0)
    points = torch.randn(5, 2)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"input": points.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), net(points), rtol=1e-4, atol=1e-4)


def test_blend(unbroken, starter, tmp_path):
    a, b = unbroken(NOISY), unbroken(NOISY, seed=1)
    Command(["export", a.out, "--blend", b.out, "--alpha", 0.25, "--out", "mix.safetensors"], tmp_path).expect(0)
    mixed = safetensors.torch.load_file(tmp_path / "mix.safetensors")
    for key in ("net.0.weight", "net.1.running_var"):
        torch.testing.assert_close(mixed[key], 0.75 * a.weights()[key] + 0.25 * b.weights()[key])
    Command(["export", a.out, "--blend", starter.out, "--out", "no.pth"], tmp_path).expect_error(
        2, "not hold the same network"
    )


def test_diff(unbroken, new_run, tmp_path):
    one, three = unbroken(NOISY, bitwise=True), unbroken(NOISY, nproc=3, bitwise=True)
    Command(["diff", one.out, three.out], tmp_path).expect(0, "The runs are equal")
    other = new_run(NOISY, bitwise=True).train("--stop-at", 7, status=75)
    Command(["diff", one.out, other.out], tmp_path).expect(1, "part at step 8: only A has a val line")
    other.train("optimizer.lr=0.5", "--accept-changes")
    (other.out / "config.yaml").write_text((other.out / "config.yaml").read_text().replace("noisy.py", "gone.py"))
    output = (
        Command(["diff", one.out, other.out], tmp_path)
        .expect(1, "optimizer.lr: 0.01 -> 0.5", "part at step 8 (val)")
        .output
    )
    mine, theirs = one.weights(), other.weights()
    gaps = {
        k: (v - theirs[k]).norm() / max(v.norm(), theirs[k].norm()) for k, v in mine.items() if "net" in k and v.dim()
    }
    assert f"these the most:\n  {max(gaps, key=gaps.get)}:" in output


def test_the_range_test_finds_the_limit_of_gradient_descent(new_run, tmp_path):
    """On ½·10·w², plain descent converges below a rate of 0.2, and is done in one step at 0.1."""
    (tmp_path / "bowl.py").write_text(
        "import samestep, torch\n"
        "class Bowl(samestep.Task):\n"
        "    def loss(self, batch): return 5 * self.w.square().sum()\n"
        "def build():\n"
        "    task = Bowl(); task.w = torch.nn.Parameter(torch.ones(1)); return samestep.Job(task, torch.zeros(64))\n"
    )
    run = new_run({"recipe": "bowl.py:build", "optimizer": "sgd", "micro_batch_size": 16})
    output = Command(["lr-find", run.config, "--steps", 40, "--nproc", 2], tmp_path).expect(0, "lr-find.svg").output
    assert 0.002 < float(output.partition("Try optimizer.lr=")[2].split()[0]) < 0.1
    assert ElementTree.parse(tmp_path / "lr-find.svg").find(".//{*}polyline") is not None
    Command(["lr-find", run.config], tmp_path).expect_error(2, "already exists")


def test_the_range_test_follows_phases_that_take_turns():
    module = nn.Identity()
    phases = [samestep.Phase("a", module, print, every=2), samestep.Phase("b", module, print, after=1)]
    both, one = _Losses(phases, None), _Losses(phases, "a")
    for step in range(5):
        line = {"a/lr": step // 2 * 2, "a/loss": None if step % 2 else 10, "b/lr": step, "b/loss": step or None}
        for losses in (both, one):
            losses.add(step, line)
    assert (both.rates, both.values) == ([0, 1, 2, 3, 4], [11, 11, 12, 13, 14])
    assert (one.rates, one.values, one.misses) == ([0, 2, 4], [10, 10, 10], 0)
