"""`checkpoint.weights: trainable`, against the same run with whole files; and the average of frozen weights."""

import copy
import json
import shutil

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import samestep
from harness import TASKS, Command, Run, assert_same_bits, make_run
from samestep.checkpoint.base import hash_tensor
from tasks import adapted

CONFIG = {
    "steps": 6,
    "batch_size": 18,
    "micro_batch_size": 4,
    "workers": 0,
    "device": "cpu",
    "bitwise": True,
    "optimizer": {"lr": 0.01},
    "ema": {"decay": 0.8},
    "eval": {"every": 2, "monitor": "loss"},
}
TRAINABLE = {"checkpoint": {"weights": "trainable"}}
CHANGED = {"thawed.weight", "teacher.weight", "teacher.bias"}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    file = tmp_path_factory.mktemp("base") / "base.safetensors"
    safetensors.torch.save_file({"loaded.weight": adapted.samples(32) / 6}, file)
    return CONFIG | {"recipe": f"{TASKS / 'adapted.py'}:build", "init_from": str(file)}


@pytest.fixture(scope="module")
def small(tmp_path_factory, config):
    run = make_run(tmp_path_factory.mktemp("small"), "run", config | TRAINABLE)
    return run.train("--stop-at", 1, nproc=3, status=75).train("--stop-at", 4, nproc=2, status=75).train()


def test_files_hold_what_has_changed_with_the_bits_of_a_whole_run(small, unbroken, config):
    whole = unbroken(config)
    assert whole.summary()["best"]["step"] == 2
    for name, changed in (("model", CHANGED), ("ema", CHANGED), ("best", {"teacher.weight"})):
        part, everything = small.weights(name), whole.weights(name)
        assert part.keys() == changed | {key for key in everything if key.startswith("adapter.")}
        torch.testing.assert_close(part, {key: everything[key] for key in part}, rtol=0, atol=0)
    assert small.metrics() == whole.metrics()
    assert_same_bits(small, unbroken(config | TRAINABLE))
    for run, features in ((small, ["base_left_out"]), (whole, [])):
        assert json.loads((run.checkpoints()[-1] / "manifest.json").read_text())["features"] == features
    assert (small.checkpoints()[-1] / "state.safetensors").stat().st_size < 600 * 32 * 4


def test_eval_predict_and_export_build_the_base_again(small, unbroken, config, tmp_path):
    whole = unbroken(config)
    for which, name in (("last", "model"), ("ema", "ema")):
        Command(["export", small.out, "--weights", which, "--out", f"{name}.pth"], tmp_path).expect(0)
        torch.testing.assert_close(torch.load(tmp_path / f"{name}.pth"), whole.weights(name), rtol=0, atol=0)
    output = Command(["eval", small.out, "--nproc", 2], tmp_path).expect(0).output
    assert json.loads(output[output.index("{") :])["loss"] == whole.summary()["val"]["loss"]
    for run, file in ((small, "small.csv"), (whole, "whole.csv")):
        Command(["predict", run.out, "--out", file], tmp_path).expect(0)
    assert (tmp_path / "small.csv").read_text() == (tmp_path / "whole.csv").read_text()


@pytest.mark.parametrize("command", ["train", "eval", "export"])
def test_another_base_is_refused_and_nothing_is_lost(small, tmp_path, command):
    out = shutil.copytree(small.out, tmp_path / "run")
    arguments = [small.config, "steps=8", "--out", out] if command == "train" else [out]
    Command([command, *arguments], tmp_path, {"OTHER_BASE": 1}).expect_error(2, "another one", "differ: built.bias")
    assert Run(out).saved_steps() == small.saved_steps() and Run(out).summary() == small.summary()


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["optimizer", "full"])
def test_under_sharding(new_run, sharding, config):
    config = config | {"recipe": "plain.py:build", "bitwise": False}
    run = new_run(config | TRAINABLE, sharding=sharding)
    (run.out.parent / "plain.py").write_text(
        f"import sys; sys.path.append({str(TASKS)!r}); import adapted\n"
        "del adapted.Adapted.before_step, adapted.Adapted.after_update\nbuild = adapted.build"
    )
    run.train("--stop-at", 3, nproc=2, status=75).train(nproc=3)
    whole = new_run(config, "whole").train()
    assert run.summary()["val"]["loss"] == pytest.approx(whole.summary()["val"]["loss"], rel=1e-3)
    for name in ("model", "ema", "best"):
        assert run.weights(name).keys() == {key for key in whole.weights() if key.startswith("adapter.")}


