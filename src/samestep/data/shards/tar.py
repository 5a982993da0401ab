"""WebDataset's tar files: neighbouring members whose names agree up to the first dot are one sample.

Names are only ever keys. Nothing is extracted to a path.
"""

import collections
import contextlib
import io
import re
import struct
import tarfile
from array import array
from collections.abc import Iterator
from typing import Any, BinaryIO

from samestep.data.indexed import SourceError
from samestep.data.shards.shard import Found, RangeReader, Shard, buffered

_HEADER = struct.Struct("100s24x12s20xc188xc")  # the name, the size, the kind, and the first byte of the name's prefix
_OVERRIDES = re.compile(rb" (path|size|GNU\.sparse\.\w+)=")  # in an extended header
_APART = "its members lie apart in the archive. Write it again in the order of the names, as `tar --sort=name` does"
_TWICE = "it has two members of one name"
_LOST = "the archive is cut short or damaged here, and the rest is lost"


def _key_and_ending(name: str) -> tuple[str, str] | None:
    """Hidden files, and WebDataset's own `__meta__`, are no part of a sample."""
    folder, slash, last = name.rpartition("/")
    stem, dot, ending = last.partition(".")
    is_meta = name.startswith("__") and name.partition("/")[0].endswith(("__", "__MACOSX"))
    return (folder + slash + stem, ending.lower()) if stem and dot and not is_meta else None


def _members(archive: tarfile.TarFile) -> Iterator[tuple[str, str, tarfile.TarInfo]]:
    """With their keys and endings."""
    while (member := archive.next()) is not None:
        archive.members.clear()  # type: ignore[attr-defined]
        if member.isreg() and (named := _key_and_ending(member.name)):
            yield *named, member


def _plain_files(content: bytes) -> list[tuple[str, bytes]] | None:
    """Names and contents, ten times as fast as tarfile, which has checked these headers for the index.

    None if a header is of any but the simplest kind.
    """
    files, position = [], 0
    while position < len(content):
        name, digits, kind, prefix = _HEADER.unpack_from(content, position)
        if kind not in b"0x" or prefix != b"\0" or not (digits := digits.strip(b" \0")).isdigit():
            return None
        start, size = position + tarfile.BLOCKSIZE, int(digits, 8)
        data, position = content[start : start + size], start + size + -size % tarfile.BLOCKSIZE
        if kind == b"0":
            files.append((name.partition(b"\0")[0].decode(errors="surrogateescape"), data))
        elif _OVERRIDES.search(data):
            return None
    return files


def _files(content: bytes) -> list[tuple[str, bytes]]:
    if (files := _plain_files(content)) is not None:
        return files
    archive = _archive(io.BytesIO(content))
    return [(member.name, archive.extractfile(member).read()) for member in archive if member.isreg()]  # type: ignore[union-attr]


def _archive(file: BinaryIO) -> tarfile.TarFile:
    return tarfile.TarFile(fileobj=file, encoding="utf-8")


class TarShard(Shard):
    part_noun = "member"

    def _scan(self, file: RangeReader, size: int) -> Found:
        source, starts, end = buffered(file), array("q"), 0
        faults = collections.defaultdict[str, list[int]](list)
        endings: list[set[str]] = []
        latest: dict[str, int] = {}
        key, is_whole = None, False
        with contextlib.suppress(tarfile.TarError), _archive(source) as archive:
            for own_key, ending, member in _members(archive):
                if own_key != key:
                    key, earlier = own_key, latest.get(own_key)
                    if earlier is not None and ending not in endings[earlier]:  # otherwise a key that is used again
                        faults[_APART] += [earlier, len(starts)]
                    latest[key] = len(starts)
                    starts.append(member.offset)
                    endings.append(set())
                elif ending in endings[-1]:
                    faults[_TWICE].append(len(starts) - 1)
                endings[-1].add(ending)
                end = archive.offset
            # tarfile takes a missing or damaged header for the end, but a real end is zeros.
            source.seek(archive.offset)
            is_whole = archive.offset < size and not any(part.strip(b"\0") for part in iter(source.read1, b""))
        if not is_whole:
            starts = starts or array("q", [0])
            faults[_LOST].append(len(starts) - 1)
        usual = collections.Counter(tuple(sorted(own)) for own in endings).most_common(1)
        details = {"usual": usual[0][0] if usual else []}
        return Found(len(starts), starts + array("q", [min(end, size)]), faults, details)

    def _sample(self, number: int) -> dict[str, Any]:
        sample: dict[str, Any] = {}
        for name, content in _files(self._bytes(number)):
            if named := _key_and_ending(name):
                sample["__key__"], sample[named[1]] = named[0], content
        # A transform may have a use for a sample with fewer members. A batch of the samples as they are has none.
        usual, options = self._details["usual"], self._options
        if len(sample) <= len(usual) and not options.has_transform and options.columns is None:
            raise self.lacks(number, next(ending for ending in usual if ending not in sample), sample)
        return self._chosen(number, sample)

    def locate(self, number: int) -> str:
        with contextlib.suppress(tarfile.TarError, SourceError, StopIteration):
            if number < self._details["found"]:
                key = next(_members(_archive(io.BytesIO(self._bytes(number)))))[0]
                return f"{self.file.url}, key {key}"
        return super().locate(number)
