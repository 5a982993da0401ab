"""Parquet files. A row group is decoded once for a whole host, into an Arrow file in the cache that is then mapped.

A process without workers has nobody to share a local file's row groups with, and holds some in memory instead.
"""

import bisect
import collections
import functools
import os
import time
import zlib
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, BinaryIO

import numpy as np
from torch.utils.data import get_worker_info

from samestep.data.permutation import Ints
from samestep.data.shards.index import Index
from samestep.data.shards.shard import Found, Part, RangeReader, Shard, pyarrow
from samestep.errors import InputError, SampleError, suggest

_MOST_MAPPED = 2048
_mapped = collections.OrderedDict[str, tuple[dict[str, Any], int]]()
"""By its file in the cache, a row group's columns and the second of their last use. The oldest comes first."""
_MOST_HELD_BYTES, _MOST_IDLE_SECONDS = 512 << 20, 60


@dataclass
class _Held:
    columns: dict[str, Any]
    size: int
    rows_left: int
    last_used: int


_held: dict[str, _Held] = {}


def _has_room(second: int) -> bool:
    for path in [path for path, held in _held.items() if second - held.last_used > _MOST_IDLE_SECONDS]:
        del _held[path]
    return sum(held.size for held in _held.values()) < _MOST_HELD_BYTES


def _columns(table: Any) -> dict[str, Any]:
    columns = (column.chunk(0) if column.num_chunks == 1 else column for column in table.columns)
    return dict(zip(table.column_names, columns, strict=True))


def _arrow() -> Any:
    return pyarrow("Reading parquet files")


def _parsed(footer: bytes) -> Any:
    return _arrow().parquet.read_metadata(_arrow().BufferReader(b"PAR1" + footer))


@functools.lru_cache(maxsize=32)
def _metadata(index: Index, length: int) -> Any:
    return _parsed(index.body(0, length))


class ParquetShard(Shard):
    noun, part_noun, is_read_through = "row", "column", False

    def _scan(self, file: RangeReader, size: int) -> Found:
        """The body is the file's footer, so that it is not fetched again for each row group."""
        file.seek(max(size - 8, 0))
        tail = file.read()
        try:
            if tail[4:] != b"PAR1" or (length := int.from_bytes(tail[:4], "little") + 8) > size:
                raise ValueError("it has no footer")
            file.seek(size - length)
            metadata = _parsed(footer := file.read(length))
        except (ValueError, OSError) as error:
            return Found(1, b"", {f"the file is cut short or is not parquet ({error}), and all its rows are lost": [0]})
        groups = [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]
        details = {
            "groups": [0, *accumulate(groups)],
            "footer": length,
            "columns": metadata.schema.to_arrow_schema().names,
        }
        return Found(sum(groups), footer, details=details)

    def load_index(self) -> None:
        super().load_index()
        columns, known = self._options.columns, self._details.get("columns")
        self._groups = self._details.get("groups", [0, 1])
        self._prefix = f"{self.key}-{zlib.crc32(repr(columns).encode()):08x}"
        self._path = self._cache.path(self._prefix)
        if known is not None and self.samples and (missing := [name for name in columns or () if name not in known]):
            raise InputError(f"{self.file.url} has no column '{missing[0]}'. {suggest(missing[0], known)}")

    def schema(self) -> Any:
        return (
            _metadata(self.index, self._details["footer"]).schema.to_arrow_schema()
            if "footer" in self._details
            else None
        )

    def block_edges(self, block: int | None) -> Ints:
        groups = np.unique(self._groups)
        if block is None:
            return groups[:-1]
        return np.concatenate([np.arange(start, stop, block) for start, stop in pairwise(groups)])

    def part(self, number: int) -> Part:
        group = bisect.bisect_right(self._groups, number) - 1
        return Part(f"{self._prefix}-{group}", functools.partial(self._decode, group))

    def _decode(self, group: int, target: BinaryIO) -> None:
        table = self._table(group)
        with _arrow().ipc.new_stream(target, table.schema) as writer:
            writer.write_table(table)

    def _table(self, group: int) -> Any:
        arrow, columns = _arrow(), self._options.columns
        # On this thread alone: pyarrow's own do not survive the fork of a loader worker.
        try:
            source = arrow.parquet.ParquetFile(
                RangeReader(self.file.read, self.file.size),
                metadata=_metadata(self.index, self._details["footer"]),
                pre_buffer=False,
            )
            return source.read_row_group(group, columns and list(columns), use_threads=False)
        except MemoryError:
            raise
        except (arrow.ArrowException, OSError) as error:
            raise SampleError(f"{self.file.url}, row group {group}", f"it is damaged: {error}".strip()) from None

    def _sample(self, number: int) -> dict[str, Any]:
        group = bisect.bisect_right(self._groups, number) - 1
        path, second = f"{self._path}-{group}", int(time.monotonic())
        row, held = number - self._groups[group], _held.get(path)
        if (
            held is None
            and path not in _mapped
            and not (self.file.is_remote or get_worker_info())
            and _has_room(second)
        ):
            table = self._table(group)
            held = _held[path] = _Held(_columns(table), table.nbytes, len(table), second)
        if held is not None:
            held.rows_left, held.last_used = held.rows_left - 1, second
            if held.rows_left == 0:
                del _held[path]
            return {name: column[row].as_py() for name, column in held.columns.items()}
        columns, last_used = _mapped.get(path, (None, None))
        if columns is None or last_used != second:  # the cache need not hear of every row
            _mapped.pop(path, None)
            part = self.part(number)
            columns = columns if columns is not None and self._cache.touch(part.name) else self._map(part)
            _mapped[path] = columns, second
        return {name: column[row].as_py() for name, column in columns.items()}

    def _map(self, part: Part) -> dict[str, Any]:
        arrow = _arrow()
        # A file that is evicted keeps its room on the disk for as long as it is mapped.
        while _mapped and (len(_mapped) >= _MOST_MAPPED or not os.path.exists(next(iter(_mapped)))):  # noqa: PTH110
            _mapped.popitem(last=False)
        descriptor = self._cache.open(*part)
        try:
            with arrow.memory_map(f"/dev/fd/{descriptor}") as file:  # unlike Python's, it keeps no descriptor open
                table = arrow.ipc.open_stream(file.read_buffer()).read_all()
        finally:
            os.close(descriptor)
        return _columns(table)
