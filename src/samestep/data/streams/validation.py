"""A stream as a validation set. It is counted once, so that its batches can be fixed and shared out as any others."""

from typing import TYPE_CHECKING, Any

from samestep.data.indexed import IndexedData, SourceError
from samestep.data.streams.lanes import CHUNK, Chunk, Lane
from samestep.data.streams.splitting import check_same_everywhere, refuse_split_by_rank
from samestep.errors import InputError
from samestep.job import is_stream

if TYPE_CHECKING:
    from samestep.parallel.world import World


class ReadThrough(IndexedData):
    """Map-style over a stream. Going forward reads all that lies between, and going back begins again."""

    _samestep_most_workers = 1
    _samestep_reads_through = True

    def __init__(self, stream: Any, seed: int = 0) -> None:
        self._stream, self._seed = stream, seed
        self._length = -1
        self._checksums: list[int | None] = []
        self._chunk: Chunk | None = None

    def _count(self) -> None:
        refuse_split_by_rank(self._stream)
        lane, length, self._checksums = Lane(self._stream, 0, 1, self._seed), 0, []
        while length == CHUNK * len(self._checksums):
            chunk = lane.next_chunk(0)
            length += len(chunk.samples)
            self._checksums.append(chunk.cursor.checksum)
        if Lane(self._stream, 0, 1, self._seed).next_chunk(0).cursor.checksum != self._checksums[0]:
            raise InputError(
                "The validation stream gives other samples each time it is read, so they cannot be counted once each. "
                "Do not shuffle it, or give its shuffle a seed."
            )
        self._length = length

    def prepare(self, world: "World | None") -> None:
        if world is None:
            return self._count()
        with world.together():
            self._count()
        return check_same_everywhere((self._length, hash(tuple(self._checksums))), "validation", world)

    def __len__(self) -> int:
        if self._length < 0:
            self._count()
        return self._length

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return [self[index] for index in indices]

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        number, inside = divmod(index, CHUNK)
        if self._chunk is None or index <= self._latest:  # its user may have changed a sample that was given out
            self._lane, self._chunk = Lane(self._stream, 0, 1, self._seed), None
        while self._chunk is None or self._chunk.cursor.number < number:
            self._chunk = self._lane.next_chunk(0)
        if self._chunk.cursor.checksum != self._checksums[number]:
            raise SourceError(f"The validation stream has changed since the run's start, near sample {index}.")
        self._latest: int = index
        return self._chunk.samples[inside]

    def describe(self) -> dict[str, Any]:
        return {}

    def locate(self, index: int) -> str | None:
        return None

    def first_fault(self) -> int | None:
        return None


def as_map_style(dataset: Any, seed: int = 0) -> Any:
    return ReadThrough(dataset, seed) if is_stream(dataset) else dataset
