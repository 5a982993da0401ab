"""P3: a resumed run equals an unbroken one."""

import json
import os
import shutil
import signal
import sys

import pytest
import safetensors.torch
import timm.optim
import torch

import samestep
from harness import EXECUTE, GAN, NOISY, ROOT, TASKS, Command, Run, assert_close, assert_same_bits
from samestep.data.order import DataOrder
from samestep.processes import STOP_SIGNALS

sys.path.insert(0, str(TASKS))
import noisy

BOTH = pytest.mark.parametrize("config", [NOISY, GAN], ids=["classifier", "gan"])


@pytest.mark.quick_cases(1)
@BOTH
def test_a_bitwise_run_moves_from_3_to_1_to_2_processes(config, new_run, unbroken):
    run = new_run(config, bitwise=True)
    run.start("--stop-at", 2, nproc=3).expect(75, "Stopped at step 2")
    assert (run.summary()["status"], run.summary()["step"]) == ("interrupted", 2)
    run.start("--stop-at", 7, "workers=1").expect(75, "Resuming from step 2")
    assert_same_bits(run.train(nproc=2), unbroken(config, bitwise=True))
    assert run.summary()["best"] == unbroken(config, bitwise=True).summary()["best"]


@pytest.mark.quick_cases(1)
@BOTH
def test_a_default_run_survives_sigterm_sigkill_and_a_truncated_checkpoint(config, new_run, unbroken):
    run = new_run(config, checkpoint={"every": 2})
    run.start(nproc=3, env={"FAULT": "loss:2:1:SIGTERM"}).expect(75)
    run.start(nproc=3, env={"FAULT": "loss:10:0:SIGKILL"}).expect(1)
    for unfinished in set((run.out / "checkpoints").iterdir()) - set(run.checkpoints()):
        shutil.rmtree(unfinished)  # a save that the kill cut just before its rename would be taken up
    newest = run.checkpoints()[-1]
    os.truncate(newest / "optimizers.safetensors", 100)
    run.start(nproc=3).expect(0, f"Passing over the damaged checkpoint {newest}")
    assert_same_bits(run, unbroken(config, nproc=3))


def test_the_loss_scale_is_resumed(new_run, unbroken):
    env = {"NAN_GRADIENT_STEPS": "1,2", "NAN_RANK": 0}
    run = new_run(NOISY, bitwise=True, precision="fp16").train("--stop-at", 5, status=75, env=env).train()
    assert_same_bits(run, unbroken(NOISY, bitwise=True, precision="fp16", env=env))
    assert run.metrics("train")[-1]["loss_scale"] <= 65536 / 4 and not run.events("skipped_step")


def test_resuming_reads_no_earlier_sample(new_run, tmp_path):
    run = new_run(NOISY).train("--stop-at", 7, status=75)
    run.train(env={"READ_LOG": tmp_path / "read.txt"})
    order = DataOrder(95, [18], seed=0)
    assert list(map(int, (tmp_path / "read.txt").read_text().split())) == [
        i for s in range(7, 12) for i in order.batch(s)
    ]


def test_a_finished_run_is_left_alone(new_run):
    def contents():
        return {path: path.read_bytes() for path in run.out.rglob("*.*") if path.name != ".lock"}

    run = new_run(NOISY).train()
    before = contents()
    run.start(nproc=2).expect(0, "already finished")
    assert contents() == before
    shutil.rmtree(run.out / "checkpoints")
    before = contents()
    run.start().expect(0, "already finished")
    run.start("steps=20").expect_error(2, "checkpoints are gone")
    assert contents() == before


def test_the_saved_config_reproduces_the_run(new_run, unbroken, tmp_path):
    reference = unbroken(GAN, bitwise=True)
    assert_same_bits(Run(tmp_path / "again", reference.out / "config.yaml").train(), reference)
    assert (tmp_path / "again" / "config.yaml").read_text() == (reference.out / "config.yaml").read_text()


def test_harmless_changes_just_apply(new_run, unbroken, tmp_path):
    for folder in ("old", "new"):
        shutil.copytree(TASKS, tmp_path / folder / "code")
    run = new_run(NOISY, bitwise=True, recipe="old/code/noisy.py:build", options={"data": "old"})
    run.train("--stop-at", 5, status=75)
    shutil.rmtree(tmp_path / "old")
    changes = ["recipe=new/code/noisy.py:build", "options.data=new", "workers=1", "bad_samples=skip", "time_limit=1h"]
    run.start(*changes, "checkpoint.every=2", "log.every=1", "eval.every=6").expect(0, "workers: 0 -> 1")
    assert (run.out / "model.safetensors").read_bytes() == (
        unbroken(NOISY, bitwise=True).out / "model.safetensors"
    ).read_bytes()
    assert [line["step"] for line in run.metrics("train")] == [3, *range(6, 13)]


