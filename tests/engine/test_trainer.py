"""What a Trainer does to the task, the job and the process that it is given."""

import copy
import pickle

import pytest
import torch
from torch import nn

import samestep
from harness import TASKS, Command, Run, free_port
from samestep.data.order import DataOrder
from small_tasks import DATA, Fit, Plain, train, trainer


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


@pytest.mark.quick_cases(1)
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


def test_named_gradient_norms(tmp_path):
    plain = Fit()
    plain.loss(DATA[DataOrder(64, [4], 0).batch(0)]).backward()
    log = {"every": 1, "grad_norms": {"head": "net.2", "biases": ["*.bias"]}}
    line = train(tmp_path / "run", Fit(), steps=1, log=log, optimizer={"clip_norm": 1e-3}).metrics()[0]
    for name, members in (("head", plain.net[2].parameters()), ("biases", (plain.net[0].bias, plain.net[2].bias))):
        assert line[f"grad_norm/{name}"] == pytest.approx(float(nn.utils.get_total_norm([p.grad for p in members])))
    with pytest.raises(samestep.InputError, match="'neck' matches no parameter"):
        train(tmp_path / "other", Fit(), log={"grad_norms": {"neck": "neck"}})


def test_initialize_is_for_a_fresh_start_alone(tmp_path):
    calls = []
    for steps in (1, 2):
        train(tmp_path, Fit(), {"initialize": lambda: calls.append(1)}, steps=steps)
    assert calls == [1]


def test_harmless_options_are_a_list():
    with pytest.raises(samestep.InputError, match="a list of names"):
        samestep.Job(Fit(), DATA, harmless_options="pictures")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda task: pickle.loads(pickle.dumps(task))])
def test_a_copy_made_between_steps_keeps_its_own_weights(duplicate, tmp_path):
    task, config = Fit(), {"steps": 3, "workers": 0, "ema": True, "activation_checkpointing": "net"}
    copies = [
        (duplicate(task), task.net(DATA)) for _ in samestep.Trainer(samestep.Job(task, DATA), config, tmp_path).steps()
    ]
    assert [torch.equal(twin.net(DATA), then) for twin, then in copies] == [True] * 3


def test_trainers_stepped_in_turn_keep_their_own_switches(tmp_path):
    seen, steppers = [], []
    for threads in (1, 2):
        task, config = Fit(), {"steps": 2, "threads": threads, "bitwise": threads == 1}
        task.net.register_forward_pre_hook(
            lambda *_: seen.append((torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()))
        )
        steppers.append(samestep.Trainer(samestep.Job(task, DATA), config, tmp_path / str(threads)).steps())
    for _ in zip(*steppers, strict=True):
        assert (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()) == (1, False)
    assert seen == [(1, True), (2, False)] * 2
