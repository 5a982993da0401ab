"""Which process reads which samples.

Ordinarily every process sees all the data. Where a platform has split it among the hosts, each host draws its
ranks' micro-batches from its own share, and the result then depends on the hosts.
"""

import logging
import zlib
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from samestep.data.blocks import Blocks, BlockShuffled
from samestep.data.indexed import IndexedData, blocks_of, sequence_of
from samestep.data.mixture import Mixture
from samestep.data.order import DataOrder
from samestep.data.sequences import Arrangement, Repeating, Weighted
from samestep.errors import InputError
from samestep.job import Job, is_stream, validation_sets
from samestep.pace import Pace, Place
from samestep.parallel import tree
from samestep.parallel.world import World
from samestep.randomness import derive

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
    stride: Fraction = Fraction(1)
    """From one batch to the next, if some are left out."""

    def indices(self, number: int) -> list[int]:
        start = int((number - self.first) * self.stride) * self.batch_size
        return list(range(start, min(start + self.batch_size, self.length)))


class _HostOrder(DataOrder):
    """The micro-batches at `positions` alone, from one host's share."""

    def __init__(self, length: int, sizes: list[int], positions: list[int], seed: int, **others: Any) -> None:
        super().__init__(length, [sizes[position] for position in positions], seed, **others)
        self._positions, self._share = positions, Fraction(self.batch_size, sum(sizes))
        self.steps_per_epoch = self.pace.length // sum(sizes)

    def place(self, step: int) -> Place:
        epoch, offset, seen, _ = self.pace.place(step)
        return Place(epoch, int(offset * self._share), int(seen * self._share), self.batch_size)

    def micro_batch(self, step: int, position: int) -> list[int]:
        # Another host's position is asked for only to try the task out, or for a pass that is thrown away.
        return super().micro_batch(step, self._positions.index(position) if position in self._positions else 0)


