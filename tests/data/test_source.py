"""Which samples each process is given, in training and in evaluation."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import samestep
from samestep.data.assignment import DataAssignment, Split
from samestep.data.order import DataOrder
from samestep.data.reading import BatchReader, Request
from samestep.data.sequences import Arrangement
from samestep.data.settings import ShuffleSettings
from samestep.data.source import IndexedSource, LoaderOptions, ValidationSource
from samestep.pace import Pace, Stage
from thread_world import on_ranks, one_process


class Drawing:
    """A sample is its index and a random number."""

    def __init__(self, length, unreadable=()):
        self.length, self.unreadable = length, unreadable

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index in self.unreadable:
            raise OSError("truncated file")
        return torch.tensor([index, torch.rand(()).item()])


def make_source(sizes, rank=0, processes=1, unreadable=(), **options):
    order, world = DataOrder(30, sizes, 0), one_process(rank, processes)
    return IndexedSource(Drawing(30, unreadable), 30, order, len(sizes), LoaderOptions(**options), world)


def load(source, steps):
    with source.loading(steps):
        return [source.next(step) for step in steps]


def whole_steps(sizes, processes, steps, **options):
    """Each step's micro-batches, from all processes."""
    ranks = [load(make_source(sizes, rank, processes, **options), steps) for rank in range(processes)]
    return [
        [(micro.position, micro.indices, micro.batch.tolist()) for own in step for micro in own if not micro.is_padding]
        for step in zip(*ranks, strict=True)
    ]


sizes = st.lists(st.integers(1, 3), min_size=1, max_size=6)


@given(sizes, st.integers(2, 5), st.integers(0, 20), st.booleans())
def test_a_step_s_batches_depend_neither_on_the_processes_nor_on_where_loading_began(sizes, processes, step, pads):
    options = {"unreadable": {3, 4, 20}, "skip_bad": True}
    wanted = whole_steps(sizes, 1, range(max(step - 2, 0), step + 1), **options)[-1]
    assert whole_steps(sizes, processes, range(step, step + 1), pads=pads, **options) == [wanted]
    assert [(position, len(indices)) for position, indices, _ in wanted] == list(enumerate(sizes))
    assert all(indices == [index for index, _ in batch] for _, indices, batch in wanted)


def test_each_sample_draws_afresh_and_reading_one_batch_gives_the_same():
    source = make_source([5, 5])
    steps = load(source, range(6))
    assert len({draw for step in steps for micro in step for draw in micro.batch[:, 1].tolist()}) == 60
    assert source.read(4, 1).equal(steps[4][1].batch)
    assert not make_source([5, 5], seed=1).read(4, 1).equal(steps[4][1].batch)


@given(sizes, st.integers(1, 8))
def test_with_padding_all_processes_make_as_many_passes_as_the_busiest(sizes, processes):
    ranks = [load(make_source(sizes, rank, processes, pads=True), range(1))[0] for rank in range(processes)]
    assert set(map(len, ranks)) == {max(sum(not micro.is_padding for micro in own) for own in ranks)}
    assert sum(micro.is_first for own in ranks for micro in own) == 1


def test_unreadable_samples_are_replaced_and_reported():
    source = make_source([6, 4], unreadable={3, 20}, skip_bad=True)
    seen = [index for step in load(source, range(3)) for micro in step for index in micro.indices]
    assert len(seen) == 30 and set(seen) == set(range(30)) - {3, 20}
    assert {sample.number for sample in source.bad_samples} == {3, 20}


def assign(world, train=1, val=1, split=Split()):  # noqa: B008
    return DataAssignment(samestep.Job(samestep.Task(), range(train), range(val)), world, split)


def training_order(assignment, sizes):
    pace = Pace(assignment.epoch_length(sizes), [Stage(0, sum(sizes))])
    return assignment.training_order(sizes, pace, Arrangement(0, ShuffleSettings(), np.zeros(1, int)))


@given(st.lists(st.integers(1, 20), min_size=1, max_size=3), st.integers(1, 2), st.integers(1, 7), st.booleans())
def test_evaluation_reads_each_sample_of_each_share_once(lengths, local_size, batch_size, is_split):
    def read(world):
        host = world.rank // local_size if is_split else 0
        assignment = assign(world, val=lengths[host], split=Split(val=is_split))
        source = ValidationSource({"": range(lengths[host])}, assignment, batch_size, LoaderOptions())
        share = source.share("", trial=False)
        samples = [(host, index) for loaded in source.load("", share) for index in loaded.batch.tolist()]
        return share, samples, assignment.val_length("")

    shares, samples, totals = zip(*on_ranks(len(lengths) * local_size, read, hosts=len(lengths)), strict=True)
    wanted = [
        (host, index) for host, length in enumerate(lengths[: None if is_split else 1]) for index in range(length)
    ]
    assert [sample for own in samples for sample in own] == wanted and set(totals) == {len(wanted)}
    numbers, most = [number for share in shares for number in share.own], max(len(share.own) for share in shares)
    assert numbers == list(range(len(numbers)))
    assert {(share.batches, share.turns) for share in shares} == {(len(numbers), most)}


def test_hosts_with_shares_of_their_own_agree_on_an_epoch_that_repeats_no_sample(caplog):
    def epoch(world):
        assignment = assign(world, train=[25, 13][world.rank // 2], split=Split(train=True))
        order = training_order(assignment, [3, 3, 2, 2])
        steps = range(order.steps_per_epoch)
        return assignment.train_length, [order.micro_batch(step, world.rank) for step in steps]

    totals, ranks = zip(*on_ranks(4, epoch, hosts=2), strict=True)
    assert totals == (38,) * 4 and [len(own) for own in ranks] == [3] * 4  # 13 samples last for 3 steps of 4
    for host, length, taken in ((ranks[:2], 25, 18), (ranks[2:], 13, 12)):
        seen = {index for own in host for indices in own for index in indices}
        assert len(seen) == taken and seen <= set(range(length))
    assert "the result depends on their number" in caplog.text


@pytest.mark.parametrize(("sizes", "message"), [([4, 4], "take 4 of its 3 samples"), ([2], "take 0 of its 3 samples")])
def test_all_hosts_refuse_a_batch_that_one_cannot_fill(sizes, message):
    def order(world):
        assignment = assign(world, train=[9, 3][world.rank], split=Split(train=True))
        with pytest.raises(samestep.InputError, match=f"host 1 would {message}"):
            training_order(assignment, sizes)

    on_ranks(2, order, hosts=2)


def test_a_tensor_data_set_is_read_at_once_and_gives_the_same_batch():
    tensors = torch.randn(9, 2, 3), torch.arange(9), torch.randn(9, 1) > 0
    whole, one_by_one = torch.utils.data.TensorDataset(*tensors), list(zip(*tensors, strict=True))
    fast, slow = (
        BatchReader(data, "", None, 0, False, None).read(Request((), [8, 0, 8])) for data in (whole, one_by_one)
    )
    torch.testing.assert_close(fast.batch, slow.batch, rtol=0, atol=0, check_stride=True)
    assert type(fast.batch) is type(slow.batch) and fast.indices == slow.indices
