"""The fixed tree over the shards of gradients."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep.parallel import tree
from samestep.parallel.group import ShardingGroup
from samestep.parallel.reduction import TreeReduction
from thread_world import on_ranks


def halves(rows):
    middle = (len(rows) + 1) // 2
    return rows[0] if len(rows) == 1 else halves(rows[:middle]) + halves(rows[middle:])


@settings(max_examples=30, deadline=None)
@given(st.integers(1, 21), st.integers(2, 5), st.booleans())
def test_each_process_gets_its_slice_of_the_trees_sum(leaves, processes, in_turn):
    gradients = torch.randn(leaves, processes * 7, generator=torch.Generator().manual_seed(leaves))
    shares = tree.Shares(leaves, processes, in_turn)

    def reduce(world):
        reduction, own, total = TreeReduction(ShardingGroup(world, processes)), shares.of(world.rank), torch.zeros(7)
        reduction.begin(shares)
        for turn in range(len(shares.of(0))):
            leaf = gradients[own[turn]].clone() if turn < len(own) else torch.full((processes * 7,), torch.nan)
            with reduction.turn():
                reduction.reduce("unit", given := torch.empty(7), leaf)
            total += given
            assert not in_turn or sum(map(len, reduction._nodes.values())) <= leaves.bit_length()
        return total

    assert torch.equal(torch.cat(on_ranks(processes, reduce)), halves(gradients))
