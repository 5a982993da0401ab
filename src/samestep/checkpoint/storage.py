"""Where a run lives: a folder that all hosts see, one on each host, or remote storage behind a local copy."""

import contextlib
import logging
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from samestep.checkpoint import store
from samestep.checkpoint.lock import FolderLock, SharedWithOwnJob
from samestep.checkpoint.ownership import Ownership
from samestep.checkpoint.remote import RemoteFolder
from samestep.checkpoint.run_folder import RunFolder
from samestep.errors import InputError, RunError
from samestep.fileio import files
from samestep.fileio.json_lines import read_records
from samestep.fileio.places import is_url
from samestep.parallel.world import World

logger = logging.getLogger(__name__)

_CHUNK_BYTES = 32 << 20
_MIRROR_PATIENCE_SECONDS = 10.0


@dataclass
class Storage:
    """This process's view of it."""

    folder: RunFolder
    token: str = ""
    """The job's lock bears it, so a process can tell whether it sees the writer's folder."""
    ownership: Ownership | None = None
    """Only a process that writes has one."""
    sees_own_folder: bool = False
    """Rank 0, and the first process of each host whose folder is another."""
    remote: RemoteFolder | None = None
    mirror: RemoteFolder | None = None
    checkpoint: store.Checkpoint | None = None
    damaged: dict[Path, str] = field(default_factory=dict)
    source: int | None = None
    """The rank that reads the checkpoint to go on from, if there is one."""

    @property
    def is_writer(self) -> bool:
        return self.ownership is not None


@contextlib.contextmanager
def open_storage(
    out: str, mirror: str | None, timeout_seconds: float, world: World, *, to_write: bool, on_every_host: bool
) -> Iterator[Storage]:
    """A collective. Hosts that do not share the folder keep one each if `on_every_host`, so that any may be lost."""
    with contextlib.ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="samestep-")) if is_url(out) else out)
        storage = Storage(RunFolder(path, out), sees_own_folder=world.is_first)
        storage.token = token = world.broadcast(uuid.uuid4().hex)
        with world.together(), world.watchdog.excusing("opening the run folder"):
            if world.is_first and is_url(out):
                storage.remote = RemoteFolder(out, timeout_seconds / 2)
                _fetch_run(storage, storage.remote, stack if to_write else None)
            if world.is_first and to_write:
                _claim(storage, token, stack)
                patience = min(timeout_seconds / 8, _MIRROR_PATIENCE_SECONDS)
                storage.mirror = RemoteFolder(mirror, patience, is_mirror=True) if mirror else None
        with world.together():
            is_leader = world.rank_info.local_rank == 0 and not world.is_first
            if is_leader and to_write and not is_url(out) and not FolderLock(path).bears(token):
                with contextlib.suppress(SharedWithOwnJob):  # with a host that was quicker
                    if on_every_host:
                        _claim(storage, token, stack)
                    storage.sees_own_folder = True
        yield storage


def _claim(storage: Storage, token: str, stack: contextlib.ExitStack) -> None:
    folder = storage.folder
    ownership = Ownership(folder, lock := FolderLock(folder.path))
    stack.callback(ownership.release)
    folder.create()
    with files.explaining(f"write to {folder.path}"):
        lock.acquire(token)
    storage.ownership = ownership


def _fetch_run(storage: Storage, remote: RemoteFolder, stack: contextlib.ExitStack | None) -> None:
    folder = storage.folder

    def leave(loss: str) -> None:
        if storage.ownership is not None:  # else the first save finds out
            storage.ownership.leave(loss)

    try:
        if stack is not None:
            stack.enter_context(remote.leased(leave))
        names = remote.names()
    except RunError as error:
        raise InputError(f"{error}\nCheck that the bucket exists, and the credentials.") from None
    remote.fetch_files([path.name for path in (*folder.history, folder.summary)], folder.path)
    remote.fetch_checkpoint(folder.checkpoints)
    storage.damaged = {folder.checkpoints.path(step): problem for step, problem in remote.damaged.items()}
    folder.check_ours(names)
    if folder.read_summary().get("status") == "finished":
        remote.fetch_files([store.MODEL], folder.path)


