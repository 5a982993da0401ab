"""Less usual ways in which a run could lose work, or go wrong in silence."""

import sys

import pytest
import torch
from torch import nn

import samestep
from harness import NOISY, TASKS, Command, Run, assert_close, free_port

sys.path.insert(0, str(TASKS))
import ordinary


class Plain(ordinary.Case):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))


def trainer(task, folder, train=True, **config):
    job = samestep.Job(task, ordinary.data() if train else None, ordinary.data())
    return samestep.Trainer(job, {"steps": 20, "batch_size": 8, "workers": 0, **config}, out=folder)


def test_a_save_that_falls_on_a_skipped_update_is_made_up(tmp_path):
    class Stumbling(Plain):
        def phases(self):
            return [
                samestep.Phase("early", self.net[0], self.stumble, before=3),
                samestep.Phase("main", self.net, self.loss),
            ]

        def stumble(self, batch):
            return self.loss(batch) * (float("nan") if self.step == 3 else 1)

    trainer(Stumbling(), tmp_path, checkpoint={"every": 8, "keep": 9}).fit()
    assert Run(tmp_path).saved_steps() == [13, 16, 20]


def test_a_retry_never_starts_from_half_trained_weights(tmp_path):
    class Failing(Plain):
        def before_step(self):
            assert self.step < 3

    again = trainer(Failing(), tmp_path)
    with pytest.raises(AssertionError):
        again.fit()
    with pytest.raises(samestep.InputError, match="Build the job again"):
        again.fit()


def test_a_fault_in_the_last_evaluation_keeps_the_training(tmp_path):
    class Wrong(Plain):
        def evaluate(self, batch):
            return {"parts": samestep.Collect({"x": batch[0]})}

    with pytest.raises(samestep.RunError, match="takes a tensor or a list"):
        trainer(Wrong(), tmp_path, eval={"every": None}).fit()
    assert list(trainer(Plain(), tmp_path).steps()) == [] and Run(tmp_path).summary()["status"] == "finished"


def test_a_task_s_own_names_are_not_overwritten(tmp_path):
    task = Plain()
    task.total_steps = 1000
    trainer(task, tmp_path / "own").fit()
    trainer(other := Plain(), tmp_path / "other").fit()
    assert (task.total_steps, other.total_steps) == (1000, 20)
    for name, value in (("ema", 0.99), ("step", print), ("ema", nn.Identity())):
        setattr(task := Plain(), name, value)
        with pytest.raises(samestep.InputError, match=f"self.{name}"):
            trainer(task, tmp_path)


def test_a_frozen_group_ends_with_its_trainer(tmp_path):
    task = Plain()
    start = task.net[0].weight.clone()
    trainer(task, tmp_path / "head", optimizer={"groups": [{"match": "net.0", "frozen": True}]}).fit()
    assert task.net[0].weight.equal(start)
    trainer(task, tmp_path / "all").fit()
    assert not task.net[0].weight.equal(start)


def test_the_average_copies_extra_state(unbroken):
    run = unbroken(NOISY, bitwise=True)
    assert (
        run.weights("ema")["_extra_state"] == run.weights()["_extra_state"]
        and run.weights()["_extra_state"]["steps"] == 12
    )


def test_layers_that_would_go_wrong_are_refused(tmp_path):
    task = Plain()
    task.words = nn.Embedding(3, 3, max_norm=1)
    with pytest.raises(samestep.InputError, match="'words' has max_norm"):
        trainer(task, tmp_path, micro_batch_size=4).fit()
    with pytest.raises(samestep.InputError, match="16-bit weights"):
        trainer(Plain().bfloat16(), tmp_path, ema=True).fit()


def test_scores_are_not_reused_for_other_weights(tmp_path):
    for name in ("a", "b"):
        torch.save(Plain().state_dict(), tmp_path / f"{name}.pth")
    trainer(Plain(), tmp_path / "run", train=False, init_from=tmp_path / "a.pth").fit()
    with pytest.raises(samestep.InputError, match="other weights"):
        trainer(Plain(), tmp_path / "run", train=False, init_from=tmp_path / "b.pth").fit()


def test_a_buffer_that_overflows_skips_the_update(tmp_path):
    class Huge(Plain):
        def forward(self, inputs, tokens):
            return self.net(inputs * (1e30 if self.step == 2 else 1))

    trainer(task := Huge(), tmp_path / "once").fit()
    assert task.net[1].running_var.isfinite().all() and len(Run(tmp_path / "once").events("skipped_step")) == 1


def test_a_run_without_any_update_is_no_success(new_run):
    new_run(NOISY, steps=3).start(nproc=2, env={"NAN_LOSS_STEPS": "0,1,2"}).expect_error(1, "Every update")


def test_the_default_evaluation_takes_a_gradient_penalty(tmp_path):
    class Penalised(Plain):
        def loss(self, batch):
            (slope,) = torch.autograd.grad(self.net[0](batch[0].requires_grad_()).sum(), batch[0], create_graph=True)
            return {"loss": slope.square().mean(), "one": torch.ones(1)}

    scores = trainer(task := Penalised(), tmp_path).fit()["val"]
    assert scores == pytest.approx({"samples": 40, "one": 1, "loss": task.net[0].weight.sum(0).square().mean().item()})


def test_an_unreadable_validation_batch_under_full_sharding(new_run, unbroken):
    settings, env = {"options": {"double": True}, "bad_samples": "skip", "steps": 2}, {"UNREADABLE_VAL": "28,29"}
    assert_close(
        new_run(NOISY, sharding="full", **settings).train(nproc=2, env=env), unbroken(NOISY, env=env, **settings)
    )


@pytest.mark.parametrize(("body", "statuses"), [("time.sleep(4 * rank); break", [0, 0]), ("assert rank == 0", [1, 1])])
def test_ranks_that_leave_steps_apart(body, statuses, tmp_path):
    (tmp_path / "train.py").write_text(
        f"import os, sys, time\nsys.path.insert(0, {str(TASKS)!r})\nimport noisy, samestep\n"
        "rank, config = int(os.environ['RANK']), {'steps': 9, 'micro_batch_size': 8}\n"
        f"for step in samestep.Trainer(noisy.build(), config, out='run').steps():\n    {body}\n"
    )
    place = {"WORLD_SIZE": 2, "MASTER_PORT": free_port()}
    commands = [Command([], tmp_path, {**place, "RANK": rank}, tmp_path / "train.py") for rank in range(2)]
    assert [command.status for command in commands] == statuses
    assert Run(tmp_path / "run").saved_steps() == ([1] if statuses == [0, 0] else [])
