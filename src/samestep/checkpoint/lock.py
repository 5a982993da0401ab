"""One writer for each run folder. The kernel holds the lock, so it ends with its process, however that ends."""

import errno
import fcntl
import logging
import os
import socket
import time
from pathlib import Path

from samestep.errors import InputError

LOCK_FILE = ".lock"
_PATIENCE_SECONDS = 2.0  # the ranks of a killed job may need a moment to go

logger = logging.getLogger(__name__)

# POSIX locks are not passed on to forked workers, but neither do they keep two trainers in one process apart.
_held: set[Path] = set()


class FolderLock:
    def __init__(self, folder: Path) -> None:
        self._path = folder.resolve() / LOCK_FILE
        self._descriptor: int | None = None

    def bears(self, token: str) -> bool:
        """Whether a process of this same job holds it, which shows that the folder is shared with that one."""
        try:
            return token in self._path.read_text(errors="replace")
        except OSError:
            return False

    def acquire(self, token: str = "") -> None:
        if self._path in _held:
            raise self._refusal("another Trainer in this process, whose steps() is still open")
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self._try(descriptor):
            if time.monotonic() > deadline:
                holder = os.read(descriptor, 200).decode(errors="replace").partition("\n")[0]
                os.close(descriptor)
                raise self._refusal(f"another job ({holder})")
            time.sleep(0.1)
        self._descriptor = descriptor
        _held.add(self._path)
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"pid {os.getpid()} on {socket.gethostname()}\n{token}\n".encode())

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
            os.close(self._descriptor)
            self._descriptor = None
            _held.discard(self._path)
