"""The order of the samples, and how a batch is cut."""

import collections
import math
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from samestep.config.schema import Config
from samestep.data.order import DataOrder
from samestep.data.permutation import permuted
from samestep.randomness import derive
from small_tasks import DATA, Fit, train


@given(st.integers(1, 300) | st.integers(65_530, 70_000), st.integers(0, 2**64 - 1))
def test_the_order_is_a_permutation(length, key):
    assert sorted(permuted(length, key, np.arange(length))) == list(range(length))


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
    pairs = [tuple(4 * i // length for i in permuted(length, derive(key)[0], np.arange(2))) for key in range(1200)]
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


@given(st.integers(1, 3000), st.none() | st.integers(1, 100))
def test_micro_batches_make_up_the_batch(batch_size, micro_batch_size):
    config = Config(batch_size=batch_size, micro_batch_size=micro_batch_size)
    sizes = config.micro_batch_sizes
    assert sum(sizes) == batch_size and sizes == sorted(sizes, reverse=True) and sizes[-1] > 0
    assert len(sizes) == math.ceil(batch_size / (micro_batch_size or 32)) and sizes[0] <= (micro_batch_size or 32)
    assert micro_batch_size or sizes[0] - sizes[-1] <= 1
    assert Config(**config.resolved().plain()).micro_batch_sizes == sizes


def test_a_batch_is_sorted_before_it_is_cut(tmp_path):
    task, seen = Fit(), []
    task.net.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][:, 0]))
    train(tmp_path, task, {"sort_key": lambda index: DATA[index, 0]}, steps=2, batch_size=8, micro_batch_size=3)
    wanted = [DATA[DataOrder(64, [8], 0).batch(step), 0].sort().values for step in range(2)]
    assert torch.equal(torch.cat(seen), torch.cat(wanted))


def test_a_rank_takes_the_same_samples_from_a_very_large_batch():
    small, large = DataOrder(10**6, [100], 0), DataOrder(10**6, [100] * 50, 0)
    assert large.micro_batch(3, 7) == small.batch(3 * 50 + 7)
