"""What is kept about a file once it has been read through, and how a job's hosts share that work.

An index file holds a body, which is read in parts when it is needed, then a JSON header, then that header's length.
"""

import itertools
import json
import logging
import os
import uuid
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from samestep.errors import InputError

if TYPE_CHECKING:
    from samestep.parallel.world import World

logger = logging.getLogger(__name__)

_FILES_IN_A_MESSAGE = 32


class Index(NamedTuple):
    path: Path
    make: Callable[[], tuple[dict[str, Any], bytes | Iterable[bytes]]]
    """Returns the header and the body."""

    def header(self) -> dict[str, Any]:
        """An index that is absent, or cut short, is made now."""
        try:
            with self.path.open("rb") as file:
                file.seek(-12, os.SEEK_END)
                length, checksum = int.from_bytes(file.read(8)), int.from_bytes(file.read(4))
                file.seek(-12 - length, os.SEEK_END)
                if zlib.crc32(text := file.read(length)) == checksum:
                    return json.loads(text)
        except (OSError, ValueError, OverflowError):
            pass
        header, body = self.make()
        text = json.dumps(header).encode()
        end = text + len(text).to_bytes(8) + zlib.crc32(text).to_bytes(4)
        self.write(itertools.chain([body] if isinstance(body, bytes) else body, [end]))
        return json.loads(text)

    def body(self, start: int, stop: int) -> bytes:
        if not self.path.exists():  # the cache was cleared during the run
            self.header()
        with self.path.open("rb", buffering=0) as file:
            return os.pread(file.fileno(), stop - start, start)

    def write(self, parts: Iterable[bytes]) -> None:
        partial = self.path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path)
        except OSError as error:
            if partial.exists():
                partial.unlink()
            raise InputError(
                f"Cannot keep an index in {self.path.parent}: {error.strerror}. Give Shards another cache_dir."
            ) from None


def make_together(indexes: list[Index], world: "World", doing: str) -> None:
    """A collective. Each index is made by one process, and sent to the hosts that lack it.

    Indexes of the same name are equal. A host with its own copy of a file has another name for it, and reads it itself.
    """
    by_name, info = {index.path.name: index for index in indexes}, world.rank_info
    speaks = info.local_rank == 0
    hosts = world.gather((info.local_size, {name: i.path.exists() for name, i in by_name.items()}) if speaks else None)
    lacking: dict[str, list[int]] = {}
    senders: dict[str, int] = {}
    for rank, (_, known) in ((rank, host) for rank, host in enumerate(hosts) if host):
        for name, is_there in known.items():
            if is_there:
                senders.setdefault(name, rank)
            else:
                lacking.setdefault(name, []).append(rank)
    if not lacking:
        return
    new = [name for name in lacking if name not in senders]
    if new:
        logger.info("%s %d file(s). That is done once.", doing, len(new))
    own = []
    for turn, name in enumerate(new):
        rounds, host = divmod(turn, len(lacking[name]))
        first = senders[name] = lacking[name].pop(host)
        if (first + rounds % hosts[first][0]) % world.size == world.rank:  # type: ignore[index]
            own.append(name)
    with world.together():
        for name in filter(by_name.__contains__, own):
            by_name[name].header()

    for sender in sorted(set(senders.values())):
        names = [name for name, ranks in lacking.items() if ranks and senders[name] == sender]
        for start in range(0, len(names), _FILES_IN_A_MESSAGE):
            message = {}
            with world.defer_errors():
                for name in names[start : start + _FILES_IN_A_MESSAGE] if world.rank == sender else ():
                    by_name[name].header()
                    message[name] = by_name[name].path.read_bytes()
            message = world.broadcast(message, sender)
            with world.defer_errors():
                for name in (name for name in message if world.rank in lacking[name]):
                    by_name[name].write([message[name]])
    world.raise_failures()