def test_a_bitwise_run_keeps_its_threads_and_micro_batches(new_run):
    run = new_run({**NOISY, "micro_batch_size": None}, bitwise=True)
    run.train("threads=2", "micro_batch_size=6", "--stop-at", 2, status=75)
    run.start("threads=1").expect_error(2, "threads: 2 -> 1")
    run.start().expect(0, "2 thread(s)", "3 micro-batch(es)")


def test_other_changes_are_refused_unless_accepted(new_run):
    run = new_run(NOISY).train("--stop-at", 5, status=75)
    before = {name: (run.out / name).read_bytes() for name in ("config.yaml", "summary.json", "metrics.jsonl")}
    changes = ("optimizer.lr=0.5", "batch_size=10", "steps=8")
    listed = (
        "optimizer.lr: 0.01 -> 0.5",
        "batch_size: 18 -> 10",
        "length in steps: 12 -> 8",
        "training samples: 95 -> 90",
    )
    run.start(*changes, nproc=2, env={"TRAIN_LENGTH": 90}).expect_error(2, *listed, "--accept-changes")
    run.start("steps=4", "--accept-changes").expect_error(2, "at step 5, past its new length")
    run.start("options.width=3", "--accept-changes").expect_error(2, "does not fit the task", "net.0.weight")
    assert before == {name: (run.out / name).read_bytes() for name in before}
    run.train(*changes, "schedule=constant", "--accept-changes", env={"TRAIN_LENGTH": 90})
    (event,) = run.events("changed_settings")
    assert {"key": "optimizer.lr", "old": 0.01, "new": 0.5, "alters_steps": True} in event["changes"]
    assert (run.metrics("train")[-1]["lr"], run.summary()["step"]) == (0.5, 8)


def test_a_longer_run_extends(new_run, unbroken):
    run = new_run(NOISY, schedule="constant").train("steps=5")
    run.start().expect(0, "extended from 5 to 12 steps", "does not depend on the length")
    assert (run.out / "ema.safetensors").read_bytes() == (
        unbroken(NOISY, schedule="constant").out / "ema.safetensors"
    ).read_bytes()
    new_run(NOISY, "cosine").train("steps=5").start("epochs=2").expect(0, "schedule is stretched")


def test_the_optimizer_can_be_reset(new_run):
    run = new_run(NOISY).train("--stop-at", 5, status=75).train("--reset-optimizer")
    state = safetensors.torch.load_file(run.checkpoints()[-1] / "optimizers.safetensors")
    assert state["main/parameters/net.0.weight/step"] == 7


def test_a_newer_format_is_refused(new_run):
    run = new_run(NOISY, checkpoint={"every": 2}).train("--stop-at", 5, status=75)
    manifest = run.checkpoints()[-1] / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format_version": 3}))
    run.start().expect_error(2, "checkpoint format 3", "Upgrade samestep")


@pytest.mark.parametrize("fixture", ["format-1", "format-2"])
def test_a_stored_run_resumes(fixture, tmp_path):
    """Never write these fixtures again: every later release must resume them as they are. The second is in parts."""
    for folder in ("format-1", fixture):  # they have one task and one result
        shutil.rmtree(tmp_path / "stored" / "run", ignore_errors=True)
        shutil.copytree(ROOT / "tests" / "fixtures" / folder, tmp_path / "stored", dirs_exist_ok=True)
    run = Run(tmp_path / "stored" / "run", tmp_path / "stored" / "config.yaml")
    run.start(nproc=2).expect(0, "Resuming from step 5")
    assert_close(run, Run(tmp_path / "stored" / "unbroken"))


def in_process(folder, **config):
    torch.manual_seed(0)
    return samestep.Trainer(noisy.build(), {**NOISY, "recipe": None, "device": "cpu", **config}, out=folder)


# Left out: those that need Apex, bitsandbytes or second derivatives, Kron, which compiles, and the cautious variants.
TIMM_OPTIMIZERS = timm.optim.list_optimizers(exclude_filters=["fused*", "bnb*", "adahessian", "kron*", "c?*"])


@pytest.mark.quick_cases(20)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TIMM_OPTIMIZERS)
def test_every_optimizer_resumes_exactly(name, tmp_path):
    config = {"optimizer": {"name": name, "lr": 0.01}, "steps": 4, "micro_batch_size": 18, "eval": {"every": None}}
    in_process(tmp_path / "whole", **config).fit()
    in_process(tmp_path / "moved", **config).fit(stop_at=2)
    in_process(tmp_path / "moved", **config).fit()
    assert_same_bits(Run(tmp_path / "moved"), Run(tmp_path / "whole"))


