"""Properties of the data order, the summation tree, intervals and schedules."""

import collections
import math
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from samestep.config.schema import Config
from samestep.data.order import DataOrder, permuted
from samestep.optim.schedules import make_schedule
from samestep.optim.settings import ScheduleSettings
from samestep.parallel import tree
from samestep.randomness import derive
from samestep.units import RunSize, StepInterval, parse_quantity


@given(st.integers(1, 300) | st.integers(65_530, 70_000), st.integers(0, 2**64 - 1))
def test_the_order_is_a_permutation(length, key):
    assert sorted(permuted(length, key, 0, length)) == list(range(length))


@pytest.mark.parametrize("length", [103, 70_001])
def test_an_epoch_takes_each_sample_once_and_any_step_can_be_sought(length):
    order = DataOrder(length, [7, 7, 3], seed=5)
    epochs = [[order.batch(e * order.steps_per_epoch + s) for s in range(order.steps_per_epoch)] for e in range(2)]
    for batches in epochs:
        assert len({index for batch in batches for index in batch}) == length // 17 * 17
    assert epochs[0] != epochs[1]
    assert DataOrder(length, [17], seed=5).batch(2 * order.steps_per_epoch - 1) == epochs[1][-1]
    assert DataOrder(length, [17], seed=6).batch(0) != epochs[0][0]


@pytest.mark.parametrize("length", [4, 100_000])
def test_the_shuffle_is_even(length):
    """Which quarter the first two samples come from, over many keys: a chi-squared test at the 0.1% level."""
    pairs = [tuple(4 * i // length for i in permuted(length, derive(key)[0], 0, 2)) for key in range(1200)]
    cells = 12 if length == 4 else 16
    counts = collections.Counter(pairs)
    assert len(counts) == cells
    assert sum((count - 1200 / cells) ** 2 / (1200 / cells) for count in counts.values()) < 37.7


def test_the_order_never_changes_and_needs_no_memory():
    """Stored runs depend on these numbers."""
    tracemalloc.start()
    far = DataOrder(10**8, [4], seed=0).batch(10**6)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (DataOrder(10, [4], seed=0).batch(3), far) == ([9, 5, 2, 4], [69387887, 20523114, 71802785, 20871553])
    assert peak < 10**6


@given(st.integers(1, 40), st.integers(1, 12))
def test_the_tree_is_the_same_however_it_is_shared(leaves, processes):
    def pair(left, right):
        return (left, right)

    def halves(start, stop):
        middle = start + math.ceil((stop - start) / 2)
        return start if stop - start == 1 else (halves(start, middle), halves(middle, stop))

    parts, sizes = [], []
    for rank in range(processes):
        own = tree.TreeSum(leaves, pair)
        for leaf in tree.share(leaves, rank, processes):
            own.add(leaf, leaf)
        parts += own.parts
        sizes.append(len(tree.share(leaves, rank, processes)))
    assert tree.merge(parts, leaves, pair) == [(0, leaves, halves(0, leaves))]
    rows, plan = [part.value for part in parts], tree.JoinOrder(leaves, processes)
    for left, right in plan.rounds:
        for a, b in zip(np.arange(len(rows))[left], np.arange(len(rows))[right], strict=True):
            rows[a] = pair(rows[a], rows[b])
    assert rows[0] == halves(0, leaves) and len(plan.rounds) <= (leaves - 1).bit_length()
    assert max(sizes) - min(sizes) <= 1 and sizes[0] == max(sizes)


@given(st.integers(1, 3000), st.none() | st.integers(1, 100))
def test_micro_batches_make_up_the_batch(batch_size, micro_batch_size):
    config = Config(batch_size=batch_size, micro_batch_size=micro_batch_size)
    sizes = config.micro_batch_sizes
    assert sum(sizes) == batch_size and sizes == sorted(sizes, reverse=True) and sizes[-1] > 0
    assert len(sizes) == math.ceil(batch_size / (micro_batch_size or 32)) and sizes[0] <= (micro_batch_size or 32)
    assert micro_batch_size or sizes[0] - sizes[-1] <= 1
    assert Config(**config.resolved().plain()).micro_batch_sizes == sizes


@given(st.integers(1, 500), st.integers(1, 64))
def test_an_interval_in_samples_never_drifts(samples, batch_size):
    beat = StepInterval(parse_quantity(f"{samples} samples", ("samples",), allow_zero=False), RunSize(batch_size, 1, 1))
    expected = sorted({math.ceil(k * samples / batch_size) for k in range(1, 100 * batch_size // samples + 1)})
    assert [step for step in range(101) if beat.ends_at(step)] == expected


def rates(lr=1.0, total=40, **settings):
    return [*map(make_schedule(ScheduleSettings(**settings), lr, RunSize(8, 10, total)), range(total))]


@pytest.mark.parametrize(
    ("settings", "make"),
    [
        ({"name": "cosine", "min_lr": 0.1}, lambda o: lr_scheduler.CosineAnnealingLR(o, 40, 0.1)),
        ({"name": "cosine", "period": "1 epoch"}, lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 10)),
        ({"name": "cosine", "period": [6, 12, 24]}, lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 6, 2)),
        (
            {"name": "multistep", "milestones": ["50%", "3 epochs"], "gamma": 0.5},
            lambda o: lr_scheduler.MultiStepLR(o, [20, 30], 0.5),
        ),
        ({"name": "polynomial", "power": 2}, lambda o: lr_scheduler.PolynomialLR(o, 40, 2)),
        (
            {"name": "piecewise", "points": [[0, 0.2], ["80 samples", 1]]},
            lambda o: lr_scheduler.LinearLR(o, 0.2, 1, 10),
        ),
    ],
)
def test_schedules_equal_pytorch_s(settings, make):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
    scheduler, expected = make(optimizer), []
    for _ in range(40):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert rates(**settings) == pytest.approx(expected)


def test_warm_ups_and_weighted_restarts():
    assert rates(warmup=4)[:6] == [0.25, 0.5, 0.75, 1, 1, 1]
    assert rates(name="cosine", period=10, restart_weights=[0.5, 0.25])[::10] == [1, 0.5, 0.25, 0.25]
    deeplab = rates(0.03, 41_000, name="polynomial", warmup=1000, warmup_shape="exponential", warmup_start_lr=5e-6)
    assert [deeplab[step] for step in (500, 1000, 21_000)] == pytest.approx([3.873e-4, 0.03, 0.016077], rel=1e-4)
