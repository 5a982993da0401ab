"""What `Shards`, `Packed` and `Mixture` tell a run, beyond what any map-style data set does."""

from typing import TYPE_CHECKING, Any

from samestep.data.blocks import DEFAULT_BLOCK, DEFAULT_WINDOW, Blocks, BlockShuffled, even_edges
from samestep.data.sequences import Arrangement, Sequence, Shuffled
from samestep.data.settings import ShuffleSettings
from samestep.errors import RunError

if TYPE_CHECKING:
    from samestep.parallel.world import World


class SourceError(RunError):
    """The data as a whole cannot be read. No sample is skipped for this, as the result would depend on the moment."""


class IndexedData:
    """Its length is known once it is prepared: by a run, whose processes share the work, or else at its first use."""

    is_prepared_later = True

    def __len__(self) -> int:
        raise NotImplementedError

    def prepare(self, world: "World | None") -> None:
        """A collective, given a world."""
        raise NotImplementedError

    def __getitem__(self, index: int) -> Any:
        raise NotImplementedError

    def __getitems__(self, indices: list[int]) -> list[Any]:
        self.fetch(indices)
        return [self[index] for index in indices]

    def fetch(self, indices: list[int]) -> None:
        """Bring what these samples need from a remote store, all at once."""

    def parts(self) -> list[Any]:
        """The data sets that it is made of."""
        return []

    def describe(self) -> dict[str, Any]:
        """Plain values that change when the samples do."""
        raise NotImplementedError

    def locate(self, index: int) -> str | None:
        """Where a sample comes from, for a message."""
        raise NotImplementedError

    def first_fault(self) -> int | None:
        """A sample that is already known to be unreadable."""
        raise NotImplementedError

    def blocks(self, block: int | None) -> Blocks | None:
        """The blocks to read by, of about this many samples. None if any sample is as near as any other."""
        return None

    def sequence(self, arrangement: Arrangement) -> Sequence:
        return _by_settings(self, arrangement)


def prepare(dataset: Any, world: "World | None") -> None:
    if isinstance(dataset, IndexedData):
        dataset.prepare(world)


def fetch(dataset: Any, indices: list[int]) -> None:
    if isinstance(dataset, IndexedData):
        dataset.fetch(indices)


def first_fault(dataset: Any) -> int | None:
    return dataset.first_fault() if isinstance(dataset, IndexedData) else None


def describe(dataset: Any) -> dict[str, Any]:
    return dataset.describe() if isinstance(dataset, IndexedData) else {"samples": len(dataset)}


def contains(dataset: Any, kind: type) -> bool:
    parts = dataset.parts() if isinstance(dataset, IndexedData) else []
    return isinstance(dataset, kind) or any(contains(part, kind) for part in parts)


def blocks_of(dataset: Any, shuffle: ShuffleSettings) -> Blocks | None:
    blocks = dataset.blocks(shuffle.block) if isinstance(dataset, IndexedData) else None
    if blocks is None and shuffle.asks_for_blocks:
        blocks = Blocks(even_edges(len(dataset), shuffle.block or DEFAULT_BLOCK), DEFAULT_WINDOW)
    return None if blocks is None else Blocks(blocks.edges, shuffle.window or blocks.window)


def sequence_of(dataset: Any, arrangement: Arrangement) -> Sequence:
    return dataset.sequence(arrangement) if isinstance(dataset, IndexedData) else _by_settings(dataset, arrangement)


def _by_settings(dataset: Any, arrangement: Arrangement) -> Sequence:
    if not arrangement.shuffle.enabled:
        return Sequence(len(dataset))
    if (blocks := blocks_of(dataset, arrangement.shuffle)) is None:
        return Shuffled(len(dataset), arrangement.seed)
    return BlockShuffled(blocks, arrangement.lanes, arrangement.seed)
