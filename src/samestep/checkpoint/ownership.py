"""The writer's hold on its run folder, which may be deleted, moved or taken by another job while the run lasts.

The logs, the config and the best weights are kept open, so they outlive their names. If only files have gone, they are
put back. If the lock has gone too, the folder is no longer ours: all further writing goes to a new one.
"""

import contextlib
import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from samestep.checkpoint.lock import FolderLock
from samestep.checkpoint.run_folder import RunFolder
from samestep.errors import RunError, abridge
from samestep.fileio import files
from samestep.fileio.json_lines import JsonLines
from samestep.fileio.places import folder_name

logger = logging.getLogger(__name__)

_CHUNK_BYTES = 8 << 20


class Ownership:
    """Any thread may call it."""

    def __init__(self, folder: RunFolder, lock: FolderLock) -> None:
        self._folder, self._lock = folder, lock
        self._mutex = threading.RLock()
        self._logs: dict[str, JsonLines] = {}
        self._held: dict[str, int] = {}
        self.loss: str | None = None
        """What became of the folder, once the run has left it."""
        self._on_loss: Callable[[], None] = lambda: None

    def call_on_loss(self, callback: Callable[[], None]) -> None:
        self._on_loss = callback
        if self.loss is not None:
            callback()

    @contextlib.contextmanager
    def log(self, name: str) -> Iterator[JsonLines]:
        with self._mutex:
            if name not in self._logs:
                self._logs[name] = JsonLines(self._folder.path / name)
            yield self._logs[name]

    def log_size(self, name: str) -> int:
        with self._mutex:
            return self._logs[name].expected_size if name in self._logs else 0

    def flush_logs(self) -> None:
        with self._mutex:
            descriptors = [os.dup(log.descriptor) for log in self._logs.values()]
        with contextlib.ExitStack() as stack:  # outside the mutex, so that training does not wait for the disk
            for descriptor in descriptors:
                stack.callback(os.close, descriptor)
                stack.callback(os.fsync, descriptor)

    def hold(self, name: str) -> None:
        """Keep this file open as it is now, or forget it if there is none."""
        with self._mutex:
            if name in self._held:
                os.close(self._held.pop(name))
            with contextlib.suppress(FileNotFoundError):
                self._held[name] = os.open(self._folder.path / name, os.O_RDONLY)

    def confirm(self) -> None:
        """Call before writing. Afterwards the folder's paths are ours, though they may have changed."""
        with self._mutex:
            if self.loss is None and not self._lock.is_held():
                self.leave(f"The run folder {self._folder.path} was deleted, moved or taken by another job")

    def restore_files(self) -> None:
        with self._mutex:
            self.confirm()
            path = self._folder.path
            gone = [name for name in self._held if not (path / name).exists()]
            gone += [name for name, log in self._logs.items() if not files.is_named(log.descriptor, path / name)]
            for name in gone:
                self._write_again(name)
            if gone:
                logger.warning(
                    "%s had lost %s, which are put back. Pictures and earlier checkpoints cannot be.",
                    self._folder.label,
                    abridge(gone),
                )
            for name in (name for name, log in self._logs.items() if log.was_cut()):
                logger.warning("Something else has cut %s short, so it lacks lines.", path / name)

    def leave(self, loss: str) -> None:
        with self._mutex:
            if self.loss is not None:
                return
            self._folder.move_to(_make_refuge(self._folder, loss))
            self.loss = loss
            for name in (*self._held, *self._logs):
                try:
                    self._write_again(name)
                except OSError:  # NFS does not keep a file that another host has deleted
                    self._close(name)
            logger.warning("%s. The run is being saved in %s.", loss, self._folder.path)
        self._on_loss()

    def _write_again(self, name: str) -> None:
        is_log = name in self._logs
        descriptor = self._logs[name].descriptor if is_log else self._held[name]
        starts = range(0, os.fstat(descriptor).st_size, _CHUNK_BYTES)
        files.replace_file(self._folder.path / name, (os.pread(descriptor, _CHUNK_BYTES, start) for start in starts))
        if is_log:
            self._logs[name].close()
            self._logs[name] = JsonLines(self._folder.path / name)
        else:
            self.hold(name)

    def _close(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.close(self._logs.pop(name).descriptor if name in self._logs else self._held.pop(name))

    def release(self) -> None:
        with self._mutex:
            for name in (*self._held, *self._logs):
                self._close(name)
            self.loss = self.loss or "The run has ended"  # a thread that was left behind must not move it
            self._lock.release()


def _make_refuge(folder: RunFolder, loss: str) -> Path:
    """A new folder: beside the lost one, or else in the working folder, or else among the temporary files."""
    name = folder_name(folder.label.rpartition("/")[2])
    name = f"{name}-rescued-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    for parent in [folder.path.parent] * (folder.label == str(folder.path)) + [Path(), Path(tempfile.gettempdir())]:
        with contextlib.suppress(OSError):
            if not parent.resolve().is_relative_to(folder.path.resolve()):
                (parent / name).mkdir()
                return (parent / name).absolute()
    raise RunError(f"{loss}, and no other folder can be made to save the run in.")