def test_python_gives_the_command_s_result_and_steps_can_be_left(tmp_path, unbroken):
    handlers = list(map(signal.getsignal, STOP_SIGNALS))  # in the background, SIGINT is ignored from the start
    trainer = in_process(tmp_path, bitwise=True)
    for step in trainer.steps():
        assert signal.getsignal(signal.SIGINT) not in handlers
        torch.rand(3)
        if step == 2:
            assert trainer.evaluate()["samples"] == 30
        if step == 5:
            break
    assert (Run(tmp_path).summary()["status"], Run(tmp_path).saved_steps()) == ("interrupted", [5])
    assert trainer.fit(stop_at=7)["step"] == 7
    assert list(in_process(tmp_path, bitwise=True).steps()) == [8, 9, 10, 11, 12]
    assert_same_bits(Run(tmp_path), unbroken(NOISY, bitwise=True))
    assert in_process(tmp_path, bitwise=True).evaluate() == Run(tmp_path).summary()["val"]
    assert list(map(signal.getsignal, STOP_SIGNALS)) == handlers
    assert not torch.are_deterministic_algorithms_enabled()


def test_two_trainers_can_take_turns(tmp_path, unbroken):
    first, second = in_process(tmp_path / "first", bitwise=True), in_process(tmp_path / "second", bitwise=True)
    assert len(list(zip(first.steps(), second.steps(), strict=True))) == 12
    assert_same_bits(Run(tmp_path / "second"), unbroken(NOISY, bitwise=True))
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_script_that_is_signalled_exits_75(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        f"import sys\nsys.path.insert(0, {str(TASKS)!r})\nimport noisy, samestep\n"
        "samestep.Trainer(noisy.build(), {'steps': 9}, out='run').fit()\nprint('trained')\n"
    )
    command = Command([], tmp_path, {"FAULT": "loss:3:*:SIGTERM"}, script).expect(75, "Stopped at step 4 by SIGTERM")
    assert "trained" not in command.output


@pytest.mark.slow
def test_an_iterator_left_open_is_saved_at_exit(tmp_path):
    code = (
        f"import sys; sys.path.insert(0, {str(TASKS)!r}); import noisy, samestep\n"
        "steps = samestep.Trainer(noisy.build(), {'steps': 9, 'workers': 1}, out='run').steps(); next(steps)"
    )
    Command([sys.executable, "-c", code], tmp_path, script=EXECUTE).expect(0, "Stopped at step 1")


class TestInitFrom:
    def test_a_run_gives_its_weights_alone(self, new_run, unbroken):
        source = unbroken(NOISY, bitwise=True)
        run = new_run(NOISY, init_from=str(source.out)).train("--stop-at", 0, status=75, nproc=2)
        for name in ("model", "ema"):
            assert run.weights(name)["net.0.weight"].equal(source.weights()["net.0.weight"])

    def test_a_pth_file_with_a_prefix_and_what_does_not_match(self, new_run, tmp_path):
        weights = {
            "backbone.0.weight": torch.ones(6, 2, 3, 3),
            "backbone.5.bias": torch.ones(9),
            "backbone.7.x": torch.ones(1),
        }
        torch.save({"epoch": 3, "state_dict": {f"module.{k}": v for k, v in weights.items()}}, tmp_path / "old.pth")
        run = new_run(NOISY, init_from={"path": "old.pth", "prefix": "backbone", "into": "net"})
        run.start("init_from.strict=true").expect_error(2, "does not fit the task exactly")
        run.start("init_from.prefix=nothing").expect_error(2, "no weight in", "backbone.0.weight")
        report = (
            "Loaded 1 tensors",
            "not in the file: net.0.bias",
            "not in the task: net.7.x",
            "another shape: net.5.bias",
        )
        run.start("--stop-at", 0).expect(75, *report)
        assert run.weights()["net.0.weight"].equal(weights["backbone.0.weight"])

    def test_nothing_is_unpickled(self, tmp_path):
        class Trap:
            def __reduce__(self):
                return os.mkdir, (str(tmp_path / "sprung"),)

        torch.save({"weight": torch.ones(1), "trap": Trap()}, tmp_path / "trap.pth")
        with pytest.raises(samestep.InputError, match=r"trap\.pth"):
            samestep.load_weights(tmp_path / "trap.pth")
        assert not (tmp_path / "sprung").exists()

    @pytest.mark.parametrize("name", ["weights.pth", "weights.safetensors"])
    @pytest.mark.parametrize("content", [b"", b"version https://git-lfs", b"PK\x03\x04 cut short", None])
    def test_a_bad_file_is_named(self, name, content, tmp_path):
        if content is not None:
            (tmp_path / name).write_bytes(content)
        with pytest.raises(samestep.InputError, match=name):
            samestep.load_weights(tmp_path / name)
