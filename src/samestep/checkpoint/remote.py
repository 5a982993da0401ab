"""A copy of a run folder wherever fsspec reaches. Object stores cannot rename, so the manifest alone publishes."""

import contextlib
import json
import logging
import re
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

from samestep.checkpoint import store
from samestep.checkpoint.lock import LOCK_FILE
from samestep.checkpoint.store import MANIFEST, Checkpoint, CheckpointStore, Damaged
from samestep.errors import InputError, RunError

logger = logging.getLogger(__name__)

T = TypeVar("T")

SUMMARY = "summary.json"
_RENEWAL_SECONDS = 3.0
_LEASE_SECONDS = 10.0
_CHUNK_BYTES = 8 << 20
_ANSWER_SECONDS = 120


class RemoteFolder:
    def __init__(self, url: str, patience_seconds: float) -> None:
        import fsspec

        self.url = url.rstrip("/")
        self._patience_seconds = patience_seconds
        try:
            self._system, self._root = fsspec.core.url_to_fs(
                self.url, skip_instance_cache=True, use_listings_cache=False
            )
        except (ImportError, ValueError) as error:
            raise InputError(f"Cannot use {url}: {error}. For s3://, install s3fs.") from None
        if hasattr(self._system, "read_timeout"):
            # s3fs repeats a request after 15 seconds. The first may still land later, on top of newer content.
            self._system.read_timeout = max(self._system.read_timeout, min(patience_seconds, _ANSWER_SECONDS))
        self._has_folders = "file" in self._system.protocol
        self._sent: dict[str, tuple[int, int]] = {}
        self.damaged: dict[int, str] = {}

    def _retrying(self, action: str, attempt: Callable[[], T]) -> T:
        deadline, pause = time.monotonic() + self._patience_seconds, 0.5
        while True:
            try:
                return attempt()
            except (InputError, RunError):
                raise
            except Exception as error:  # each backend has exceptions of its own
                lasts = isinstance(error, PermissionError | FileNotFoundError) or "Credentials" in type(error).__name__
                if lasts or time.monotonic() + pause > deadline:
                    raise RunError(f"Cannot {action} {self.url}: {error} ({type(error).__name__})") from None
                logger.warning("Cannot %s %s (%s). Trying again.", action, self.url, error)
            time.sleep(pause)
            pause = min(2 * pause, 30.0)

    def _list(self, folder: str = "") -> list[str]:
        try:
            return [
                path.rstrip("/").rpartition("/")[2] for path in self._system.ls(f"{self._root}/{folder}", detail=False)
            ]
        except FileNotFoundError:
            return []

    def _read(self, name: str) -> bytes | None:
        try:
            return self._system.cat_file(f"{self._root}/{name}")
        except FileNotFoundError:
            return None

    def _write(self, name: str, content: IO[bytes] | bytes) -> None:
        path = f"{self._root}/{name}"
        if self._has_folders:
            self._system.makedirs(path.rpartition("/")[0], exist_ok=True)
        if isinstance(content, bytes):
            self._system.pipe_file(path, content)
            return
        content.seek(0)
        with self._system.open(path, "wb") as target:
            shutil.copyfileobj(content, target, _CHUNK_BYTES)

    def _remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._system.rm_file(f"{self._root}/{name}")

    def _manifests(self) -> dict[int, bytes | None]:
        """Newest first; None for an upload that never ended."""
        steps = [int(name[5:]) for name in self._list("checkpoints") if re.fullmatch(r"step-\d{8,}", name)]
        return {step: self._read(f"{_folder(step)}/{MANIFEST}") for step in sorted(steps, reverse=True)}

    def try_writing(self, name: str) -> None:
        self._retrying("write to", lambda: self._write(name, b""))
        self._retrying("write to", lambda: self._remove(name))

    def names(self) -> list[str]:
        return self._retrying("list", self._list)

    def fetch_files(self, names: list[str], into: Path) -> None:
        def fetch() -> None:
            for name in sorted(set(names) & set(self._list())):
                self._system.get_file(f"{self._root}/{name}", str(into / name))
                self._sent[name] = _stamp(into / name)

        self._retrying("read", fetch)

    def fetch_checkpoint(self, into: CheckpointStore) -> bool:
        """The newest whole one, if there is any; `damaged` then says what was wrong with newer ones."""
        for step, manifest in self._retrying("list", self._manifests).items():
            try:
                if manifest is not None:
                    self._fetch_step(step, manifest, into.path(step, ".partial"))
                    return True
            except Damaged as problem:
                self.damaged[step] = str(problem)
        return False

    def _fetch_step(self, step: int, manifest: bytes, folder: Path) -> None:
        def fetch(names: list[str]) -> None:
            for name in set(names) & set(self._list(_folder(step))):
                self._system.get_file(f"{self._root}/{_folder(step)}/{name}", str(folder / name))

        names = list(store.parse_manifest(manifest, step, f"{self.url}/{_folder(step)}")["files"])
        folder.mkdir(parents=True, exist_ok=True)
        self._retrying("read", lambda: fetch(names))
        (folder / MANIFEST).write_bytes(manifest)
        store.verify(folder, step)

    def send(self, folder: Path, checkpoint: Checkpoint | None, keep: int) -> None:
        """The run's files and then its checkpoint, so that a checkpoint never outlives the lines that lead to it."""
        with contextlib.ExitStack() as stack:
            # Opened at once, because the run may prune them while they are still on their way.
            names = checkpoint.manifest["files"] if checkpoint else ()
            parts = {name: stack.enter_context((checkpoint.folder / name).open("rb")) for name in names if checkpoint}
            self._retrying("write to", lambda: self._send(folder, checkpoint, parts, keep))

    def _send(self, folder: Path, checkpoint: Checkpoint | None, parts: dict[str, Any], keep: int) -> None:
        manifests = self._manifests()
        newest = max((step for step, text in manifests.items() if text and step not in self.damaged), default=-1)
        if newest > (checkpoint.step if checkpoint else -1):
            raise RunError(f"{self.url} holds a run that is further on, at step {newest}, and is left as it is.")
        if not (folder / SUMMARY).exists():
            self._remove(SUMMARY)
        tops = [path for path in folder.iterdir() if path.name not in ("checkpoints", SUMMARY) and path.name[0] != "."]
        for path in sorted(file for top in tops for file in (top.rglob("*") if top.is_dir() else [top])):
            self._send_if_changed(folder, path)
        if checkpoint is not None:
            step, place = checkpoint.step, _folder(checkpoint.step)
            # One that is there with the same weights will do, and replacing it would leave a moment without any.
            weights = checkpoint.manifest["files"][store.MODEL]["sha256"].encode()
            if step in self.damaged or weights not in (manifests.get(step) or b""):
                self._remove(f"{place}/{MANIFEST}")
                for name, content in parts.items():
                    self._write(f"{place}/{name}", content)
                manifests[step] = json.dumps(checkpoint.manifest, indent=2).encode()
                self._write(f"{place}/{MANIFEST}", manifests[step] or b"")
                self.damaged.pop(step, None)
            self._prune({other: text for other, text in manifests.items() if other <= step}, keep)
        self._send_if_changed(folder, folder / SUMMARY)

    def _send_if_changed(self, folder: Path, path: Path) -> None:
        name = path.relative_to(folder).as_posix()
        if path.is_file() and self._sent.get(name) != (stamp := _stamp(path)):
            with path.open("rb") as content:
                self._write(name, content)
            self._sent[name] = stamp

    def _prune(self, manifests: dict[int, bytes | None], keep: int) -> None:
        whole = sorted((step for step, text in manifests.items() if text and step not in self.damaged), reverse=True)
        for step, text in manifests.items():
            if step not in whole[:keep] and not store.is_kept_forever(text or b""):
                for name in (MANIFEST, *store.PARTS):
                    self._remove(f"{_folder(step)}/{name}")
                if self._has_folders:
                    with contextlib.suppress(OSError):
                        self._system.rmdir(f"{self._root}/{_folder(step)}")

    @contextlib.contextmanager
    def leased(self) -> Iterator[None]:
        """There are no locks here, so a live job keeps rewriting a file, and a newcomer watches whether it changes."""
        seen = self._retrying("read", lambda: self._read(LOCK_FILE))
        deadline = time.monotonic() + _LEASE_SECONDS
        while seen is not None and time.monotonic() < deadline:
            time.sleep(0.5)
            now = self._retrying("read", lambda: self._read(LOCK_FILE))
            if now is not None and now != seen:
                holder = now.decode(errors="replace").partition("\n")[0]
                raise InputError(f"{self.url} is in use by another job ({holder}). Stop it, or choose another --out.")
            seen = now
        done = threading.Event()

        def claim() -> None:
            self._write(LOCK_FILE, f"on {socket.gethostname()}\n{uuid.uuid4()}\n".encode())

        def renew() -> None:
            while not done.wait(_RENEWAL_SECONDS):
                with contextlib.suppress(Exception):  # an outage shows at the next save
                    claim()
            with contextlib.suppress(Exception):
                self._remove(LOCK_FILE)

        self._retrying("write to", claim)
        thread = threading.Thread(target=renew, name="samestep-lease", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join(_LEASE_SECONDS)


def _folder(step: int) -> str:
    return f"checkpoints/step-{step:08d}"


def _stamp(path: Path) -> tuple[int, int]:
    return (status := path.stat()).st_size, status.st_mtime_ns
