"""The processes among which state is sharded. Each other group of that size holds a replica."""

from typing import Any

from samestep.errors import InputError
from samestep.parallel.world import World


def group_size(wanted: int | None, world: World) -> int:
    """A job that is smaller than the group is one group."""
    size = min(wanted or world.size, world.size)
    if world.size % size:
        raise InputError(
            f"{world.size} processes cannot form groups of {size}. Choose a divisor of {world.size}.",
            key="sharding_group",
        )
    return size


class ShardingGroup:
    def __init__(self, world: World, size: int) -> None:
        """A collective."""
        self.world, self.size, self.rank = world, size, world.rank % size
        self.first = world.rank - self.rank
        """The rank, in the whole job, of its first member."""
        self.replicas = world.size // size
        self.within = world.subgroup(size)
        self.across: Any = world.across_subgroups(size) if self.replicas > 1 else None

    def rows(self, length: int, rank: int | None = None) -> range:
        """Those of a tensor that a member holds, as FSDP2 cuts it."""
        each, rank = -(-length // self.size), self.rank if rank is None else rank
        return range(min(rank * each, length), min((rank + 1) * each, length))
