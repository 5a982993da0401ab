"""One file of samples. Each format says where its samples lie, and what their bytes mean."""

import bz2
import functools
import gzip
import hashlib
import io
import lzma
import os
import zlib
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from samestep.data.permutation import Ints
from samestep.data.shards.disk_cache import DiskCache
from samestep.data.shards.index import Index
from samestep.data.shards.store import ShardFile
from samestep.errors import InputError, SampleError

# The default order of stored runs follows from these two.
_BLOCK_SAMPLES, _BLOCK_BYTES = 1000, 4 << 20
_INDEX_VERSION = 1
_READ_BYTES = 8 << 20
_PAGE = 256


def pyarrow(purpose: str) -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"{purpose} needs pyarrow: pip install 'samestep[shards]'.") from None
    return pyarrow


UNPACKERS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".tgz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: pyarrow("Reading .zst files").CompressedInputStream(file, "zstd"),
}


@dataclass(frozen=True)
class Options:
    """The arguments of `Shards` that say how to read."""

    columns: tuple[str, ...] | None = None
    dtype: str | None = None
    length: int | None = None
    eos: int | None = None
    has_transform: bool = False


class Part(NamedTuple):
    """An entry of the cache."""

    name: str
    write: Callable[[BinaryIO], object]


class RangeReader(io.RawIOBase):
    """A file object over a function that reads a range."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._position = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        stop = self._size if size < 0 else min(self._position + size, self._size)
        content = self._read(self._position, stop)
        self._position += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)


class _Summing:
    """Reads ranges, and keeps the checksum of all up to the furthest."""

    def __init__(self, read: Callable[[int, int], bytes]) -> None:
        self._read, self._done, self.checksum = read, 0, 0

    def read(self, start: int, stop: int) -> bytes:
        while self._done < start and self.read(self._done, min(self._done + _READ_BYTES, start)):
            pass
        content = self._read(start, stop) if start < stop else b""
        if start <= self._done < start + len(content):
            self.checksum = zlib.crc32(memoryview(content)[self._done - start :], self.checksum)
            self._done = start + len(content)
        return content


class Found(NamedTuple):
    """What reading a file through has found."""

    samples: int
    body: "bytes | array[int]"
    """Unless the format says otherwise: each sample's first byte, and then the end of the last."""
    faults: dict[str, list[int]] | None = None
    """The samples that cannot be read, by reason. A lost end of the file counts as one sample."""
    details: dict[str, Any] | None = None


