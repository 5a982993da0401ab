"""Saving a run's checkpoints and weight files, and sending them to remote storage and to the mirror.

One process writes, but for the parts of sharded state. A failure to write is deferred, and raised on all processes at
their next all-reduce.
"""

import contextlib
import dataclasses
import errno
import functools
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from samestep.checkpoint import parts as in_parts
from samestep.checkpoint import store
from samestep.checkpoint.background import BackgroundWriter
from samestep.checkpoint.base import features_of
from samestep.checkpoint.encoding import Encoded, snapshot
from samestep.checkpoint.mirror import Mirror
from samestep.checkpoint.ownership import Ownership
from samestep.checkpoint.remote import NotOurs
from samestep.checkpoint.run_folder import RunFolder
from samestep.checkpoint.sparing import Sparing
from samestep.checkpoint.storage import Storage
from samestep.checkpoint.tensor_file import fetch_remaining, file_chunks
from samestep.errors import RunError
from samestep.fileio import files
from samestep.parallel.world import World

_DELETION_SECONDS = 1.0


class Log(Protocol):
    def event(self, kind: str, step: int, /, **details: Any) -> None: ...


class Checkpointer:
    def __init__(self, storage: Storage, keep: int, metadata: Mapping[str, Any], log: Log, world: World) -> None:
        self._storage, self._keep, self._metadata, self._log, self._world = storage, keep, metadata, log, world
        self._folder, self.is_writer = storage.folder, storage.is_writer
        self.last: store.Checkpoint | None = None
        self._has_summary = False
        self._sparing = Sparing()
        self._writer = BackgroundWriter(world.hold_failure)
        self._mirror: Mirror | None = None
        if storage.mirror is not None:
            self._mirror = Mirror(storage.mirror, self._send_to_mirror, self._log_mirror_failure)

    @property
    def _ownership(self) -> Ownership:
        assert self._storage.ownership is not None
        return self._storage.ownership

    def _confirm(self, path: Path) -> None:
        """Raises unless the run is still at `path`."""
        self._ownership.confirm()
        if self._folder.path != path:
            raise FileNotFoundError(errno.ENOENT, "the run folder is no longer this job's")

    def _send_to_mirror(self, checkpoint: store.Checkpoint) -> None:
        def check_source() -> None:
            self._ownership.confirm()
            if self._ownership.loss is not None:  # the files at its old place are another job's
                raise RunError(f"{self._ownership.loss}.")

        assert self._storage.mirror is not None
        is_last = self._has_summary and checkpoint is self.last
        self._storage.mirror.send(self._folder.path, checkpoint, self._keep, is_last=is_last, check_source=check_source)

    def spare(self, sparing: Sparing) -> None:
        self._sparing = sparing
        for place in filter(None, (self._storage.remote, self._storage.mirror)):
            place.sparing = sparing

    def _log_mirror_failure(self, step: int, reason: str) -> None:
        self._log.event("mirror_failure", step, reason=reason)

    def rewind(self, *, has_best: bool) -> None:
        """Put the best weights back as they were at the checkpoint, and clear what a kill has left."""
        if not self.is_writer:
            return
        folder, found = self._folder, self._storage.checkpoint
        with self._world.defer_errors(), files.explaining(f"write to {folder.path}"):
            self._confirm(found.folder.parents[1] if found else folder.path)
            if not has_best:
                (folder.path / store.BEST).unlink(missing_ok=True)
            elif found is not None and store.BEST in found.manifest["files"]:
                files.replace_file(folder.path / store.BEST, files.read_chunks(found.folder / store.BEST))
            self._ownership.hold(store.BEST)
            folder.checkpoints.tidy(found, self._storage.damaged)
            if found is not None:  # tidying may have given it its name
                self.last = dataclasses.replace(found, folder=folder.checkpoints.path(found.step))

    def save_weights(self, name: str, weights: Encoded, *, in_background: bool) -> None:
        def write(parts: dict[str, Encoded], held_seconds: float) -> None:
            def attempt() -> None:
                files.replace_file(self._folder.path / name, file_chunks(parts[name], self._metadata))
                if name == store.BEST:
                    self._ownership.hold(name)

            with files.explaining(f"write {self._folder.path / name}"):
                self._in_own_folder(attempt, parts)

        self._write({name: weights}, write, in_background)

    def save(
        self,
        step: int,
        parts: dict[str, Encoded],
        *,
        keep_forever: bool,
        in_background: bool,
        num_shards: int = 1,
        constants: Iterable[Tensor] = (),
    ) -> None:
        """`constants` are shards that training does not change, and that a save in the background need not copy."""
        write, world, started = (
            functools.partial(self._write_checkpoint, step, keep_forever),
            self._world,
            time.monotonic(),
        )
        if num_shards > 1:
            self._writer.wait()
        can_write = not self._writer.has_failed
        if (path := in_parts.shared_folder(parts, self._storage, world, can_write=can_write)) is None:
            self._write(parts, write, in_background)
            return
        world.prepare_aside()
        own = in_parts.split(parts, num_shards, world)
        own = snapshot(own, constants) if in_background else own
        partial, held_seconds = RunFolder(path).checkpoints.path(step, ".partial"), time.monotonic() - started

        def write_parts() -> None:
            began, outcomes = time.monotonic(), in_parts.write_own(partial, own.pop(in_parts.OWN, None), world)
            if world.is_first:
                write(own, held_seconds, functools.partial(in_parts.checked, partial, outcomes), began)

        self._writer.start(write_parts, in_background=in_background)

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

    def _in_own_folder(self, write: Callable[[], None], parts: dict[str, Encoded]) -> None:
        self._ownership.restore_files()
        try:
            write()
        except OSError as error:
            # Parts that come from other processes can be read only once.
            if error.errno not in (errno.ENOENT, errno.ESTALE) or any(part.is_spread for part in parts.values()):
                raise
            time.sleep(_DELETION_SECONDS)  # for whatever is deleting the folder to get to its end
            self._ownership.restore_files()
            write()

    def _write_checkpoint(
        self,
        step: int,
        keep_forever: bool,
        parts: dict[str, Encoded],
        held_seconds: float,
        written: Callable[[], dict[str, Any]] = dict,
        started: float | None = None,
    ) -> None:
        def write() -> None:
            path, checkpoints = self._folder.path, self._folder.checkpoints
            self._ownership.flush_logs()  # a checkpoint must not outlive the lines that lead up to it
            contents: dict[str, files.Chunks] = {
                name: file_chunks(part, self._metadata if name in (store.MODEL, store.EMA) else None)
                for name, part in parts.items()
            }
            if (path / store.BEST).is_file():  # a copy and not a link: damage to one must not reach the others
                contents[store.BEST] = files.read_chunks(path / store.BEST)
            self.last = checkpoints.save(
                step,
                contents,
                keep_forever=keep_forever,
                features=features_of(parts) + [in_parts.FEATURE] * any(part.in_parts for part in parts.values()),
                written=written,
                confirm=lambda: self._confirm(path),
            )

        started, self._has_summary = started or time.monotonic(), False
        with files.explaining(f"save the checkpoint {self._folder.checkpoints.path(step)}"):
            self._in_own_folder(write, parts)
            saved = self.last
            assert saved is not None
            self._upload()
            size = sum(entry["bytes"] for entry in saved.manifest["files"].values())
            seconds = {"held_seconds": round(held_seconds, 4), "write_seconds": round(time.monotonic() - started, 4)}
            self._log.event("save", step, bytes=size, **seconds)
            self._offer_to_mirror()
            self._prune()

    def _prune(self) -> None:
        self._ownership.confirm()
        with contextlib.suppress(FileNotFoundError):  # someone else is deleting too
            self._folder.checkpoints.prune(self._keep, self._choose_needed)

    def _choose_needed(self, steps: Iterable[int]) -> set[int]:
        spared = self._sparing.choose(steps) if self._sparing else ()
        return {*spared, *(self._mirror.steps_in_use() if self._mirror else ())}

    def _upload(self) -> None:
        if self._storage.remote is not None and self._ownership.loss is None:
            try:
                self._storage.remote.send(self._folder.path, self.last, self._keep, is_last=self._has_summary)
            except NotOurs as loss:
                self._ownership.leave(str(loss))

    def _offer_to_mirror(self) -> None:
        if self._mirror is not None and self.last is not None and self._ownership.loss is None:
            self._mirror.offer(self.last)

    def publish_results(self) -> None:
        """Once the summary is written."""
        self._has_summary = True
        if not self._writer.has_failed:  # an upload that has just timed out is not waited for a second time
            with self._world.watchdog.excusing("sending the results"):
                self._upload()
        self._offer_to_mirror()

    def lacks_results(self) -> bool:
        """At the end: whether what has just been written is no longer in the run's folder."""
        if not self.is_writer or self.last is None:
            return False
        with files.explaining(f"write to {self._folder.path}"):
            self._ownership.restore_files()
        folder = self._folder
        saved = (
            folder.checkpoints.path(self.last.step) / name for name in (store.MANIFEST, *self.last.manifest["files"])
        )
        return not all(path.exists() for path in (*saved, folder.path / store.MODEL, folder.summary))

    def wait(self) -> None:
        self._writer.wait()

    def finish_mirror(self, seconds: float) -> None:
        if self._mirror is not None:
            with self._world.watchdog.excusing("finishing the mirror"):
                self._mirror.finish(seconds)
                if self.last is not None and not self._writer.has_failed:
                    with contextlib.suppress(OSError, RunError):
                        self._prune()  # what was spared for the mirror
