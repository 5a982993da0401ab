"""Adaptive accumulation, a lazier average, sorted batches, named norms and a job's hooks, beside plain loops."""

import copy
import itertools
import pickle

import pytest
import torch
from torch import nn

import samestep
from harness import NOISY, Run, assert_same_bits
from samestep.data.order import DataOrder
from samestep.optim.fused import Fused
from samestep.optim.lamb import Lamb

DATA = torch.randn(64, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


class Fit(samestep.Task):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).double()

    def loss(self, batch):
        return (self.net(batch) - batch).square().mean()


def train(tmp_path, task, job=None, **config):
    base = {"batch_size": 4, "workers": 0, "log": {"every": 1}, "optimizer": {"name": "sgd", "lr": 0.1}}
    samestep.Trainer(samestep.Job(task, DATA, **job or {}), base | config, tmp_path).fit()
    return Run(tmp_path)


def test_adaptive_accumulation_equals_a_plain_loop(tmp_path):
    plain, order = Fit(), DataOrder(64, [4], 0)
    optimizer, watched = torch.optim.Adam(plain.parameters(), 0.01), [plain.net[0].weight, plain.net[2].weight]
    sizes, angles = [], []
    for step in range(60):
        before = [None if weight.grad is None else weight.grad.clone() for weight in watched]
        plain.loss(DATA[order.batch(step)]).backward()
        angles.append(
            [
                a if a is None else torch.cosine_similarity(a.flatten(), w.grad.flatten(), 0).acos()
                for a, w in zip(before, watched, strict=True)
            ]
        )
        has_fallen = [any(b < a for a, b in itertools.pairwise(own[1:])) for own in zip(*angles, strict=True)]
        if all(has_fallen) or len(angles) == 5:
            for parameter in plain.parameters():
                parameter.grad /= len(angles)
            nn.utils.clip_grad_norm_(plain.parameters(), 0.4)
            optimizer.step()
            optimizer.zero_grad()
            sizes, angles = [*sizes, len(angles)], []
    settings = {"name": "adam", "lr": 0.01, "clip_norm": 0.4, "adaptive_accumulation": {"max_batches": 5}}
    run = train(tmp_path, Fit(), steps=60, optimizer=settings)
    assert min(sizes) == 3 and max(sizes) > 3
    torch.testing.assert_close(run.weights(), dict(plain.state_dict()), rtol=0, atol=1e-9)
    assert (run.metrics()[-1]["updates"], run.metrics()[-1]["batches_per_update"]) == (
        len(sizes),
        sum(sizes) / len(sizes),
    )


@pytest.mark.parametrize("sharding", ["none", "optimizer"])
def test_pending_gradients_are_in_the_checkpoint(sharding, new_run, unbroken):
    config = {**NOISY, "bitwise": True, "optimizer": {"lr": 0.01, "adaptive_accumulation": {"tensors": 1}}}
    run = new_run(config, sharding=sharding).train("--stop-at", 2, status=75, nproc=2)
    assert (
        samestep.load_weights(run.checkpoints()[-1] / "optimizers.safetensors")["main"]["pending"]["counts"]["pending"]
        == 2
    )
    assert_same_bits(run.train(nproc=3), unbroken(config))
    assert run.metrics("train")[-1]["updates"] >= 2


def test_an_average_on_the_cpu_at_every_third_step_has_the_matching_decay(tmp_path):
    task = Fit()
    wanted = copy.deepcopy(task.state_dict())
    config = {"steps": 7, "batch_size": 4, "ema": {"decay": 0.9, "every": 3, "device": "cpu"}}
    for step in samestep.Trainer(samestep.Job(task, DATA), config, tmp_path).steps():
        if step % 3 == 0:
            wanted = {key: 0.9**3 * wanted[key] + (1 - 0.9**3) * value for key, value in task.state_dict().items()}
    torch.testing.assert_close(Run(tmp_path).weights("ema"), dict(wanted))


def test_a_batch_is_sorted_before_it_is_cut(tmp_path):
    task, seen = Fit(), []
    task.net.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][:, 0]))
    train(tmp_path, task, {"sort_key": lambda index: DATA[index, 0]}, steps=2, batch_size=8, micro_batch_size=3)
    wanted = [DATA[DataOrder(64, [8], 0).batch(step), 0].sort().values for step in range(2)]
    assert torch.equal(torch.cat(seen), torch.cat(wanted))


def test_a_rank_takes_the_same_samples_from_a_very_large_batch():
    small, large = DataOrder(10**6, [100], 0), DataOrder(10**6, [100] * 50, 0)
    assert large.micro_batch(3, 7) == small.batch(3 * 50 + 7)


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


def test_lamb_rounds_a_tensor_the_same_whatever_its_neighbours_and_its_gradients_strides():
    def trained(strides, neighbours):
        weight, others = nn.Parameter(DATA[:, :1].float()), [nn.Parameter(DATA.clone()) for _ in range(neighbours)]
        optimizer = Lamb([weight, *others], lr=0.5, max_grad_norm=None)
        for column in DATA.float().T:
            weight.grad = column.contiguous().as_strided((64, 1), strides)
            for other in others:
                other.grad = DATA.clone()
            optimizer.step()
        return weight

    assert torch.equal(trained((1, 1), 0), trained((1, 64), 0)) and torch.equal(trained((1, 1), 0), trained((1, 1), 1))


def test_fused_adam_counts_some_parameters_steps_without_reading_the_device():
    used, unused = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    optimizer = Fused("adam", [{"params": [used, unused]}], lr=0.1, betas=(0.9, 0.9), eps=1e-8, weight_decay=0.0)
    used.grad = torch.ones(2)
    with torch.no_grad(), torch.autograd.profiler.profile() as profile:
        for skip in (0.0, 1.0):
            optimizer.found_inf = torch.tensor(skip)
            optimizer.step()
    reads = [event for event in profile.function_events if event.name == "aten::item" and event.cpu_parent is None]
    assert not reads and optimizer.state[used]["step"] == 1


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
