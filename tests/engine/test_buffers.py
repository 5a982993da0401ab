"""Buffers and caches: a plain loop's weights, and the same bits on any process count."""

import copy

import pytest
import torch
from torch import nn

import samestep
from harness import Run
from on_several import assert_resumes_to_the_same_bits, begun_on
from samestep.data.order import DataOrder
from samestep.engine.buffers import Buffers
from tasks import buffered
from thread_world import one_process

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:.*(quantiz|quant_min)")

begun = begun_on(3, buffered)


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("name", buffered.WITH_A_PLAIN_EQUAL)
def test_the_weights_and_the_validation_loss_are_those_of_a_plain_loop(name, recomputes, tmp_path):
    plain, ours, order = buffered.build(name), buffered.build(name), DataOrder(20, [4], seed=0)
    optimizer = torch.optim.SGD(plain.task.parameters(), lr=0.1)
    for step in range(5):
        optimizer.zero_grad()
        for index in order.batch(step):
            (plain.task.loss(plain.train[index][None]) / 4).backward()
        optimizer.step()
    settings = {"eval": {"every": 2, "batch_size": 1}, "activation_checkpointing": ["net"] * recomputes}
    summary = samestep.Trainer(ours, buffered.SETTINGS | settings, tmp_path).fit()
    torch.testing.assert_close(list(ours.task.parameters()), list(plain.task.parameters()))
    assert summary["val"]["loss"] == pytest.approx(sum(plain.task.loss(x[None]).item() for x in plain.val) / 3)


@pytest.mark.quick_cases(6)
@pytest.mark.parametrize("name", buffered.LAYERS)
def test_a_run_from_three_processes_resumes_on_one_to_the_same_bits(name, begun, tmp_path):
    assert_resumes_to_the_same_bits(buffered, name, begun, tmp_path)


def test_observers_size_themselves_and_record_a_range(tmp_path):
    samestep.Trainer(buffered.build("quantised"), buffered.SETTINGS, tmp_path).fit()
    ranges = [value for key, value in Run(tmp_path).weights().items() if key.endswith(("min_val", "max_val"))]
    assert {value.numel() for value in ranges} == {1, 4} and all(value.isfinite().all() for value in ranges)


def test_a_large_buffer_that_nothing_writes_is_neither_copied_nor_sent():
    module = nn.Module()
    module.register_buffer("table", torch.ones(1 << 20))
    address, buffers = module.table.const_data_ptr(), Buffers(module, one_process())
    with torch.profiler.profile(profile_memory=True) as profile:
        buffers.snapshot()
        module.table[:4].sum()
        changes = buffers.take_changes(is_first=True)
        buffers.commit(changes, 1, accept=True)
    assert not any(changes) and module.table.const_data_ptr() == address
    assert max(event.cpu_memory_usage for event in profile.events()) < 1000


def test_a_large_statistic_is_the_mean_over_the_micro_batches(tmp_path):
    job = buffered.build("large_statistic")
    moved = []
    for index in DataOrder(20, [4], seed=0).batch(0):
        (task := copy.deepcopy(job.task)).loss(job.train[index][None])
        moved.append(task.net[1].seen)
    samestep.Trainer(samestep.Job(job.task, job.train), buffered.SETTINGS | {"steps": 1}, tmp_path).fit()
    torch.testing.assert_close(job.task.net[1].seen, torch.stack(moved).mean(0))
