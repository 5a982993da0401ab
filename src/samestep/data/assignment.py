"""Which process reads which samples.

Ordinarily every process sees all the data. Where a platform has split it among the hosts, each host draws its
ranks' micro-batches from its own share, and the result then depends on the hosts.
"""

import logging
from dataclasses import dataclass
from typing import Any

from samestep.data.order import DataOrder
from samestep.errors import InputError
from samestep.parallel import tree
from samestep.parallel.world import World
from samestep.randomness import derive
from samestep.task import Job, validation_sets

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    """Which data the platform has split among the hosts."""

    train: bool = False
    val: bool = False


@dataclass(frozen=True)
class EvaluationShare:
    batches: int
    turns: int
    """The most batches that any process has."""
    own: range
    first: int
    """The number of the batch that starts this host's data."""
    batch_size: int
    length: int

    def indices(self, number: int) -> list[int]:
        start = (number - self.first) * self.batch_size
        return list(range(start, min(start + self.batch_size, self.length)))


class _HostOrder(DataOrder):
    """The micro-batches at `positions` alone, from one host's share."""

    def __init__(self, length: int, sizes: list[int], positions: range, *others: Any) -> None:
        super().__init__(length, [sizes[position] for position in positions], *others)
        self._positions = positions

    def micro_batch(self, step: int, position: int) -> list[int]:
        # Another host's position is asked for only to try the task out, or for a pass that is thrown away.
        return super().micro_batch(step, self._positions.index(position) if position in self._positions else 0)


class DataAssignment:
    def __init__(self, job: Job, world: World, split: Split) -> None:
        """A collective if any data is split."""
        self._world, self._split, self._sort_key = world, split, job.sort_key
        own = (
            0 if job.train is None else len(job.train),
            {name: len(data) for name, data in validation_sets(job).items()},
        )
        by_host = world.gather(own)[:: world.rank_info.local_size] if split.train or split.val else [own]
        self._train_lengths = [lengths[0] for lengths in (by_host if split.train else [own])]
        self._val_lengths = [lengths[1] for lengths in (by_host if split.val else [own])]
        self.train_length = sum(self._train_lengths) or None

    def val_length(self, name: str) -> int:
        return sum(lengths[name] for lengths in self._val_lengths)

    def _place(self, is_split: bool) -> tuple[int, int, int]:
        """The share that this process reads, its rank among that share's readers, and their number."""
        world = self._world
        if not is_split:
            return 0, world.rank, world.size
        return world.rank // world.rank_info.local_size, world.rank_info.local_rank, world.rank_info.local_size

    def training_order(self, sizes: list[int], seed: int) -> DataOrder:
        if not self._split.train:
            if (length := self._train_lengths[0]) < sum(sizes):
                raise InputError(
                    f"batch_size is {sum(sizes)}, but the training set has only {length} samples. "
                    f"Set batch_size to {length} or less."
                )
            return DataOrder(length, sizes, seed, sort_key=self._sort_key)
        host, _, readers = self._place(True)
        starts = [tree.share(len(sizes), rank, self._world.size).start for rank in range(0, self._world.size, readers)]
        positions = [range(start, stop) for start, stop in zip(starts, [*starts[1:], len(sizes)], strict=True)]
        takes = [sum(sizes[position] for position in own) for own in positions]
        for number, (take, length) in enumerate(zip(takes, self._train_lengths, strict=True)):
            if not 0 < take <= length:
                raise InputError(
                    f"The data is split among the hosts, and host {number} would take {take} of its {length} samples "
                    "in each step. Choose batch_size and micro_batch_size so that it takes some, and has enough."
                )
        steps = min(length // take for take, length in zip(takes, self._train_lengths, strict=True))
        logger.warning(
            "The training data is split among the hosts, so the result depends on their number and on the split, and "
            "a resume is exact only with the same split. An epoch follows the shortest share: %d steps.",
            steps,
        )
        own_seed = derive(seed, "host", host)[0]
        return _HostOrder(self._train_lengths[host], sizes, positions[host], own_seed, steps, self._sort_key)

    def evaluation_share(self, name: str, batch_size: int, *, trial: bool) -> EvaluationShare:
        host, rank, readers = self._place(self._split.val)
        counts = [1 if trial else -(-lengths[name] // batch_size) for lengths in self._val_lengths]
        first, own = sum(counts[:host]), tree.share(counts[host], rank, readers)
        numbers = range(first + own.start, first + own.stop)
        turns = -(-max(counts) // readers)
        return EvaluationShare(sum(counts), turns, numbers, first, batch_size, self._val_lengths[host][name])