def fit(out, config, stop_at=None, seed=0):
    torch.manual_seed(seed)
    job = adapted.build()
    samestep.Trainer(job, CONFIG | config, out).fit(stop_at=stop_at)
    return job.task


def test_the_setting_and_init_from_are_fixed_at_the_first_start(tmp_path, config):
    file = shutil.copy(config["init_from"], tmp_path / "base.safetensors")
    first = fit(tmp_path / "a", TRAINABLE | {"init_from": str(file)}, 1)
    assert torch.equal(fit(tmp_path / "a", {}, 2).loaded.weight, first.loaded.weight)
    assert "loaded.weight" not in Run(tmp_path / "a").weights()
    with pytest.raises(samestep.InputError, match=r"checkpoint\.weights: this run began with 'trainable'"):
        fit(tmp_path / "a", {"checkpoint": {"weights": "all"}})
    moved = file.rename(tmp_path / "moved.safetensors")
    with pytest.raises(samestep.InputError, match=r"(?s)Cannot read the weights.*leave out.*init_from"):
        fit(tmp_path / "a", {})
    fit(tmp_path / "a", {"init_from": str(moved)})
    fit(tmp_path / "b", {}, 1)
    with pytest.raises(samestep.InputError, match="began with 'all'"):
        fit(tmp_path / "b", TRAINABLE)


def test_a_new_run_starts_from_one_without_its_base(tmp_path, capsys):
    trained = fit(tmp_path / "a", TRAINABLE)
    config = {"init_from": {"path": str(tmp_path / "a"), "strict": True}}
    torch.testing.assert_close(fit(tmp_path / "b", config, 0).state_dict(), trained.state_dict(), rtol=0, atol=0)
    other = fit(tmp_path / "c", {"init_from": str(tmp_path / "a")}, 0, seed=1)
    assert "was trained on another base" in capsys.readouterr().err
    assert torch.equal(other.adapter[1].weight, trained.adapter[1].weight)


def test_a_large_frozen_model_is_told_what_it_would_save(tmp_path, capsys):
    task = adapted.Adapted()
    task.large = nn.Parameter(torch.zeros(13 * 10**6), requires_grad=False)
    samestep.Trainer(samestep.Job(task, adapted.samples(40)), {"steps": 1, "workers": 0}, tmp_path).fit(stop_at=0)
    assert "52.0 of the 52.0 MB in each model file are frozen" in capsys.readouterr().out
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("stops", [(None,), (1, 2, 4, 5, None)])
def test_the_average_shares_a_frozen_weight_until_it_changes(tmp_path, stops):
    expected = None
    for stop_at in stops:
        torch.manual_seed(0)
        task = adapted.Adapted()
        job = samestep.Job(task, adapted.samples(40), adapted.samples(9))
        steps = samestep.Trainer(job, CONFIG, tmp_path).steps(stop_at=stop_at)
        expected = expected or {name: copy.deepcopy(value.detach()) for name, value in task.named_parameters()}
        for _ in steps:
            for name, value in task.named_parameters():
                expected[name].lerp_(value.detach(), 1 - 0.8)
    torch.testing.assert_close(dict(task.ema.named_parameters()), expected, rtol=0, atol=0)
    copies = {name for name, value in task.ema.named_parameters() if value is not task.get_parameter(name)}
    assert copies == CHANGED | {name for name in expected if name.startswith("adapter.")}


@given(st.lists(st.integers(0, 3), max_size=4), st.sampled_from([torch.bfloat16, torch.int8, torch.complex64]))
def test_a_hash_follows_the_type_shape_and_values_but_not_the_layout(shape, dtype):
    tensor = torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype)
    axes = list(reversed(range(len(shape))))
    assert hash_tensor(tensor.permute(axes).contiguous().permute(axes)) == hash_tensor(tensor)
    assert hash_tensor(tensor) not in (hash_tensor(tensor[None]), hash_tensor(tensor.to(torch.complex128)))
    assert (hash_tensor(tensor + 1) == hash_tensor(tensor)) == (tensor.numel() == 0)
