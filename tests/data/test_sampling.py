"""Weights, order, sorting, a growing batch and a changed one."""

import collections

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import samestep
from harness import Run
from samestep.data.blocks import Blocks, BlockShuffled, even_edges
from samestep.data.order import DataOrder, shrunk
from samestep.data.sequences import Weighted
from samestep.pace import Pace, Stage
from tasks.sampled import SETTINGS, Numbers, Stepped, Task, fit

sizes = st.lists(st.integers(1, 5), min_size=1, max_size=5).map(lambda sizes: sorted(sizes, reverse=True))


def lanes_of(sizes):
    return np.repeat(np.arange(len(sizes)), sizes)


@given(st.integers(1, 400), st.integers(1, 40), st.integers(1, 5), sizes, st.integers(0, 3))
def test_a_pass_by_blocks_has_each_sample_once(length, block, window, sizes, number):
    sequence = BlockShuffled(Blocks(even_edges(length, block), window), lanes_of(sizes), seed=1)
    assert sorted(sequence.at(number * length + np.arange(length))) == list(range(length))


def test_a_micro_batch_keeps_to_its_own_blocks_and_to_a_few_at_a_time():
    lanes = lanes_of([8] * 4)
    sequence = BlockShuffled(Blocks(even_edges(6400, 50), 4), lanes, seed=0)
    order = DataOrder(6400, [8] * 4, 0, sequence=sequence, lanes=lanes)
    blocks = [[index // 50 for step in range(200) for index in order.micro_batch(step, at)] for at in range(4)]
    assert sum(len(set(own)) for own in blocks) == 128
    assert {len(set(own[start : start + 200])) for own in blocks for start in range(0, 1600, 200)} == {4}
    assert set(blocks[0]) != {index // 50 for step in range(200, 400) for index in order.micro_batch(step, 0)}


@pytest.mark.parametrize("shuffle", [True, {"block": 4}])
def test_samples_are_drawn_in_proportion_to_their_weights(shuffle, tmp_path):
    job = {"sample_weights": [0, 1, 3, 0] * 50}
    task = fit(tmp_path, Numbers(200), job=job, steps=20, batch_size=200, micro_batch_size=100, shuffle=shuffle)
    counts = collections.Counter(number % 4 for number in task.samples())
    assert set(counts) == {1, 2} and counts[2] / 4000 == pytest.approx(0.75, abs=0.02)
    assert len(set(task.samples())) == 100 and task.steps()[0] != task.steps()[1]


@given(st.integers(0, 2**64 - 1))
def test_a_bad_sample_is_never_replaced_by_one_of_weight_0(draw):
    assert Weighted(np.array([0.0, 1, 0, 2, 0]), 0).replacement(1, draw) in (1, 3)


@pytest.mark.parametrize(
    ("job", "settings", "message"),
    [
        ({"sample_weights": [1, 2]}, {}, "one number for each of the 20"),
        ({"sample_weights": [1] * 19 + [-1]}, {}, r"sample_weights\[19\] is -1"),
        ({"sample_weights": [0] * 20}, {}, "nothing can be drawn"),
        ({"sample_weights": "heavy"}, {}, "a list or array of numbers"),
        ({"sample_weights": [1] * 20}, {"shuffle": False}, "draw at random"),
        ({}, {"sort_window": 5}, "needs something to sort by"),
        ({}, {"lanes": 2}, "it is for streams"),
        ({}, {"batch_warmup": {"start": 11, "over": 5}}, "grows from here"),
        ({}, {"batch_warmup": {"start": 2, "over": 5}, "shared_batch_norm": True}, "leaves micro-batches empty"),
    ],
)
def test_what_could_have_no_effect_is_refused(job, settings, message, tmp_path):
    with pytest.raises(samestep.InputError, match=message):
        fit(tmp_path, Numbers(20), job=job, **settings)


def test_other_weights_are_noticed_on_resuming(tmp_path):
    fit(tmp_path, Numbers(20), stop_at=1, job={"sample_weights": [1] * 20})
    with pytest.raises(samestep.InputError, match="sample_weights"):
        fit(tmp_path, Numbers(20), job={"sample_weights": [1] * 19 + [2]})


def test_without_shuffling_each_epoch_is_in_order(tmp_path):
    assert fit(tmp_path, Numbers(25), epochs=2, shuffle=False).samples() == [*range(20)] * 2


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sample_knows_its_step(workers, tmp_path):
    class Checking(Task):
        def loss(self, batch):
            assert batch[:, 1].tolist() == [self.step] * len(batch)
            return super().loss(batch)

    job = samestep.Job(Checking(), Stepped(40), Stepped(5))
    assert samestep.Trainer(job, SETTINGS | {"workers": workers}, tmp_path).fit()["step"] == 14
    assert samestep.current_step() == 0


def test_a_window_s_batches_hold_neighbouring_keys_and_come_in_any_order(tmp_path):
    steps = fit(tmp_path, Numbers(200), job={"sort_key": lambda index: index}, sort_window="10 steps").steps()
    assert sorted(number for step in steps for number in step) == list(range(200))
    for window in (steps[:10], steps[10:]):
        in_order = [number for step in sorted(window) for number in step]
        assert in_order == sorted(in_order) and window != sorted(window)


@given(sizes, st.data())
def test_a_smaller_batch_fills_the_first_micro_batches(sizes, data):
    smaller = shrunk(sizes, size := data.draw(st.integers(1, sum(sizes))))
    assert sum(smaller) == size and all(now <= most for now, most in zip(smaller, sizes, strict=True))
    assert sorted(map(bool, smaller), reverse=True) == list(map(bool, smaller))


@pytest.mark.parametrize("bitwise", [False, True])
def test_a_growing_batch_gives_the_steps_of_a_plain_loop(bitwise, tmp_path):
    class Regression(Task):
        def loss(self, batch):
            self.seen.append((self.step, batch.tolist()))
            return (self.weight.sum() - batch.double()).square().mean()

    settings = SETTINGS | {"steps": None, "epochs": 1, "shuffle": False, "bitwise": bitwise, "log": {"axis": "samples"}}
    settings |= {"batch_warmup": {"start": 2, "over": 4}, "optimizer": {"name": "sgd", "lr": 0.05, "momentum": 0}}
    samestep.Trainer(samestep.Job(task := Regression(), range(55)), settings, tmp_path).fit()
    plain = Regression()
    for batch in torch.arange(50).split([2, 4, 6, 8, 10, 10, 10]):
        plain.weight.data -= 0.05 * torch.autograd.grad(plain.loss(batch), plain.weight)[0]
    torch.testing.assert_close(task.weight, plain.weight, rtol=0, atol=1e-12)
    assert Run(tmp_path).metrics("train")[-1]["samples_seen"] == 50


@given(st.lists(st.tuples(st.integers(1, 6), sizes, st.integers(1, 4)), min_size=2, max_size=4), st.booleans())
def test_an_epoch_repeats_no_sample_whatever_becomes_of_the_batch_and_the_sort_window(starts, by_blocks):
    lanes, stages, step, epochs = lanes_of(starts[0][1]), [], 0, collections.defaultdict(list)
    for steps, sizes, sort_steps in starts:
        stages.append(Stage(step, sum(sizes), sort_steps=sort_steps))
        sequence = BlockShuffled(Blocks(even_edges(90, 7), 2), lanes, 0) if by_blocks else None
        pace = Pace(90, stages)
        order = DataOrder(90, sizes, 0, pace=pace, sequence=sequence, lanes=lanes, sort_key=lambda index: index % 11)
        for each in range(step, step := step + steps):
            epochs[pace.place(each).epoch] += order.batch(each)
    assert all(len(set(samples)) == len(samples) for samples in epochs.values())
    assert all(len(epochs[epoch]) > 90 - 25 for epoch in range(max(epochs)))


@pytest.mark.parametrize(("first", "steps", "second"), [(4, 5, 12), (12, 5, 4)])
def test_a_resume_with_another_batch_size_goes_on_from_the_samples_seen(first, steps, second, tmp_path):
    settings = {"epochs": 2, "schedule": "cosine", "log": {"every": 1}, "job": {"val": Numbers(3)}}
    settings |= {"eval": {"every": "1 epoch"}}
    seen = fit(tmp_path, Numbers(100), stop_at=steps, batch_size=first, **settings).samples()
    seen += fit(tmp_path, Numbers(100), accept_changes=True, batch_size=second, **settings).samples()
    rest = (100 - first * steps) // second
    one, two = np.split(seen, [first * steps + rest * second])
    assert len(set(one)) == len(one) and len(set(two)) == len(two) == 100 // second * second
    assert [line["step"] for line in Run(tmp_path).metrics("val")] == [steps + rest, steps + rest + 100 // second]
    assert Run(tmp_path).metrics("train")[-1]["lr"] < 0.002
