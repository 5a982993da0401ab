"""Sharding, shared batch norm, activation checkpointing and compilation."""

import pytest
import timm.optim
import torch

import samestep
from harness import GAN, NOISY, TASKS, assert_close, assert_same_bits
from samestep.optim.lars import Lars

BLOCKS = {
    **NOISY,
    "recipe": f"{TASKS / 'blocks.py'}:build",
    "steps": 6,
    "batch_size": 10,
    "micro_batch_size": 2,
    "optimizer": {"name": "adamw", "lr": 0.01, "clip_norm": 0.3, "decay_norms_and_biases": False},
    "eval": {"every": 2, "monitor": "loss", "batch_size": 4, "weights": "ema"},
    "sharding_units": ["blocks"],
}


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("sharding", ["optimizer", "full"])
@pytest.mark.parametrize(("nproc", "optimizer"), [(2, "adamw"), (3, "lamb"), (3, "lars"), (2, "sgd")])
def test_sharding_agrees_with_the_unsharded_run(sharding, nproc, optimizer, new_run, unbroken):
    settings = {**BLOCKS["optimizer"], "name": optimizer, "weight_decay": 0.1, "clip_norm": 1.2}
    reference = unbroken(BLOCKS, optimizer=settings)
    assert max(line["grad_norm"] for line in reference.metrics("train")) > 1.2
    assert_close(new_run(BLOCKS, optimizer=settings, sharding=sharding).train(nproc=nproc), reference)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("optimizer", ["adamw", "lamb"])
def test_a_run_moves_between_all_modes(optimizer, new_run, unbroken):
    settings = {**BLOCKS["optimizer"], "name": optimizer}
    run = new_run(BLOCKS, optimizer=settings)
    for step, (sharding, nproc) in enumerate(
        [("full", 2), ("optimizer", 3), ("full", 3), ("none", 1), ("optimizer", 2)], 1
    ):
        run.train(f"sharding={sharding}", "--stop-at", step, nproc=nproc, status=75)
    assert_close(run.train(nproc=2), unbroken(BLOCKS, optimizer=settings))


@pytest.mark.slow
def test_a_sharded_gan_with_an_idle_process(new_run, unbroken):
    settings = {"options": {"double": True}, "micro_batch_size": 9}
    run = new_run(GAN, sharding="full", sharding_units=["generator", "critic"], **settings).train(nproc=3)
    assert_close(run, unbroken(GAN, **settings))


def test_a_sharded_optimizer_keeps_the_same_bits(new_run, unbroken):
    assert_same_bits(new_run(NOISY, bitwise=True, sharding="optimizer").train(nproc=3), unbroken(NOISY, bitwise=True))


# No shard ends where a vector of the CPU does.
SINGLE = {**BLOCKS, "bitwise": True, "options": {"double": False, "width": 37}}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("optimizer", "nproc", "group"),
    [("adamw", 2, None), ("adamw", 3, None), ("sgd", 3, None), ("lamb", 2, None), ("adamw", 4, 2)],
)
def test_full_sharding_has_the_bits_of_one_unsharded_process(optimizer, nproc, group, new_run, unbroken):
    settings = {**BLOCKS["optimizer"], "name": optimizer, "weight_decay": 0.1}
    settings |= {"momentum": 0.9} if optimizer == "sgd" else {}
    reference = unbroken(SINGLE, optimizer=settings)
    assert min(line["grad_norm"] for line in reference.metrics("train")) > settings["clip_norm"]
    run = new_run(SINGLE, optimizer=settings, sharding="full", sharding_group=group)
    assert "depend on the process count" not in run.start(nproc=nproc).expect(0).output
    assert_same_bits(run, reference)


@pytest.mark.slow
def test_phases_and_a_resume_keep_the_bits_under_full_sharding(new_run, unbroken):
    run = new_run(GAN, bitwise=True, sharding="full", sharding_units=["generator", "critic"])
    run.train("--stop-at", 5, nproc=3, status=75).train(nproc=2)
    assert_same_bits(run, unbroken(GAN, bitwise=True))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("sharding", ["optimizer", "full"])
def test_groups_of_shards_are_replicas_of_each_other(sharding, new_run, unbroken):
    run = new_run(BLOCKS, sharding=sharding, sharding_group=2)
    run.train("--stop-at", 3, nproc=4, status=75)
    run.start(nproc=3).expect_error(2, "sharding_group", "cannot form groups of 2")
    assert_close(run.train(nproc=1), unbroken(BLOCKS))


@pytest.mark.parametrize("units", [["blocks"], []])
def test_micro_batches_that_use_different_parameters_get_an_error(units, new_run):
    run = new_run(BLOCKS, sharding="full", sharding_units=units, options={"routing": True}, eval={"every": None})
    run.start(nproc=2).expect_error(1, "must use the same parameters", "sharding: optimizer")


