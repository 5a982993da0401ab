"""The order in which sums are made."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from samestep.parallel import tree


@given(st.integers(1, 40), st.integers(1, 12), st.booleans())
def test_the_tree_is_the_same_however_it_is_shared(leaves, processes, in_turn):
    def pair(left, right):
        return (left, right)

    def halves(start, stop):
        middle = start + math.ceil((stop - start) / 2)
        return start if stop - start == 1 else (halves(start, middle), halves(middle, stop))

    parts, sizes, shares = [], [], tree.Shares(leaves, processes, in_turn)
    for rank in range(processes):
        own = tree.TreeSum(leaves, pair)
        for leaf in shares.of(rank):
            own.add(leaf, leaf)
        parts += own.parts
        sizes.append(len(shares.of(rank)))
    assert tree.merge(sorted(parts), leaves, pair) == [(0, leaves, halves(0, leaves))]
    rows, plan = [part.value for part in parts], tree.JoinOrder(leaves, [part[:2] for part in parts])
    for left, right in plan.rounds:
        for a, b in zip(np.arange(len(rows))[left], np.arange(len(rows))[right], strict=True):
            rows[a] = pair(rows[a], rows[b])
    assert rows[0] == halves(0, leaves) and len(plan.rounds) <= (leaves - 1).bit_length()
    assert max(sizes) - min(sizes) <= 1 and sizes[0] == max(sizes)
