"""`samestep replay` meets the log, and names the samples and the layer."""

import json
import re
import shutil

import pytest
import torch

from harness import TASKS, Command, Run
from with_input import typed_into

SCALED, SPOILT = 17, 61
SPIKY = {
    "recipe": f"{TASKS / 'spiky.py'}:build",
    "steps": 16,
    "batch_size": 12,
    "micro_batch_size": 4,
    "bitwise": True,
    "workers": 0,
    "optimizer": {"name": "adamw", "lr": 0.003, "clip_norm": 1},
    "schedule": "cosine",
    "log": {"every": 4},
    "checkpoint": {"every": 7, "keep": 5},
}
TO_THE_BIT = "meets the run to the bit"


@pytest.fixture(scope="module")
def spiky():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(TASKS)
        import spiky

        return spiky


@pytest.fixture
def run(unbroken):
    return unbroken(SPIKY, nproc=3)


def replay(run, step, *arguments, env=None):
    return Command(["replay", run.out, "--step", step, *arguments], run.out.parent, env)


def suspects(command):
    return [int(index) for index in re.findall(r"^Suspect: sample (\d+)", command.output, re.MULTILINE)]


def contents(run):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in run.out.rglob("*")}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("kind", ["plain", "gan", "whole", "shards"])
def test_one_process_finds_the_samples_and_the_layer_of_a_run_on_three(kind, run, spiky, new_run, tmp_path):
    if kind == "shards":
        spiky.write_shards(tmp_path)
    if kind != "plain":
        run = new_run(SPIKY, options={"data": str(tmp_path)} if kind == "shards" else {"kind": kind}).train(nproc=3)
    phase = {"gan": "critic", "whole": "contrast"}.get(kind, "main")
    files = ("part-0.tar", "part-1.tar") if kind == "shards" else ("/data/17.bin", "/data/61.bin")
    before, spike = contents(run), max(run.metrics("train")[2:], key=lambda line: line["loss"])["step"]
    skipped = run.events("skipped_step")[-1]["step"]

    found = replay(run, spike).expect(0, TO_THE_BIT, "the checkpoint of step 7", f"phase '{phase}'", files[0])
    assert suspects(found) == [SCALED] and "Largest gradients: net.last" in found.output
    found = replay(run, skipped).expect(0, TO_THE_BIT, "the output of net.root (Root), from a finite input", files[1])
    assert suspects(found)[0] == SPOILT and f"Step {skipped}, phase '{phase}'" in found.output
    assert contents(run) == before


def test_the_figures_are_those_of_a_plain_pass_over_the_written_batch(new_run, spiky, tmp_path):
    run = new_run(SPIKY, options={"dropout": 0.0}, bitwise=False, steps=13, checkpoint={"every": 12}).train(nproc=2)
    command = replay(run, 13, "--nproc", 2, "--out", "batch.pt").expect(0, "meets the run")
    written, task = torch.load(tmp_path / "batch.pt", weights_only=True), spiky.Regression(dropout=0.0)
    task.load_state_dict(Run(run.checkpoints()[0]).weights())

    def plain(batch):
        task.zero_grad()
        (loss := task.loss(batch)).backward()
        return pytest.approx(
            [loss.item(), torch.nn.utils.get_total_norm(p.grad for p in task.parameters()).item()], rel=1e-3
        )

    def printed(table, first_cell):
        rows = command.output.partition(table)[2].partition("\n\n")[0].splitlines()
        return next([float(cell) for cell in row.split()[1:3]] for row in rows if row.split()[:1] == [str(first_cell)])

    assert SCALED in written["indices"] and len(written["micro_batches"]) == 3
    for position, micro in enumerate(written["micro_batches"]):
        assert printed("Its micro-batches", position) == plain(micro["batch"])
    for row, index in enumerate(written["indices"]):
        assert printed("Each sample", index) == plain(written["batch"][row : row + 1])
    replay(run, 13, "--out", "batch.pt").expect_error(2, "already exists")


def test_a_gradient_that_is_not_finite_is_traced_to_its_layer_and_its_line(new_run):
    run, env = new_run(SPIKY, steps=6, options={"norm": True}), {"SWITCH": 0}
    run.start(env=env).expect(0, f"samestep replay {run.out} --step 6")
    command = replay(run, 6, "--detect-anomaly", env=env)
    command.expect_error(1, "the run's beginning", TO_THE_BIT, "the gradient at the input of net.root", ".sqrt()")
    assert suspects(command) == [SPOILT]


def test_the_debugger_stops_in_the_users_code_on_the_rank_that_has_the_micro_batch(run, tmp_path):
    command = typed_into(
        ["replay", run.out, "--step", 11, "--pdb", "--nproc", 2], "p batch[:, 6].tolist()\nc\n", tmp_path
    )
    command.expect(0, "spiky.py", "loss()", "(Pdb, rank 1) [-1.0, 1.0, 1.0, 1.0]")
    command = typed_into(
        ["replay", run.out, "--step", 11, "--pdb", "--detect-anomaly"], "p switch.min()\nc\n", tmp_path
    )
    command.expect(1, "sqrt() gives NaN", "forward()", "tensor(-1.)")