def test_failures_under_full_sharding_do_not_hang(new_run):
    run = new_run(NOISY, sharding="full", checkpoint={"every": 2})
    run.start(nproc=2, env={"FAULT": "loss:1:1:raise"}).expect(1, "ZeroDivisionError")
    run.start(nproc=2, env={"UNREADABLE_VAL": 29}).expect(1, "sample 29")
    assert run.saved_steps() == [2, 4]  # the training before the failed evaluation is kept
    (run.out / "checkpoints" / "step-00000006.partial").touch()
    run.start(nproc=2).expect_error(1, "Cannot save")


NORMALISED = {**BLOCKS, "recipe": f"{TASKS / 'blocks.py'}:normalised", "batch_size": 12, "sharding_units": []}


@pytest.mark.parametrize(("nproc", "group_size", "joined"), [(2, "all", 12), (3, 3, 12), (4, 2, 6)])
def test_shared_batch_norm_equals_one_over_the_joined_micro_batches(nproc, group_size, joined, new_run, unbroken):
    run = new_run(NORMALISED, micro_batch_size=12 // nproc, shared_batch_norm={"group_size": group_size})
    run.start(nproc=nproc).expect(0, "depends on the process count")
    assert_close(run, unbroken(NORMALISED, micro_batch_size=joined), tolerance=1e-8)


def test_shared_batch_norm_needs_even_shares(new_run):
    run = new_run(NORMALISED, micro_batch_size=4, shared_batch_norm="all")
    run.start(nproc=2).expect_error(2, "equal numbers of micro-batches")
    run.start("shared_batch_norm=2", nproc=3).expect_error(2, "cannot form groups of 2")
    run.start("shared_batch_norm={match: head}").expect_error(2, "matches no batch-norm layer")


def test_activation_checkpointing_changes_no_bit(new_run, unbroken):
    run = new_run(BLOCKS, bitwise=True, activation_checkpointing="blocks").train(nproc=2)
    assert_same_bits(run, unbroken(BLOCKS, bitwise=True))


class Stack(samestep.Task):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh()) for _ in range(2)))

    def loss(self, batch):
        return self.net(batch).square().mean()


def fit_stack(folder, **config):
    torch.manual_seed(0)
    task, calls = Stack(), []
    task.net[0][0].register_forward_pre_hook(lambda *_: calls.append(torch.compiler.is_compiling()))
    samestep.Trainer(samestep.Job(task, list(torch.randn(32, 2))), {"steps": 2, **config}, out=folder).fit()
    return task, calls


def test_activation_checkpointing_runs_the_module_again(tmp_path):
    assert len(fit_stack(tmp_path / "plain")[1]) == 2
    assert len(fit_stack(tmp_path / "again", activation_checkpointing="net.0")[1]) == 4


@pytest.mark.slow
def test_compile_gives_the_same_weights_under_the_same_names(tmp_path):
    compiled, calls = fit_stack(tmp_path / "compiled", compile=True)
    assert calls == [True, True]
    torch.testing.assert_close(compiled.state_dict(), fit_stack(tmp_path / "plain")[0].state_dict())


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (
            lambda: torch.empty(2**60, dtype=torch.uint8),
            "(?s)Out of memory with micro_batch_size=32.*activation_checkpointing",
        ),
        (lambda: torch.zeros(2).put_(torch.tensor([0]), torch.ones(1)), "no deterministic put_"),
    ],
)
def test_device_errors_name_the_setting(action, message, tmp_path):
    class Faulty(Stack):
        def loss(self, batch):
            return action()

    with pytest.raises(samestep.RunError, match=message):
        samestep.Trainer(samestep.Job(Faulty(), list(torch.randn(32, 2))), {"bitwise": True}, out=tmp_path).fit()


def test_lars_equals_timm_s():
    results = []
    for kind in (Lars, timm.optim.Lars):
        torch.manual_seed(0)
        weights = [torch.randn(3, 2, dtype=torch.float64, requires_grad=True) for _ in range(2)]
        groups = [{"params": weights[:1]}, {"params": weights[1:], "weight_decay": 0}]
        optimizer = kind(groups, lr=0.5, momentum=0.9, weight_decay=0.01)
        for _ in range(4):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            optimizer.step()
        results.append(weights)
    torch.testing.assert_close(*results, rtol=0, atol=1e-12)


def test_an_unreadable_validation_batch_under_full_sharding(new_run, unbroken):
    settings, env = {"options": {"double": True}, "bad_samples": "skip", "steps": 2}, {"UNREADABLE_VAL": "28,29"}
    assert_close(
        new_run(NOISY, sharding="full", **settings).train(nproc=2, env=env), unbroken(NOISY, env=env, **settings)
    )
