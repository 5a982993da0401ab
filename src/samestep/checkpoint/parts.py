"""Under `sharding: full`, each process writes its own rows of a checkpoint, beside the others and in the background.

The usual files then hold the rest, and name the tensors that lie in parts. Rank 0 writes them last, with the manifest.
"""

import errno
from dataclasses import replace
from pathlib import Path
from typing import Any

from samestep.checkpoint.encoding import Encoded, InParts, encode
from samestep.checkpoint.lock import FolderLock
from samestep.checkpoint.storage import Storage
from samestep.checkpoint.store import part_name
from samestep.checkpoint.tensor_file import file_chunks
from samestep.fileio import files
from samestep.parallel.spread import SpreadTensor
from samestep.parallel.world import World

FEATURE = "parts"
OWN = "own part"

# Below that, gathering takes no time, and whole files are handier.
SMALLEST_BYTES = 16 << 20


def _rows(file: Encoded) -> dict[str, Any]:
    return {key: t for key, t in file.tensors.items() if isinstance(t, SpreadTensor) and t.own_rows is not None}


def shared_folder(state: dict[str, Encoded], storage: Storage, world: World, *, can_write: bool) -> Path | None:
    """A collective. The run folder, if the state is worth writing in parts, and all processes see that one folder."""
    if (
        sum(t.shape.numel() * t.dtype.itemsize for file in state.values() for t in _rows(file).values())
        < SMALLEST_BYTES
    ):
        return None
    path = world.broadcast(storage.folder.path)
    is_able = can_write and (world.is_first or (not storage.is_writer and FolderLock(path).bears(storage.token)))
    return None if world.add_counts([not is_able])[0] else path


def split(state: dict[str, Encoded], count: int, world: World) -> dict[str, Encoded]:
    """What this process writes. The ranks beyond `count` hold replicas, and write nothing."""
    own, rest = dict[str, Any](), dict[str, Encoded]()
    for name, file in state.items():
        rows, prefix = _rows(file), f"{Path(name).stem}/"
        own |= {prefix + key: tensor.own_rows for key, tensor in rows.items()}
        in_parts = InParts(count, prefix, {key: (t.shape, t.dtype) for key, t in rows.items()}) if rows else None
        rest[name] = replace(file, tensors={k: t for k, t in file.tensors.items() if k not in rows}, in_parts=in_parts)
    return (rest if world.is_first else {}) | ({OWN: encode(own)} if world.rank < count else {})


def write_own(folder: Path, part: Encoded | None, world: World) -> list[dict[str, Any] | OSError]:
    """A collective that any thread may make. Rank 0 learns how each process has fared."""
    outcome: dict[str, Any] | OSError = OSError(errno.EIO, f"rank {world.rank} has failed")
    try:
        entries = {}
        if part is not None:
            folder.parent.mkdir(exist_ok=True)
            folder.mkdir(exist_ok=True)
            entries[part_name(world.rank)] = files.write_file(folder / part_name(world.rank), file_chunks(part))
        outcome = entries
    except OSError as error:
        outcome = error
    finally:
        outcomes = world.gather_aside(outcome)
    return outcomes


def checked(folder: Path, outcomes: list[dict[str, Any] | OSError]) -> dict[str, Any]:
    """The parts' entries in the manifest."""
    entries: dict[str, Any] = {}
    for outcome in outcomes:
        if isinstance(outcome, OSError):
            raise outcome
        entries |= outcome
    for name, entry in entries.items():
        with (folder / name).open("rb") as file:  # opening makes NFS ask its server
            if file.seek(0, 2) != entry["bytes"]:
                raise OSError(errno.EIO, f"{name} is not as its process wrote it")
    return entries
