"""Under `sharding: full`, how each process gets the sum of its slice of a unit's gradients.

FSDP2 hands over one flat tensor for each unit, in each backward pass. A turn is one such pass on every process.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator

from torch import Tensor
from torch.nn import functional as F

from samestep.errors import RunError
from samestep.parallel import tree
from samestep.parallel.exchange import RowSum
from samestep.parallel.group import ShardingGroup

SAME_PARAMETERS = (
    "With sharding: full, every micro-batch must use the same parameters, but {}.\n"
    "Use sharding: optimizer for this task, or make every micro-batch call every layer."
)


class Reduction:
    """A reduce-scatter within the group in each turn, and one all-reduce across the groups in each step."""

    def __init__(self, group: ShardingGroup) -> None:
        self._group, self._world = group, group.world

    def begin(self, shares: tree.Shares) -> None:
        """Before a phase's passes."""

    def turn(self) -> contextlib.AbstractContextManager[None]:
        """Around a backward pass."""
        return contextlib.nullcontext()

    def reduce(self, unit: str, own_slice: Tensor, gradients: Tensor) -> None:
        self._world.reduce_scatter(own_slice, gradients, self._group.within)

    def end(self, shards: list[Tensor]) -> None:
        """A collective, on the sums of what `reduce` has given."""
        if (across := self._group.across) is not None:
            for wait in [self._world.all_reduce_later(shard, across) for shard in shards if shard.numel()]:
                wait()


class TreeReduction(Reduction):
    """For `bitwise`. Each process is sent one slice of every leaf, and adds those along the fixed tree.

    Where the micro-batches are dealt in turn, the leaves arrive in order, so a process holds only logarithmically many
    slices. The last turn gives the whole sum, and the earlier ones give -0.0.
    """

    def __init__(self, group: ShardingGroup) -> None:
        super().__init__(group)
        self._row_sums = functools.cache(self._plan)
        self._is_in_turn = False

    def _plan(self, shares: tree.Shares) -> list[RowSum]:
        """For each turn. Its rows are one from each process, and then the nodes that were left by the turn before."""
        owned, left, sums = [shares.of(rank) for rank in range(shares.processes)], list[tree.Span](), []
        for turn in range(len(owned[0])):
            new = [(own[turn], own[turn] + 1) if turn < len(own) else None for own in owned]
            order = tree.JoinOrder(shares.leaves, [*new, *left])
            left = order.spans_left
            sums.append(RowSum(order, self._world.device))
        return sums

    def begin(self, shares: tree.Shares) -> None:
        self._sums, self._turn = self._row_sums(shares), 0
        self._nodes: dict[tuple[str, int, int], Tensor] = {}
        self._first_keys: list[tuple[str, int, int]] | None = None

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        self._keys: list[tuple[str, int, int]] = []
        self._calls, self._is_in_turn = Counter[str](), True
        try:
            yield
        finally:
            self._is_in_turn = False
        self._first_keys = self._keys if self._first_keys is None else self._first_keys
        if sorted(self._keys) != sorted(self._first_keys):
            raise RunError(SAME_PARAMETERS.format("a step's first ones have gradients for others than its later ones"))
        self._turn += 1

    def reduce(self, unit: str, own_slice: Tensor, gradients: Tensor) -> None:
        if not self._is_in_turn:  # a loss has called backward itself, or is one over the whole batch
            super().reduce(unit, own_slice, gradients)
            super().end([own_slice])
            return
        self._calls[unit] += 1  # re-entrant checkpointing may bring a unit here twice
        self._keys.append(key := (unit, self._calls[unit], gradients.numel()))
        world, outgoing = self._world, self._by_receiver(gradients)
        earlier = self._nodes.pop(key, outgoing[:0])
        rows = outgoing.new_empty(world.size + len(earlier), outgoing.shape[1])
        rows[world.size :] = earlier
        world.all_to_all_later(rows[: world.size], outgoing, [1] * world.size)()
        nodes = self._sums[self._turn](rows)
        if self._turn + 1 < len(self._sums):
            self._nodes[key] = nodes.clone()  # a view would hold all rows
            own_slice.fill_(-0.0)
        elif self._group.across is None:
            own_slice.copy_(nodes[0])
        else:
            pieces = nodes.new_empty(self._group.replicas, nodes.shape[1])
            world.all_gather(pieces, nodes[0], self._group.across)
            own_slice.copy_(pieces.flatten()[: len(own_slice)])

    def _by_receiver(self, gradients: Tensor) -> Tensor:
        """The replicas of a slice share out its sum."""
        size, replicas = self._group.size, self._group.replicas
        slices = gradients.view(size, -1)
        if replicas == 1:
            return slices
        pieces = F.pad(slices, (0, -slices.shape[1] % replicas)).view(size, replicas, -1)
        return pieces.transpose(0, 1).flatten(0, 1).contiguous()

    def end(self, shards: list[Tensor]) -> None:
        """The tree spans all groups."""
