"""Saving a run's checkpoints and weight files, and sending them to remote storage and to the mirror.

One process writes. A failure to write is deferred, and raised on all processes at their next all-reduce.
"""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from samestep.checkpoint import store
from samestep.checkpoint.background import BackgroundWriter
from samestep.checkpoint.encoding import Encoded, snapshot
from samestep.checkpoint.mirror import Mirror
from samestep.checkpoint.storage import Storage
from samestep.checkpoint.tensor_file import fetch_remaining, file_chunks
from samestep.fileio import files
from samestep.parallel.world import World


class Log(Protocol):
    def event(self, kind: str, step: int, /, **details: Any) -> None: ...

    def flush(self) -> None: ...


class Checkpointer:
    def __init__(self, storage: Storage, keep: int, metadata: Mapping[str, Any], log: Log, world: World) -> None:
        self._storage, self._keep, self._metadata, self._log, self._world = storage, keep, metadata, log, world
        self._folder, self.is_writer = storage.folder, storage.is_writer
        self.last: store.Checkpoint | None = None
        self._writer = BackgroundWriter(world.hold_failure)
        self._mirror: Mirror | None = None
        if storage.mirror is not None:
            self._mirror = Mirror(storage.mirror, self._folder.path, keep, self._log_mirror_failure)

    def _log_mirror_failure(self, step: int, reason: str) -> None:
        self._log.event("mirror_failure", step, reason=reason)

    def rewind(self, *, has_best: bool) -> None:
        """Put the best weights back as they were at the checkpoint, and clear what a kill has left."""
        if not self.is_writer:
            return
        folder, found = self._folder, self._storage.checkpoint
        with self._world.defer_errors(), files.explaining(f"write to {folder.path}"):
            if not has_best:
                (folder.path / store.BEST).unlink(missing_ok=True)
            elif found is not None and store.BEST in found.manifest["files"]:
                files.replace_file(folder.path / store.BEST, files.read_chunks(found.folder / store.BEST))
            folder.checkpoints.tidy(found, self._storage.damaged)
            if found is not None:  # tidying may have given it its name
                self.last = dataclasses.replace(found, folder=folder.checkpoints.path(found.step))

    def save_weights(self, name: str, weights: Encoded, *, in_background: bool) -> None:
        def write(parts: dict[str, Encoded], held_seconds: float) -> None:
            with files.explaining(f"write {self._folder.path / name}"):
                files.replace_file(self._folder.path / name, file_chunks(parts[name], self._metadata))

        self._write({name: weights}, write, in_background)

    def save(self, step: int, parts: dict[str, Encoded], *, keep_forever: bool, in_background: bool) -> None:
        self._write(parts, functools.partial(self._write_checkpoint, step, keep_forever), in_background)

    def _write(
        self, parts: dict[str, Encoded], job: Callable[[dict[str, Encoded], float], None], in_background: bool
    ) -> None:
        """A collective if the state is spread over the processes; it is then written at once, and not copied."""
        in_background &= not any(part.is_spread for part in parts.values())
        if self.is_writer:
            started = time.monotonic()
            self._writer.wait()  # first, so that there is never more than one copy
            own = snapshot(parts) if in_background else parts
            self._writer.start(functools.partial(job, own, time.monotonic() - started), in_background=in_background)
        if not in_background:
            for part in parts.values():
                fetch_remaining(part)

    def _write_checkpoint(self, step: int, keep_forever: bool, parts: dict[str, Encoded], held_seconds: float) -> None:
        started, checkpoints, best = time.monotonic(), self._folder.checkpoints, self._folder.path / store.BEST
        with files.explaining(f"save the checkpoint {checkpoints.path(step)}"):
            self._log.flush()  # a checkpoint must not outlive the lines that lead up to it
            contents: dict[str, files.Chunks] = {
                name: file_chunks(part, self._metadata if name in (store.MODEL, store.EMA) else None)
                for name, part in parts.items()
            }
            if best.is_file():  # a copy and not a link: damage to one checkpoint must not reach the others
                contents[store.BEST] = files.read_chunks(best)
            self.last = saved = checkpoints.save(step, contents, keep_forever=keep_forever)
            self._upload()
            size = sum(entry["bytes"] for entry in saved.manifest["files"].values())
            seconds = {"held_seconds": round(held_seconds, 4), "write_seconds": round(time.monotonic() - started, 4)}
            self._log.event("save", step, bytes=size, **seconds)
            checkpoints.prune(self._keep)
        if self._mirror is not None:
            self._mirror.offer(saved)

    def _upload(self) -> None:
        if self._storage.remote is not None:
            self._storage.remote.send(self._folder.path, self.last, self._keep)

    def publish_results(self) -> None:
        """Once the summary is written."""
        if not self._writer.has_failed:  # an upload that has just timed out is not waited for a second time
            with self._world.watchdog.excusing("sending the results"):
                self._upload()
        if self._mirror is not None and self.last is not None:
            self._mirror.offer(self.last)

    def wait(self) -> None:
        self._writer.wait()

    def finish_mirror(self, seconds: float) -> None:
        if self._mirror is not None:
            with self._world.watchdog.excusing("finishing the mirror"):
                self._mirror.finish(seconds)
