"""Some samples of `Shards`, in their order there, so that they are still read by blocks."""

import zlib
from typing import TYPE_CHECKING, Any

import numpy as np

from samestep.data.blocks import Blocks
from samestep.data.indexed import IndexedData
from samestep.errors import InputError

if TYPE_CHECKING:
    from samestep.parallel.world import World


class Selection(IndexedData):
    def __init__(self, source: IndexedData, indices: Any = None) -> None:
        """Without `indices`, all of them."""
        self.source, self._indices = source, None
        if indices is not None:
            given = np.asarray(indices)
            if given.ndim != 1 or (given.size and (given.dtype.kind not in "iu" or given.min() < 0)):
                raise InputError("select() takes a list of sample numbers, from 0. For a mask: np.flatnonzero(mask).")
            self._indices = np.unique(given).astype(np.int64)

    def prepare(self, world: "World | None") -> None:
        self.source.prepare(world)
        len(self)

    def __len__(self) -> int:
        if self._indices is None:
            return len(self.source)
        if len(self._indices) and self._indices[-1] >= len(self.source):
            raise InputError(f"select() was given sample {self._indices[-1]}, and there are only {len(self.source)}.")
        return len(self._indices)

    def in_source(self, index: int) -> int:
        return index if self._indices is None else int(self._indices[index])

    def __getitem__(self, index: int) -> Any:
        return self.source[self.in_source(index)]

    def fetch(self, indices: list[int]) -> None:
        self.source.fetch(list(map(self.in_source, indices)))

    def parts(self) -> list[Any]:
        return [self.source]

    def describe(self) -> dict[str, Any]:
        own = {} if self._indices is None else {"checksum of the selection": f"{zlib.crc32(self._indices.data):08x}"}
        return self.source.describe() | own

    def locate(self, index: int) -> str | None:
        return self.source.locate(self.in_source(index))

    def first_fault(self) -> int | None:
        if (fault := self.source.first_fault()) is None or self._indices is None:
            return fault
        return int(found[0]) if len(found := np.flatnonzero(self._indices == fault)) else None

    def blocks(self, block: int | None) -> Blocks | None:
        if (blocks := self.source.blocks(block)) is None or self._indices is None:
            return blocks
        return Blocks(np.unique(self._indices.searchsorted(blocks.edges)), blocks.window)
