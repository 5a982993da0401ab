"""One writer for each run folder. The kernel holds the lock, so it ends with its process, however that ends."""

import contextlib
import errno
import fcntl
import logging
import os
import socket
import time
import uuid
from pathlib import Path

from samestep.errors import InputError
from samestep.fileio import files

LOCK_FILE = ".lock"
_LONGEST = 400
_PATIENCE_SECONDS = 2.0  # the ranks of a killed job may need a moment to go

logger = logging.getLogger(__name__)

# POSIX locks are not passed on to forked workers, but neither do they keep two trainers in one process apart.
_held: dict[Path, "FolderLock"] = {}


class SharedWithOwnJob(Exception):
    """Another process of this same job holds the lock, so the folder is shared with that one."""


class FolderLock:
    def __init__(self, folder: Path) -> None:
        self._path, self._given_path = folder.resolve() / LOCK_FILE, folder / LOCK_FILE
        self._descriptor: int | None = None
        self._content = b""

    def bears(self, token: str) -> bool:
        """Whether a process of this same job holds it. Not for the holder: closing the file would end its lock."""
        try:
            return token in self._path.read_text(errors="replace")
        except OSError:
            return False

    def acquire(self, token: str = "") -> None:
        if (earlier := _held.get(self._path)) is not None and earlier.is_held():
            raise self._refusal("another Trainer in this process, whose steps() is still open")
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._wait_for(descriptor, token)
        except BaseException:
            os.close(descriptor)
            raise
        self._descriptor, _held[self._path] = descriptor, self
        self._content = f"pid {os.getpid()} on {socket.gethostname()}\n{token or uuid.uuid4().hex}\n".encode()
        os.ftruncate(descriptor, 0)
        os.write(descriptor, self._content)
        os.fsync(descriptor)  # or an NFS client would keep the token from the other hosts

    def _wait_for(self, descriptor: int, token: str) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            is_free = self._try(descriptor)
            holder = os.pread(descriptor, _LONGEST, 0).decode(errors="replace")
            if token and token in holder:  # also if it seems free, as where locks are local to each host
                raise SharedWithOwnJob
            if is_free:
                return
            if time.monotonic() > deadline:
                raise self._refusal(f"another job ({next(iter(holder.splitlines()), '')})")
            time.sleep(0.1)

    def is_held(self) -> bool:
        """False once the file is deleted or moved, a link leads elsewhere, or another job has put its name there."""
        if self._descriptor is None:
            return False
        try:
            if files.is_named(self._descriptor, self._given_path):
                return os.pread(self._descriptor, _LONGEST, 0) == self._content
            return self._given_path.read_bytes() == self._content  # some network file systems renumber their files
        except OSError:
            return False

    def excludes_us(self) -> bool:
        """For a process that is not the holder: whether the file system would refuse it the lock."""
        with self._path.open("r+b") as file:
            return not self._try(file.fileno())

    def _try(self, descriptor: int) -> bool:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            logger.warning(
                "This file system has no locks: make sure that no other job writes to %s.", self._path.parent
            )
        return True

    def _refusal(self, holder: str) -> InputError:
        return InputError(
            f"{self._path.parent} is in use by {holder}. Wait for it or stop it, or choose another --out."
        )

    def release(self) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(self._descriptor)
            self._descriptor = None
            if _held.get(self._path) is self:
                del _held[self._path]