def find_checkpoint(storage: Storage, world: World, *, is_synced: bool = False) -> None:
    """A collective: all agree on the newest whole checkpoint that any host has, and writers that lack it get it.

    `is_synced` says that the platform copies the folder file by file, and may be cut off at any point.
    """
    folder = storage.folder
    with world.together(), world.watchdog.excusing("checking the checkpoints"):
        if storage.sees_own_folder:
            storage.checkpoint, damaged = folder.checkpoints.newest()
            storage.damaged |= damaged
            if storage.checkpoint is None and storage.mirror is not None:
                _fetch_mirror(storage, storage.mirror)
    own = (storage.checkpoint.step, storage.checkpoint.weights_checksum) if storage.checkpoint else None
    views = world.gather((own, storage.is_writer))
    offers = [(offer[0], -rank) for rank, (offer, _) in enumerate(views) if offer is not None]
    with world.together():
        if not offers and storage.sees_own_folder and not (is_synced and _warn_if_none_arrived(storage)):
            _refuse_to_start_again(storage)
    for path, problem in storage.damaged.items():
        logger.warning("Passing over the damaged checkpoint %s/checkpoints/%s: %s.", folder.label, path.name, problem)
    storage.source = -max(offers)[1] if offers else None
    if storage.source is not None:
        lacking = [rank for rank, (offer, writes) in enumerate(views) if writes and offer != views[storage.source][0]]
        if lacking:
            _pass_on(storage, world, storage.source, receives=world.rank in lacking)


def _fetch_mirror(storage: Storage, mirror: RemoteFolder) -> None:
    folder = storage.folder
    try:
        if mirror.fetch_checkpoint(folder.checkpoints):
            mirror.fetch_files([path.name for path in folder.history], folder.path)
            storage.checkpoint = folder.checkpoints.newest()[0]
            logger.info("Restored the run from its mirror %s.", mirror.url)
    except RunError as error:
        logger.warning("Going on without what the mirror may hold. %s", error)


def _warn_if_none_arrived(storage: Storage) -> bool:
    folder = storage.folder
    if not storage.damaged and folder.last_saved_step() is None:
        return False
    if folder.is_finished() or any(event.get("resumed") for event in read_records(folder.events, b'"start"')):
        return False  # one had arrived
    if not all(problem.endswith(store.MISSING) for problem in storage.damaged.values()):
        return False
    logger.warning("No checkpoint had been uploaded whole when the job was interrupted, so the run starts again.")
    return True


def _refuse_to_start_again(storage: Storage) -> None:
    folder = storage.folder
    if storage.damaged:
        problems = "".join(f"\n  {path.name}: {problem}" for path, problem in storage.damaged.items())
        raise RunError(
            f"Every checkpoint in {folder.label} is damaged:{problems}\n"
            "Nothing was changed. Restore one from a copy, or choose another --out to start again."
        )
    if (step := folder.last_saved_step()) is not None:
        raise InputError(
            f"The run in {folder.label} had been saved at step {step}, but its checkpoints are gone.\n"
            "Nothing was changed. Restore them, or choose another --out (init_from can take this run's weights)."
        )


def _pass_on(storage: Storage, world: World, source: int, *, receives: bool) -> None:
    """The logs and then the checkpoint, with its manifest last, as a save writes them."""
    folder, own = storage.folder, storage.checkpoint
    paths: list[Path] = []
    if world.rank == source and own is not None:
        paths = [path for path in folder.history if path.exists()]
        paths += [own.folder / name for name in (*own.manifest["files"], store.MANIFEST)]
    step, listing = world.broadcast((own and own.step, [(path.name, path.stat().st_size) for path in paths]), source)
    partial = folder.checkpoints.path(step or 0, ".partial")
    for number, (name, size) in enumerate(listing):
        chunks = _broadcast_file(world, source, paths[number] if paths else None, size)
        try:
            if receives and not world.has_failed:
                with files.explaining(f"write to {folder.path}"):
                    partial.mkdir(parents=True, exist_ok=True)
                    files.replace_file((partial if store.is_ours(name) else folder.path) / name, chunks)
        except RunError as error:
            world.hold_failure(error)
        for _ in chunks:  # every process takes part to the end
            pass
    with world.together():
        if receives and not world.has_failed:
            storage.checkpoint = store.verify(partial, step or 0)


def _broadcast_file(world: World, source: int, path: Path | None, size: int) -> Iterator[memoryview]:
    with path.open("rb") if path else contextlib.nullcontext() as file:
        for start in range(0, size, _CHUNK_BYTES):
            chunk = torch.empty(min(_CHUNK_BYTES, size - start), dtype=torch.uint8)
            if file is not None:
                file.readinto(chunk.numpy().data)
            world.broadcast_tensors([chunk], source)
            yield chunk.numpy().data
