"""The folder of checkpoints: write, flush, publish, and only then prune."""

import contextlib
import json
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep.errors import InputError
from samestep.fileio import files
from samestep.version import __version__

FORMAT_VERSION = 2
FEATURES: frozenset[str] = frozenset()
"""What a checkpoint of this format may need of its reader, beyond the format itself. See docs/checkpoints.md."""
MANIFEST = "manifest.json"
STATE, MODEL, OPTIMIZERS, EMA, BEST = PARTS = tuple(
    f"{name}.safetensors" for name in ("state", "model", "optimizers", "ema", "best")
)
_NEEDED = {STATE, MODEL, OPTIMIZERS}
_NAME = re.compile(r"step-(\d{8,})(\.partial|\.old)?")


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
        return str(self.manifest["files"][MODEL]["sha256"])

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
        fits = manifest["step"] == step and _NEEDED <= entries.keys() <= set(PARTS)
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
        raise Damaged(f"{name} is missing" if isinstance(error, FileNotFoundError) else f"{name}: {error}") from None
    return Checkpoint(folder, manifest)


class CheckpointStore:
    def __init__(self, root: Path) -> None:
        self.root = root

    def path(self, step: int, suffix: str = "") -> Path:
        return self.root / f"step-{step:08d}{suffix}"

    def _folders(self, suffix: str = "") -> list[tuple[int, Path]]:
        """Newest first. Nothing else in the folder is ever touched."""
        names = [_NAME.fullmatch(path.name) for path in self.root.iterdir()] if self.root.is_dir() else []
        found = [(int(name[1]), self.root / name[0]) for name in names if name and (name[2] or "") == suffix]
        return sorted(found, reverse=True)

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
        for _, folder in self._folders(".old"):
            _delete(folder)
        if resumed is not None and resumed.folder.suffix:
            self._publish(resumed.step)
        for _, folder in self._folders(".partial"):
            _delete(folder)

    def save(
        self, step: int, parts: Mapping[str, files.Chunks], *, keep_forever: bool, features: Iterable[str] = ()
    ) -> Checkpoint:
        partial = self.path(step, ".partial")
        try:
            partial.mkdir(parents=True, exist_ok=True)
            entries = {name: files.write_file(partial / name, chunks) for name, chunks in parts.items()}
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
        except OSError:
            with contextlib.suppress(OSError):
                _delete(partial)  # give the space back
            raise
        self._publish(step)
        return Checkpoint(self.path(step), manifest)

    def _publish(self, step: int) -> None:
        if self.path(step).exists():
            self._retire(step)
        files.rename(self.path(step, ".partial"), self.path(step))
        files.flush_folder(self.root.parent)

    def prune(self, keep: int) -> None:
        for step, folder in self._folders()[keep:]:
            if not self._is_kept_forever(folder):
                self._retire(step)

    def _retire(self, step: int) -> None:
        """Renamed first, so that a half-deleted checkpoint is never taken for a damaged one."""
        old = self.path(step, ".old")
        _delete(old)
        files.rename(self.path(step), old)
        _delete(old)

    @staticmethod
    def _is_kept_forever(folder: Path) -> bool:
        return (folder / MANIFEST).is_file() and is_kept_forever((folder / MANIFEST).read_bytes())


def is_kept_forever(manifest: bytes) -> bool:
    try:
        return bool(json.loads(manifest)["spared"])
    except (ValueError, KeyError, TypeError):
        return False


def _delete(folder: Path) -> None:
    """Only our own files; what someone else put there stays, in a folder that is then out of our way."""
    if not folder.is_dir():
        return
    for name in (MANIFEST, *PARTS):
        (folder / name).unlink(missing_ok=True)
    if any(folder.iterdir()):
        folder.replace(folder.with_name(f"left-from-{folder.stem}-{time.time_ns()}"))
    else:
        folder.rmdir()