def test_changed_data_is_told_with_the_place_where_the_two_part(run):
    command = replay(run, 16, env={"DATA_SCALE": 1.001})
    command.expect(1, f"part at the line of step 8: loss was {run.metrics('train')[1]['loss']}", "has changed since")
    replay(run, 12, env={"SWITCH": 1}).expect(1, "at step 11, where only the run skips", "still met at step 8")


def test_each_step_has_the_settings_that_it_had_then(new_run):
    run = new_run(SPIKY, steps=6, checkpoint={"keep": 1, "keep_before_skips": 0}).train()
    run.train("steps=16", "optimizer.lr=0.01", "--accept-changes", "--reset-optimizer", "--stop-at", 10, status=75)
    run.train("steps=20", "batch_size=8", "--accept-changes")
    assert run.saved_steps() == [20]
    replay(run, 12).expect(0, TO_THE_BIT, "in 4 logged lines", "the run's beginning")


def test_a_rate_that_follows_plateaus_is_followed_from_the_log(new_run):
    schedule = {"name": "plateau", "patience": 0, "threshold": 0.9}
    run = new_run(SPIKY, schedule=schedule, eval={"every": 3}, ema=True).train()
    assert len({line["lr"] for line in run.metrics("train")}) > 2
    replay(run, 14, "--exact").expect(0, TO_THE_BIT, "Step 14,")


def test_a_stream_goes_on_from_its_cursors(new_run):
    run = new_run(SPIKY, options={"source": "Stream"}, steps=10, log={"every": 1}).train()
    assert suspects(replay(run, 10).expect(0, TO_THE_BIT, "counted through the run")) == [96 + SCALED]


def test_a_data_set_that_makes_its_own_batches_is_cut_into_rows(new_run):
    run = new_run(SPIKY, options={"source": "Batched"}, steps=2).train()
    assert suspects(replay(run, 2).expect(0, "alone it has loss")) == [SCALED]


def test_the_step_in_which_a_run_failed_fails_again(new_run, tmp_path):
    run, fault = new_run(SPIKY), {"FAULT": "loss:9:*:raise"}
    run.train(env=fault, status=1)
    command = typed_into(["replay", run.out, "--step", 10, "--out", "b.pt", "--pdb"], "p action\nc\n", tmp_path, fault)
    command.expect(1, TO_THE_BIT, "a fault in the user's code", "(Pdb) 'raise'")
    assert len(torch.load(tmp_path / "b.pt", weights_only=True)["micro_batches"]) == 3
    replay(run, 10).expect(0, "does not fail here")
    replay(run, 11).expect_error(2, "only as far as step 9")


def test_what_is_beyond_the_run_or_gone_gets_status_2(run, new_run, spiky, tmp_path):
    replay(run, 17).expect_error(2, "only as far as step 16")
    replay(run, 16, "--phase", "mian").expect_error(2, "Did you mean 'main'")
    replay(run, 16, "--nproc", 2, env={"UNREADABLE": SCALED}).expect(2, "is gone", "/data/17.bin")

    for name in ("spiky.py", "faults.py"):
        shutil.copy(TASKS / name, tmp_path)
    shutil.copy(run.out / "model.safetensors", tmp_path)
    (data := tmp_path / "data").mkdir()
    spiky.write_shards(data)
    own = {"recipe": "spiky.py:build", "init_from": "model.safetensors", "options": {"data": str(data)}, "steps": 2}
    other = new_run(SPIKY, **own).train()
    for gone in (tmp_path / "model.safetensors", data, tmp_path / "spiky.py"):
        gone.rename(tmp_path / f"once-{gone.name}")
        replay(other, 2).expect_error(2, str(gone))


def test_another_kind_of_device_is_named(run, tmp_path):
    copy = Run(shutil.copytree(run.out, tmp_path / "copy"))
    events = [json.loads(line) for line in (copy.out / "events.jsonl").read_text().splitlines()]
    events[0]["hardware"]["device"] = "cuda"
    (copy.out / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    replay(copy, 8, env={"DATA_SCALE": 2}).expect(0, "The run was on cuda", "dropout")


def test_a_live_run_is_left_to_go_on(run, new_run):
    live = new_run(SPIKY)
    training = live.start(env={"FAULT": "loss:13:*:pause", "FAULT_ONCE": "once"})
    training.wait_for((paused := live.out.parent / "paused").exists)
    replay(live, 11).expect(0, TO_THE_BIT)
    paused.unlink()
    training.expect(0)
    assert live.metrics() == run.metrics()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "gan", "whole"])
@pytest.mark.parametrize(
    "settings",
    [
        {"sharding": "full"},
        {"sharding": "optimizer", "bitwise": False},
        {"precision": "fp16", "bitwise": False},
        {"activation_checkpointing": "net", "workers": 1},
    ],
    ids=str,
)
def test_under_other_settings(kind, settings, new_run):
    run = new_run(SPIKY, options={"kind": kind}, **settings).train(nproc=2)
    found = replay(run, 11, "--nproc", 2).expect(0, "meets the run", "the output of net.root")
    assert suspects(found) == [SPOILT]
    assert suspects(replay(run, 13, "--nproc", 2).expect(0, "meets the run")) == [SCALED]


def test_a_run_of_the_release_is_replayed_from_its_beginning(tmp_path):
    stored = shutil.copytree(TASKS.parent / "fixtures" / "format-1", tmp_path / "stored")
    replay(Run(stored / "run"), 3, f"recipe={stored}/task.py:build").expect(0, "meets the run", "the run's beginning")
