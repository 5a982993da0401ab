"""The folder of checkpoints: write, flush, publish, and only then prune."""

import bisect
import contextlib
import json
import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep.errors import InputError
from samestep.fileio import files
from samestep.version import __version__

FORMAT_VERSION = 2
FEATURES = frozenset({"base_left_out", "parts"})
"""What a checkpoint of this format may need of its reader, beyond the format itself. See docs/checkpoints.md."""
MANIFEST = "manifest.json"
STATE, MODEL, OPTIMIZERS, EMA, BEST = PARTS = tuple(
    f"{name}.safetensors" for name in ("state", "model", "optimizers", "ema", "best")
)
_NEEDED = {STATE, MODEL, OPTIMIZERS}
_PART = re.compile(r"part-\d{5,}\.safetensors")
_NAME = re.compile(r"step-(\d{8,})(\.partial|\.old)?")
# SageMaker puts these beside a file that it is copying to S3, and one that it has copied.
_UPLOADING, _UPLOADED = ".sagemaker-uploading", ".sagemaker-uploaded"
_LEFT = "left-from-"


MISSING = " is missing"
"""How the account of a damaged checkpoint ends, if it only lacks a file."""


def part_name(number: int) -> str:
    """Of the file with one process's rows of the sharded tensors."""
    return f"part-{number:05d}.safetensors"


def is_ours(name: str) -> bool:
    return name in (MANIFEST, *PARTS) or _PART.fullmatch(name) is not None


