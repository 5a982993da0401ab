"""One small column of all samples, such as their labels. It is read once, and kept beside the index."""

import functools
import json
import os
import random
import zlib
from collections.abc import Iterator
from typing import Any

from samestep.data.shards.dataset import Shards
from samestep.data.shards.index import Index
from samestep.data.shards.parquet import ParquetShard
from samestep.data.shards.shard import Shard
from samestep.errors import SampleError


def read_column(files: Any, name: str) -> Iterator[Any]:
    """Bytes become text, and a sample that cannot be read has None."""
    indexes = []
    for shard in Shards(files, columns=[name]).shards():
        path = shard.index.path.with_name(f"{shard.key}-column-{zlib.crc32(name.encode()):08x}")
        indexes.append(Index(path, functools.partial(_read, shard, name)))
    for index in random.Random(os.getpid()).sample(indexes, len(indexes)):  # so a host's processes share the work
        index.header()
    return (value for index in indexes for value in index.header()["values"])


def _read(shard: Shard, name: str) -> tuple[dict[str, Any], bytes]:
    values = []
    for number in range(shard.samples):
        try:
            value = shard[number][name]
        except SampleError:
            value = None
        values.append(value if isinstance(value, int | float | list | None) else as_text(value))
    return {"values": values}, b""


def as_text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def class_names(shards: Shards, name: str) -> list[str] | None:
    """Those that Hugging Face's `datasets` has noted for a column of numbers."""
    first = shards.shards()[0]
    schema = first.schema() if isinstance(first, ParquetShard) else None
    noted = json.loads(((schema and schema.metadata) or {}).get(b"huggingface", b"{}"))
    feature = noted.get("info", {}).get("features", {}).get(name)
    return feature.get("names") if isinstance(feature, dict) else None