class Shard:
    noun, part_noun = "sample", "field"
    is_read_through = True
    """Whether the index needs all of a remote file."""

    def __init__(self, file: ShardFile, unpack: str | None, options: Options, cache: DiskCache) -> None:
        self.file, self._unpack, self._options, self._cache = file, unpack, options, cache
        identity = (_INDEX_VERSION, file, options.dtype, options.length, options.eos)
        self.key = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
        self.index = Index(cache.folder / "indexes" / self.key, self._make_index)
        self._block: int | None = None

    def load_index(self) -> None:
        header = self.index.header()
        self.samples, self.size, self.checksum = header["samples"], header["size"], header["checksum"]
        self._details: dict[str, Any] = header["details"]
        self.faults = {number: reason for reason, numbers in header["faults"].items() for number in numbers}

    def _make_index(self) -> tuple[dict[str, Any], bytes]:
        source, size, damage = _Summing(self.file.read), self.file.size, None
        if self._unpack:
            # Never from the cache, since only the unpacking can tell that the end is lost.
            with self._cache.explaining(), self._cache.scratch_file() as file:
                damage, size = self._write_unpacked(file), file.tell()
                file.flush()
                source = _Summing(lambda start, stop: os.pread(file.fileno(), stop - start, start))
                found = self._scan_if_any(source.read, size)
                source.read(size, size)
        elif self.is_read_through or not self.file.is_remote:
            found = self._scan_if_any(source.read, size)
            source.read(size, size)
        else:
            found = self._scan_if_any(self.file.read, size)
            source.checksum = zlib.crc32(bytes(found.body) + self.file.version.encode())
        samples, faults = found.samples, found.faults or {}
        if damage and not any(samples - 1 in numbers for numbers in faults.values()):
            samples, faults = samples + 1, faults | {damage: [samples]}
        header = {"samples": samples, "size": size, "checksum": f"{source.checksum:08x}", "faults": faults}
        return header | {"details": (found.details or {}) | {"found": found.samples}}, bytes(found.body)

    def _scan_if_any(self, read: Callable[[int, int], bytes], size: int) -> Found:
        return self._scan(RangeReader(read, size), size) if size else Found(0, b"")

    def _scan(self, file: RangeReader, size: int) -> Found:
        raise NotImplementedError

    def _write_unpacked(self, target: BinaryIO) -> str | None:
        """As much as there is. Returns what is wrong with the rest."""
        assert self._unpack is not None
        with UNPACKERS[self._unpack](buffered(RangeReader(self.file.read, self.file.size))) as source:
            while True:
                try:
                    content = source.read1(1 << 16)
                except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                    return f"the file is cut short or damaged here, and the rest is lost ({error})"
                if not content:
                    return None
                target.write(content)

    def block_edges(self, block: int | None) -> Ints:
        """The first sample of each block. What is fetched follows these blocks from now on."""
        self._block = block
        if self._unpack and block is None:  # it can only be fetched whole
            return np.zeros(1, np.int64)
        return np.arange(0, self.samples, self._block_samples())

    def _block_samples(self) -> int:
        if self._block:
            return self._block
        most = max(min(_BLOCK_SAMPLES, _BLOCK_BYTES * self.samples // max(self.size, 1)), 1)
        return -(-self.samples // -(-self.samples // most))

    def _number_at(self, place: int) -> int:
        """From the index's body."""
        page, inside = divmod(place, _PAGE)
        return _page(self.index, page)[inside]

    def _offset(self, number: int) -> int:
        return self._number_at(number)

    def _block_range(self, number: int) -> tuple[int, int]:
        first = number - number % (samples := self._block_samples())
        return self._offset(first), self._offset(min(first + samples, self._details["found"]))

    def part(self, number: int) -> Part | None:
        """What the cache must hold for this sample."""
        if self._unpack:
            return Part(self.key, self._write_unpacked)
        if not self.file.is_remote:
            return None
        start, stop = self._block_range(number)
        return Part(f"{self.key}-{start}-{stop}", lambda file: file.write(self.file.read(start, stop)))

    def _bytes(self, number: int) -> bytes:
        start, stop = self._offset(number), self._offset(number + 1)
        if (part := self.part(number)) is None:
            return self.file.read(start, stop)
        descriptor = self._cache.open(*part)
        try:
            return os.pread(descriptor, stop - start, start - (0 if self._unpack else self._block_range(number)[0]))
        finally:
            os.close(descriptor)

    def __getitem__(self, number: int) -> Any:
        if number in self.faults:
            raise SampleError(self.locate(number), self.faults[number])
        return self._sample(number)

    def _sample(self, number: int) -> Any:
        raise NotImplementedError

    def locate(self, number: int) -> str:
        return f"{self.file.url}, {self.noun} {number}"

    def lacks(self, number: int, name: object, sample: dict[str, Any]) -> SampleError:
        others = ", ".join(key for key in sample if key != "__key__") or "none"
        return SampleError(self.locate(number), f"it has no {self.part_noun} {name!r}, only {others}")

    def _chosen(self, number: int, sample: dict[str, Any]) -> dict[str, Any]:
        if (columns := self._options.columns) is None:
            return sample
        if missing := [name for name in columns if name not in sample]:
            raise self.lacks(number, missing[0], sample)
        return {name: value for name, value in sample.items() if name in columns or name == "__key__"}


def buffered(file: RangeReader) -> io.BufferedReader:
    return io.BufferedReader(file, _READ_BYTES)


@functools.lru_cache(maxsize=4096)
def _page(index: Index, page: int) -> "array[int]":
    content = index.body(8 * _PAGE * page, 8 * _PAGE * (page + 1))
    return array("q", content[: len(content) // 8 * 8])