class Damaged(Exception):
    """The message says what is wrong with the checkpoint."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: dict[str, Any]

    @property
    def step(self) -> int:
        return int(self.manifest["step"])

    @property
    def weights_checksum(self) -> str:
        return "".join(
            e["sha256"] for name, e in sorted(self.manifest["files"].items()) if name == MODEL or name not in PARTS
        )

    @property
    def identity(self) -> str:
        return str(self.manifest["files"][STATE]["sha256"]) + self.weights_checksum


def parse_manifest(text: bytes, step: int, place: object) -> dict[str, Any]:
    try:
        manifest = json.loads(text)
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{place} has checkpoint format {manifest['format_version']}, from a newer samestep; "
                f"this one ({__version__}) reads up to format {FORMAT_VERSION}. Upgrade samestep to resume it."
            )
        if unknown := set(manifest.get("features", ())) - FEATURES:
            raise InputError(
                f"{place} is from a newer samestep: this one ({__version__}) lacks '{min(unknown)}'. "
                "Upgrade samestep to resume it."
            )
        entries = manifest["files"]
        fits = (
            manifest["step"] == step
            and entries.keys() >= _NEEDED
            and all(is_ours(name) and name != MANIFEST for name in entries)
        )
        if fits and all(isinstance(e["bytes"], int) and isinstance(e["sha256"], str) for e in entries.values()):
            return manifest
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise Damaged(f"its {MANIFEST} is not valid")


def verify(folder: Path, step: int) -> Checkpoint:
    try:
        manifest = parse_manifest((folder / MANIFEST).read_bytes(), step, folder)
        for name, entry in manifest["files"].items():
            if (size := (folder / name).stat().st_size) != entry["bytes"]:
                raise Damaged(f"{name} has {size} bytes in place of {entry['bytes']}")
            if files.checksum(folder / name) != entry["sha256"]:
                raise Damaged(f"{name} does not match its checksum")
    except PermissionError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    except OSError as error:
        name = Path(error.filename).name if error.filename else "a file"
        raise Damaged(name + MISSING if isinstance(error, FileNotFoundError) else f"{name}: {error}") from None
    return Checkpoint(folder, manifest)


class CheckpointStore:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._prunable: list[int] | None = None
        """Oldest first. Listed once, so that a save costs the same however many checkpoints are kept."""
        self._kept_forever: set[int] = set()
        self._leftovers: list[Path] = []

    def path(self, step: int, suffix: str = "") -> Path:
        return self.root / f"step-{step:08d}{suffix}"

    def _folders(self, suffix: str = "") -> list[tuple[int, Path]]:
        """Newest first. Nothing else in the folder is ever touched."""
        names = [_NAME.fullmatch(path.name) for path in self.root.iterdir()] if self.root.is_dir() else []
        found = [(int(name[1]), self.root / name[0]) for name in names if name and (name[2] or "") == suffix]
        return sorted(found, reverse=True)

    def steps(self) -> list[int]:
        return [step for step, _ in self._folders()]

    def newest_until(self, last_step: int) -> Checkpoint | None:
        """Of those that are whole. Changes nothing."""
        for step, folder in self._folders():
            with contextlib.suppress(Damaged):
                if step <= last_step:
                    return verify(folder, step)
        return None

    def is_empty(self) -> bool:
        return not self._folders()

    def newest(self) -> tuple[Checkpoint | None, dict[Path, str]]:
        """The newest whole checkpoint, and why each newer one is not. Changes nothing."""
        damaged: dict[Path, str] = {}
        # A save that wrote its manifest is whole, even if it was killed before its folder got its name.
        for step, folder in sorted(self._folders() + self._folders(".partial"), reverse=True):
            try:
                return verify(folder, step), damaged
            except Damaged as problem:
                if not folder.suffix:
                    damaged[folder] = str(problem)
        return None, damaged

    def tidy(self, resumed: Checkpoint | None, damaged: Mapping[Path, str]) -> None:
        """Before a run writes again: set damaged checkpoints aside, and finish or clear what a kill left."""
        for folder in filter(Path.exists, damaged):
            names = (folder.with_name(f"damaged-{folder.name}{f'-{n}' if n else ''}") for n in range(10**6))
            files.rename(folder, next(name for name in names if not name.exists()))
        self._leftovers = list(self.root.glob(f"{_LEFT}step-*"))
        for _, folder in self._folders(".old"):
            self._delete(folder)
        if resumed is not None and resumed.folder.suffix:
            self._publish(resumed.step)
        for _, folder in self._folders(".partial"):
            self._delete(folder)
        self._clear_leftovers()

    def save(
        self,
        step: int,
        parts: Mapping[str, files.Chunks],
        *,
        keep_forever: bool,
        features: Iterable[str] = (),
        confirm: Callable[[], None] = lambda: None,
        written: Callable[[], Mapping[str, Any]] = dict,
    ) -> Checkpoint:
        """`confirm` raises an OSError if the folder is no longer ours to change. `written` gives the sizes and
        checksums of the files that other processes have put there."""
        partial = self.path(step, ".partial")
        try:
            partial.mkdir(parents=True, exist_ok=True)
            entries = dict(written())
            for name, chunks in parts.items():
                entries[name] = files.write_file(partial / name, chunks)
                confirm()
            manifest = {
                "format_version": FORMAT_VERSION,
                "features": sorted(features),
                "samestep": __version__,
                "step": step,
                "time": round(time.time(), 3),
                "spared": keep_forever or self._is_kept_forever(self.path(step)),
                "files": entries,
            }
            files.write_file(partial / MANIFEST, [json.dumps(manifest, indent=2).encode() + b"\n"])
            files.flush_folder(partial)
            confirm()
        except OSError:
            with contextlib.suppress(OSError):
                confirm()
                self._delete(partial)  # give the space back
            raise
        self._publish(step)
        return Checkpoint(self.path(step), manifest)

    def _publish(self, step: int) -> None:
        if self.path(step).exists():
            self._retire(step)
        files.rename(self.path(step, ".partial"), self.path(step))
        files.flush_folder(self.root.parent)
        if self._prunable is not None and self._prunable[-1:] != [step]:
            bisect.insort(self._prunable, step)

    def prune(self, keep: int, choose_needed: Callable[[Iterable[int]], Collection[int]] = lambda steps: ()) -> None:
        """`choose_needed` is given all the steps, and returns those that must wait for a later call."""
        if self._prunable is None:
            self._prunable = [step for step, _ in reversed(self._folders())]
        candidates = self._prunable[:-keep]
        self._kept_forever.update(step for step in candidates if self._is_kept_forever(self.path(step)))
        waiting = set[int]()
        if overdue := [step for step in candidates if step not in self._kept_forever]:
            waiting.update(choose_needed(self._kept_forever.union(self._prunable)))
            waiting.update(self._needed_by_sagemaker(overdue, self._prunable))
        for step in overdue:
            if step not in waiting and self.path(step).exists():
                self._retire(step)
        self._prunable[: len(candidates)] = [step for step in overdue if step in waiting]
        self._clear_leftovers()

    def _needed_by_sagemaker(self, overdue: list[int], steps: list[int]) -> list[int]:
        """It deletes in S3 what is deleted here. So the newest that has arrived stays, and the next on its way."""
        if not any(any(self.path(step).glob("*.sagemaker-upload*")) for step in overdue):
            return []
        arrived = next((step for step in reversed(steps) if _has_arrived(self.path(step))), -1)
        on_its_way = (step for step in overdue if step > arrived and any(self.path(step).glob(f"*{_UPLOADING}")))
        return [arrived, next(on_its_way, -1)]

    def _retire(self, step: int) -> None:
        """Renamed first, so that a half-deleted checkpoint is never taken for a damaged one."""
        old = self.path(step, ".old")
        self._delete(old)
        files.rename(self.path(step), old)
        self._delete(old)

    def _delete(self, folder: Path) -> None:
        """Only our own files; what someone else put there stays, in a folder that is then out of our way."""
        if folder.is_dir() and not _remove_if_ours(folder):
            self._leftovers.append(folder.replace(folder.with_name(f"{_LEFT}{folder.stem}-{time.time_ns()}")))

    def _clear_leftovers(self) -> None:
        """NFS keeps a deleted file under a hidden name until it is closed. Other leftovers are not tried again."""
        leftovers, self._leftovers = self._leftovers, []
        for folder in leftovers:
            with contextlib.suppress(OSError):
                if not _remove_if_ours(folder) and any(folder.glob(".nfs*")):
                    self._leftovers.append(folder)

    @staticmethod
    def _is_kept_forever(folder: Path) -> bool:
        try:
            return bool(json.loads((folder / MANIFEST).read_bytes())["spared"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return False


def _has_arrived(folder: Path) -> bool:
    names = {path.name for path in folder.glob("*")}
    return MANIFEST in names and all(name + _UPLOADED in names for name in filter(is_ours, names))


def _remove_if_ours(folder: Path) -> bool:
    """Deletes our files, the manifest first, and the folder if nothing else is in it."""
    for path in sorted(folder.iterdir(), key=lambda path: path.name != MANIFEST):
        if is_ours(path.name.removesuffix(_UPLOADING).removesuffix(_UPLOADED)):
            path.unlink(missing_ok=True)
    if any(folder.iterdir()):
        return False
    folder.rmdir()
    return True
