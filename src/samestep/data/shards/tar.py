"""WebDataset's tar files: neighbouring members whose names agree up to the first dot are one sample.

Names are only ever keys. Nothing is extracted to a path.
"""

import collections
import contextlib
import io
import tarfile
from array import array
from collections.abc import Iterator
from typing import Any

from samestep.data.indexed import SourceError
from samestep.data.shards.shard import Found, RangeReader, Shard, buffered

_APART = "its members lie apart in the archive. Write it again in the order of the names, as `tar --sort=name` does"
_TWICE = "it has two members of one name"
_LOST = "the archive is cut short or damaged here, and the rest is lost"


def _members(archive: tarfile.TarFile) -> Iterator[tuple[str, str, tarfile.TarInfo]]:
    """With their keys and endings. Hidden files, and WebDataset's own `__meta__`, are no part of a sample."""
    while (member := archive.next()) is not None:
        archive.members.clear()  # type: ignore[attr-defined]
        folder, slash, name = member.name.rpartition("/")
        stem, dot, ending = name.partition(".")
        top = member.name.partition("/")[0]
        if member.isreg() and stem and dot and not (top.startswith("__") and top.endswith(("__", "__MACOSX"))):
            yield folder + slash + stem, ending.lower(), member


class TarShard(Shard):
    part_noun = "member"

    def _scan(self, file: RangeReader, size: int) -> Found:
        source, starts, end = buffered(file), array("q"), 0
        faults = collections.defaultdict[str, list[int]](list)
        endings: list[set[str]] = []
        latest: dict[str, int] = {}
        key, is_whole = None, False
        with contextlib.suppress(tarfile.TarError), tarfile.TarFile(fileobj=source) as archive:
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
        content, sample = self._bytes(number), dict[str, Any]()
        archive = tarfile.TarFile(fileobj=io.BytesIO(content))
        for key, ending, member in _members(archive):
            sample["__key__"] = key
            if member.issparse():
                sample[ending] = archive.extractfile(member).read()  # type: ignore[union-attr]
            else:
                sample[ending] = content[member.offset_data : member.offset_data + member.size]
        # A transform may have a use for a sample with fewer members. A batch of the samples as they are has none.
        usual, options = self._details["usual"], self._options
        if len(sample) <= len(usual) and not options.has_transform and options.columns is None:
            raise self.lacks(number, next(ending for ending in usual if ending not in sample), sample)
        return self._chosen(number, sample)

    def locate(self, number: int) -> str:
        with contextlib.suppress(tarfile.TarError, SourceError, StopIteration):
            if number < self._details["found"]:
                key = next(_members(tarfile.TarFile(fileobj=io.BytesIO(self._bytes(number)))))[0]
                return f"{self.file.url}, key {key}"
        return super().locate(number)
