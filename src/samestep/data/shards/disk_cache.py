"""Fetched, unpacked and decoded parts of shards on the local disk, shared by all processes of a host.

An entry appears by a rename, so it is whole or absent. The only locks are the kernel's, which a kill releases.
"""

import collections
import contextlib
import fcntl
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from samestep.data.indexed import SourceError

logger = logging.getLogger(__name__)

_PARTIAL = ".partial"
_FILLED_AFTER_EVICTION = 0.9  # so that the folder is not listed for every new entry
# A power cut can leave a name with other content. Flushing each entry is slow, so each boot has names of its own.
_BOOT_FILE = Path("/proc/sys/kernel/random/boot_id")
_BOOT = _BOOT_FILE.read_text()[:8] if _BOOT_FILE.exists() else ""


class DiskCache:
    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit
        self._entries = str(folder / "parts")
        self._made_lately = collections.deque[str](maxlen=200)
        self._has_warned = False

    def path(self, name: str) -> str:
        return f"{self._entries}/{_BOOT}-{name}"

    def touch(self, name: str) -> bool:
        """Mark an entry as used, if it is there."""
        try:
            os.utime(self.path(name))
        except OSError:
            return False
        return True

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SourceError(
                f"Cannot use the cache in {self.folder}: {error.strerror or error}. "
                "Give Shards another cache_dir, or a cache_size that the disk has room for."
            ) from None

    def scratch_file(self) -> BinaryIO:
        """It has no name, so a kill leaves nothing behind."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=self.folder)

    def open(self, name: str, write: Callable[[BinaryIO], object]) -> int:
        """A descriptor, which stays valid if the entry is evicted. `write` makes an entry that is not there."""
        with self.explaining():
            while True:
                with contextlib.suppress(FileNotFoundError):
                    descriptor = os.open(self.path(name), os.O_RDONLY)
                    self.touch(name)
                    return descriptor
                if (made := self._make(name, write)) is not None:
                    return made

    def _make(self, name: str, write: Callable[[BinaryIO], object]) -> int | None:
        """None if another process was making it meanwhile."""
        path, partial = Path(self.path(name)), Path(self.path(name) + _PARTIAL)
        path.parent.mkdir(parents=True, exist_ok=True)
        with _locked(partial) as file:
            if not _is_at(file, partial):
                return None
            try:
                if path.exists():
                    partial.unlink()
                    return None
                file.truncate()
                write(file)
                file.flush()
                if not _BOOT:
                    os.fsync(file.fileno())
                self._publish(partial, path, os.fstat(file.fileno()).st_size)
            except BaseException:
                if _is_at(file, partial):
                    partial.unlink()
                raise
            self._warn_if_too_small(name)
            return os.dup(file.fileno())

    def _publish(self, partial: Path, path: Path, size: int) -> None:
        """A kill can only leave the count too high, and the next eviction puts that right."""
        with _locked(self.folder / "bytes-used") as count:
            used = int.from_bytes(stored) if len(stored := count.read(8)) == 8 else None
            if used is None or used + size > self.limit:
                used = self._evict(int(self.limit * _FILLED_AFTER_EVICTION) - size)
            os.pwrite(count.fileno(), (used + size).to_bytes(8), 0)
            partial.replace(path)

    def _evict(self, room: int) -> int:
        """Those used longest ago go first. Returns the bytes that are left."""
        entries = []
        for path in Path(self._entries).iterdir():
            with contextlib.suppress(FileNotFoundError, BlockingIOError):
                if path.suffix != _PARTIAL:
                    entries.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
                    continue
                with path.open("r+b") as file:  # its writer was killed, if it can be locked
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if _is_at(file, path):
                        path.unlink()
        used = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if used <= room:
                break
            path.unlink(missing_ok=True)
            used -= size
        return used

    def _warn_if_too_small(self, name: str) -> None:
        self._made_lately.append(name)
        if self._made_lately.count(name) > 3 and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The same blocks are fetched again and again. Raise Shards' cache_size, or lower shuffle.window."
            )


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield file
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # a copy of the descriptor may live on


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False