class DataAssignment:
    def __init__(self, job: Job, world: World, split: Split, stream_length: int | None = None) -> None:
        """A collective if any data is split."""
        self._world, self._split, self._job = world, split, job
        self.contents: dict[str, Any] = {}
        """What is known of the data beyond its length. All processes must agree on it, and so must a resume."""
        with world.together():
            length = 0 if job.train is None else stream_length if is_stream(job.train) else len(job.train)
            self._weights = None if job.train is None else _checked_weights(job, length or 0)
        own = (length or 0, {name: len(data) for name, data in validation_sets(job).items()})
        by_host = world.gather(own)[:: world.rank_info.local_size] if split.train or split.val else [own]
        self._train_lengths = [lengths[0] for lengths in (by_host if split.train else [own])]
        self._val_lengths = [lengths[1] for lengths in (by_host if split.val else [own])]
        self.train_length = sum(self._train_lengths) or None
        sets = {} if split.val else {f"validation data {n}".strip(): data for n, data in validation_sets(job).items()}
        sets |= {} if split.train else {"training data": job.train}
        self.contents |= {name: data.describe() for name, data in sets.items() if isinstance(data, IndexedData)}
        if self._weights is not None and not split.train:
            self.contents["checksum of sample_weights"] = f"{zlib.crc32(self._weights.data):08x}"

    def val_length(self, name: str) -> int:
        return sum(lengths[name] for lengths in self._val_lengths)

    def _place(self, is_split: bool) -> tuple[int, int, int]:
        """The share that this process reads, its rank among that share's readers, and their number."""
        world = self._world
        if not is_split:
            return 0, world.rank, world.size
        return world.rank // world.rank_info.local_size, world.rank_info.local_rank, world.rank_info.local_size

    def _host_positions(self, count: int) -> list[list[int]]:
        size, local_size = self._world.size, self._world.rank_info.local_size
        hosts = (range(first, first + local_size) for first in range(0, size, local_size))
        return [sorted(position for rank in ranks for position in tree.share(count, rank, size)) for ranks in hosts]

    def epoch_length(self, sizes: list[int]) -> int:
        """The samples that an epoch can take from."""
        if not self._split.train:
            if (length := self._train_lengths[0]) < sum(sizes):
                raise InputError(
                    f"batch_size is {sum(sizes)}, but the training set has only {length} samples. "
                    f"Set batch_size to {length} or less."
                )
            return length
        takes = [sum(sizes[position] for position in own) for own in self._host_positions(len(sizes))]
        for number, (take, length) in enumerate(zip(takes, self._train_lengths, strict=True)):
            if not 0 < take <= length:
                raise InputError(
                    f"The data is split among the hosts, and host {number} would take {take} of its {length} samples "
                    "in each step. Choose batch_size and micro_batch_size so that it takes some, and has enough."
                )
        length = min(length * sum(sizes) // take for take, length in zip(takes, self._train_lengths, strict=True))
        logger.warning(
            "The training data is split among the hosts, so the result depends on their number and on the split, and "
            "a resume is exact only with the same split. An epoch follows the shortest share: %d steps.",
            length // sum(sizes),
        )
        return length

    def training_order(
        self, sizes: list[int], pace: Pace, arrangement: Arrangement, overfit: int | None = None
    ) -> DataOrder:
        host, data = self._place(self._split.train)[0], self._job.train
        if self._split.train:  # a host has all of its share at hand, so one lane will do
            arrangement = replace(arrangement, seed=derive(arrangement.seed, "host", host)[0], lanes=np.zeros(1, int))
        sequence = sequence_of(data, arrangement) if self._weights is None else self._weighted(arrangement)
        sequence = sequence if overfit is None else Repeating(sequence, overfit)
        others: Any = {"pace": pace, "sequence": sequence, "lanes": arrangement.lanes, "sort_key": self._job.sort_key}
        if self._split.train:
            return _HostOrder(len(data), sizes, self._host_positions(len(sizes))[host], arrangement.seed, **others)
        return DataOrder(len(data), sizes, arrangement.seed, **others)

    def _weighted(self, arrangement: Arrangement) -> Weighted:
        assert self._weights is not None
        sequence = Weighted(self._weights, arrangement.seed)
        if (blocks := blocks_of(self._job.train, arrangement.shuffle)) is not None:
            slots = Blocks(sequence.slot_edges(blocks.edges), blocks.window)
            sequence.draw_by(BlockShuffled(slots, arrangement.lanes, arrangement.seed))
        return sequence

    def evaluation_share(
        self, name: str, batch_size: int, *, trial: bool, most: int | None = None, spreads: bool = True
    ) -> EvaluationShare:
        """With `most`, only so many batches: the first, unless it `spreads` them over the data."""
        host, rank, readers = self._place(self._split.val)
        whole = [-(-lengths[name] // batch_size) for lengths in self._val_lengths]
        counts = [1 if trial else min(count, -(-(most or sum(whole)) * count // sum(whole))) for count in whole]
        stride = Fraction(whole[host], counts[host]) if spreads and counts[host] else Fraction(1)
        first, own = sum(counts[:host]), tree.share(counts[host], rank, readers)
        numbers = range(first + own.start, first + own.stop)
        turns = -(-max(counts) // readers)
        return EvaluationShare(sum(counts), turns, numbers, first, batch_size, self._val_lengths[host][name], stride)


def _checked_weights(job: Job, length: int) -> NDArray[np.float64] | None:
    if (given := job.sample_weights) is None:
        return None
    if isinstance(job.train, Mixture):
        raise InputError("A Mixture draws by its own weights, so the job cannot have sample_weights too.")
    try:
        weights = np.ascontiguousarray(
            given.detach().cpu().double() if isinstance(given, Tensor) else given, np.float64
        )
    except (TypeError, ValueError):
        raise InputError(f"sample_weights must be a list or array of numbers, not {repr(given)[:60]}.") from None
    if weights.shape != (length,):
        raise InputError(
            f"sample_weights has the shape {weights.shape}, and needs one number for each of the {length} training "
            "samples. From the weights of classes: class_weights[labels]."
        )
    if len(faulty := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise InputError(f"sample_weights[{faulty[0]}] is {weights[faulty[0]]}. Each must be finite and not negative.")
    if not 0 < weights.sum() < np.inf:
        raise InputError(f"The sample_weights add up to {weights.sum()}, so nothing can be drawn.")
    return weights
