"""Documents laid end to end and cut into rows of one length. A row's place follows from their lengths alone."""

import functools
import hashlib
import logging
import operator
import zlib
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from samestep.data import indexed
from samestep.data.blocks import Blocks
from samestep.data.indexed import IndexedData, SourceError
from samestep.data.mixture import Mixture
from samestep.data.permutation import Ints
from samestep.data.reading import file_of
from samestep.data.shards.dataset import Shards
from samestep.data.shards.index import Index, make_together
from samestep.data.shards.tokens import TokenShard
from samestep.errors import InputError, SampleError
from samestep.job import is_stream
from samestep.parallel import tree

if TYPE_CHECKING:
    from samestep.parallel.world import World

logger = logging.getLogger(__name__)

Lengths = Callable[[], Any]
"""Reads the lengths of some neighbouring documents."""

IGNORED = -100
_FEWEST_ROWS = 128
"""In a stretch, of which only the last is padded. Stored runs depend on it."""
_UNREADABLE = -1
_MOST_FAILURES_IN_A_ROW = 200
_PROBED_DOCUMENTS = 64


class Packed(IndexedData):
    """Rows of `input_ids`, `position_ids` and `labels`. A document that does not fit goes on in the next row.

    A document is a sequence of token ids, or a dict with `input_ids` and perhaps `labels`.
    """

    def __new__(cls, documents: Any = None, length: Any = None, **more: Any) -> Any:
        if isinstance(documents, Mixture):
            packed = {name: cls(source, length, **more) for name, source in documents.sources.items()}
            return _MixtureOfDocuments(packed, documents.weights)
        return super().__new__(cls)

    def __init__(self, documents: Any, length: int, *, pad_id: int = 0) -> None:
        if is_stream(documents) or not (hasattr(documents, "__getitem__") and hasattr(documents, "__len__")):
            raise InputError(
                f"Packed needs a map-style data set of documents, not a {type(documents).__name__}. "
                "Read the files with samestep.Shards."
            )
        if not hasattr(length, "__index__") or operator.index(length) < 2:
            raise InputError(f"The length of Packed is the tokens in a row, at least 2, and not {length!r}.")
        self.documents, self.length, self.pad_id = documents, operator.index(length), pad_id
        self._stored: list[Index] = []
        self._rows = np.empty(0, np.int64)

    def prepare(self, world: "World | None") -> None:
        """The documents are cut into stretches that no row crosses, so that a row never needs another's blocks."""
        indexed.prepare(self.documents, world)
        parts = self._stored_lengths(world) if isinstance(self.documents, Shards) else self._shared_lengths(world)
        digest, first = hashlib.sha256(), 0
        self._faulty: int | None = None
        for lengths in (part() for part in parts):  # one file's at a time
            digest.update(lengths.data)
            if self._faulty is None and len(faulty := np.flatnonzero(lengths == _UNREADABLE)):
                self._faulty = first + int(faulty[0])
            first += len(lengths)
        self._checksum = digest.hexdigest()[:32]
        self._starts = starts = self._first_tokens(parts)
        self.tokens, least = int(starts[-1]), _FEWEST_ROWS * self.length
        self._source = self.documents.blocks(None) if isinstance(self.documents, IndexedData) else None
        cuts = [0]
        for start in starts[self._source.edges].tolist() if self._source else ():
            cuts += [start] if start - cuts[-1] >= least and self.tokens - start >= least else []
        self._cuts = np.array([*cuts, self.tokens])
        self._rows = np.append(0, np.cumsum(-(-np.diff(self._cuts) // self.length)))

    def _shared_lengths(self, world: "World | None") -> list[Lengths]:
        if world is None:
            return [self._measure(range(len(self.documents))).view]
        with world.together():
            own = self._measure(tree.share(len(self.documents), world.rank, world.size))
        return [part.view for part in world.gather(own)]

    def _stored_lengths(self, world: "World | None") -> list[Lengths]:
        """Kept for each file. A transform is known by its name, and by the lengths that it gives some documents."""
        shards, first = self.documents.shards(), 0
        if self.documents.transform is None and all(type(shard) is TokenShard and not shard.faults for shard in shards):
            return [shard.lengths for shard in shards]  # type: ignore[attr-defined]
        probe, self._stored = "", []
        if world is None:
            probe = self._probe()
        else:
            with world.together():
                probe = self._probe() if world.is_first else ""
            probe = world.broadcast(probe)
        for shard in shards:
            own = range(first, first := first + shard.samples)
            path = shard.index.path.with_name(f"{shard.key}-lengths-{probe}")
            self._stored.append(Index(path, functools.partial(self._as_stored, own)))
        if world is not None:
            make_together(self._stored, world, "Counting the tokens of")
        for index in self._stored:
            index.header()
        return [functools.partial(_read, index, own.samples) for own, index in zip(shards, self._stored, strict=True)]

    def _as_stored(self, numbers: range) -> tuple[dict[str, Any], bytes]:
        return {}, self._measure(numbers).tobytes()

    def _probe(self) -> str:
        lengths = self._measure(range(min(len(self.documents), _PROBED_DOCUMENTS)))
        name = getattr(self.documents.transform, "__qualname__", "")
        return f"{zlib.crc32(name.encode() + lengths.tobytes()):08x}"

    def _measure(self, numbers: range) -> Any:
        lengths, failures = np.empty(len(numbers), np.int32), 0
        for place, number in enumerate(numbers):
            try:
                lengths[place], failures = len(self._document(number)[0]), 0
            except (InputError, SourceError, MemoryError):
                raise
            except Exception as error:
                lengths[place], failures = _UNREADABLE, failures + 1
                if failures == min(_MOST_FAILURES_IN_A_ROW, len(self.documents)):
                    reason = error.reason if isinstance(error, SampleError) else f"{type(error).__name__}: {error}"
                    raise InputError(
                        f"Packed cannot read {failures} documents in a row, up to {self._name(number)}: {reason}"
                    ) from None
        return lengths

    def _first_tokens(self, parts: list[Lengths]) -> Ints:
        """Of each document, and then the end. For shards they are mapped from a file, so a host holds them once."""
        if not isinstance(self.documents, Shards) or not parts:
            return np.concatenate(list(_running_totals(parts)))
        path = self.documents.shards()[0].index.path.with_name(f"starts-{self._checksum}")
        Index(path, lambda: ({}, (totals.tobytes() for totals in _running_totals(parts)))).header()
        return np.memmap(path, np.int64, "r", shape=len(self.documents) + 1).view(np.ndarray)

    def _name(self, number: int) -> str:
        return file_of(self.documents, number) or f"document {number}"

    def _document(self, number: int) -> tuple[Ints, Ints]:
        """Its tokens and labels."""
        document = self.documents[number]
        fields = document if isinstance(document, Mapping) else {"input_ids": document}
        if "input_ids" not in fields or isinstance(fields["input_ids"], str | bytes):
            raise InputError(
                f"Packed needs token ids, or a dict with input_ids, and {self._name(number)} is {repr(document)[:80]}. "
                "Tokenise it in the data set, or in the transform of Shards."
            )
        ids = _numbers(fields["input_ids"])
        labels = ids if fields.get("labels") is None else _numbers(fields["labels"])
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu") or labels.shape != ids.shape:
            raise SampleError(self._name(number), "input_ids must be one row of whole numbers, and labels as long")
        return ids, labels

    def __len__(self) -> int:
        if not len(self._rows):
            self.prepare(None)
        return int(self._rows[-1])

    def _span(self, index: int) -> tuple[int, int, range]:
        """A row's first token and its end, among all tokens, and the documents that hold them."""
        index = range(len(self))[index]
        stretch = self._rows.searchsorted(index, "right") - 1
        start = int(self._cuts[stretch] + (index - self._rows[stretch]) * self.length)
        stop = min(start + self.length, int(self._cuts[stretch + 1]))
        return start, stop, range(self._starts.searchsorted(start, "right") - 1, self._starts.searchsorted(stop))

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        start, stop, numbers = self._span(index)
        ids, labels = np.full(self.length, self.pad_id, np.int64), np.full(self.length, IGNORED, np.int64)
        positions = np.arange(self.length)
        positions[stop - start :] -= stop - start  # the padding is a document too, so that nothing looks at it
        for number in numbers:
            first, last = self._starts[number : number + 2].tolist()
            if first == last:
                continue
            own_ids, own_labels = self._checked_document(number, last - first)
            part = slice(max(start - first, 0), min(stop, last) - first)
            place = slice(first + part.start - start, first + part.stop - start)
            ids[place], labels[place] = own_ids[part], own_labels[part]
            labels[place.start] = IGNORED  # it would be predicted from the document before
            positions[place] -= place.start
        row = {"input_ids": ids, "position_ids": positions, "labels": labels}
        return {name: torch.from_numpy(values) for name, values in row.items()}

    def _checked_document(self, number: int, length: int) -> tuple[Ints, Ints]:
        try:
            ids, labels = self._document(number)
        except (InputError, SourceError, SampleError, MemoryError):
            raise
        except Exception as error:
            raise SampleError(self._name(number), f"{type(error).__name__}: {error}") from error
        if len(ids) != length:
            for index in self._stored:
                index.path.unlink(missing_ok=True)
            raise SourceError(
                f"Packed has counted {length} token(s) in {self._name(number)}, which now has {len(ids)}. A document's "
                "length must not be random. If the tokeniser has changed, run again: the tokens are then counted anew."
            )
        return ids, labels

    def fetch(self, indices: list[int]) -> None:
        if isinstance(self.documents, IndexedData):
            self.documents.fetch([number for index in indices for number in self._span(index)[2]])

    def parts(self) -> list[Any]:
        return [self.documents]

    def blocks(self, block: int | None) -> Blocks | None:
        len(self)
        if self._source is None:
            return None
        window = max(self._source.window * (len(self._rows) - 1) // max(len(self._source.edges) - 1, 1), 2)
        if block is None:
            return Blocks(self._rows, window)
        starts = [np.arange(start, stop, block) for start, stop in pairwise(self._rows)]
        return Blocks(np.concatenate([*starts, self._rows[-1:]]), window)

    def describe(self) -> dict[str, Any]:
        len(self)
        own = {"row length": self.length, "pad_id": self.pad_id, "checksum of the lengths": self._checksum}
        return own | {"documents": indexed.describe(self.documents)}

    def locate(self, index: int) -> str:
        numbers = self._span(index)[2]
        return self._name(numbers[0]) + (f", and the next {len(numbers) - 1}" if len(numbers) > 1 else "")

    def first_fault(self) -> int | None:
        if not len(self) or self._faulty is None:
            return None
        stretch = self._cuts.searchsorted(token := self._starts[self._faulty], "right") - 1
        return int(self._rows[stretch] + (token - self._cuts[stretch]) // self.length)


def _read(index: Index, documents: int) -> Any:
    return np.frombuffer(index.body(0, 4 * documents), np.int32)


def _running_totals(parts: list[Lengths]) -> Iterator[Ints]:
    """One token stands in for a document that cannot be read, so that its row fails as any bad sample does."""
    yield (totals := np.zeros(1, np.int64))
    for lengths in (part() for part in parts):
        if len(lengths):
            yield (totals := totals[-1] + np.cumsum(np.abs(lengths), dtype=np.int64))


def _numbers(values: Any) -> Any:
    return values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)


class _MixtureOfDocuments(Mixture):
    """`Packed(Mixture(...))`. Each source is packed by itself, and the weights stay shares of the documents."""

    def shares(self) -> dict[str, float]:
        if self.weights is None:
            return super().shares()
        return {name: weight * _rows_for_a_document(self.sources[name]) for name, weight in self.weights.items()}


def _rows_for_a_document(packed: Any) -> float:
    if isinstance(packed, Packed):
        return len(packed) / len(packed.documents) if len(packed) else 1.0
    weights = packed.weights or {name: len(own) / _rows_for_a_document(own) for name, own in packed.sources.items()}
    return sum(packed.shares().values()) / sum(weights.values())
