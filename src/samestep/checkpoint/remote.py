"""A copy of a run folder wherever fsspec reaches. Object stores cannot rename a folder, so the manifest publishes."""

import contextlib
import ftplib
import json
import logging
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from samestep.checkpoint import store
from samestep.checkpoint.lock import LOCK_FILE
from samestep.checkpoint.sparing import Sparing
from samestep.checkpoint.store import MANIFEST, Checkpoint, CheckpointStore, Damaged
from samestep.errors import InputError, RunError
from samestep.fileio.remote_files import RemoteFiles, is_refusal

logger = logging.getLogger(__name__)

T = TypeVar("T")

SUMMARY = "summary.json"
_OWNER = ".owner"
_PENDING = ".partial"
_RENEWAL_SECONDS = 3.0
_LEASE_SECONDS = 10.0
_DOUBT_SECONDS = 3.0  # a server that is starting may deny that it has a file
_LARGE_BYTES = 128 << 20


class NotOurs(RunError):
    """The place was deleted, or another job has taken it."""


class RemoteFolder:
    """The job whose token is in `.owner` may write. It looks there before it changes anything."""

    def __init__(self, url: str, patience_seconds: float, *, is_mirror: bool = False) -> None:
        self.url = url.rstrip("/")
        self._patience_seconds, self._is_mirror = patience_seconds, is_mirror
        self._connection: RemoteFiles | None = None
        with contextlib.suppress(OSError, EOFError, ftplib.Error):  # a URL that is wrong shows now, an outage later
            self._connection = self._connect()
        self._token = f"on {socket.gethostname()}\n{uuid.uuid4()}\n".encode()
        self._has_claimed = False
        self._furthest = -1
        self._sent: dict[str, tuple[int, int, int]] = {}
        self._manifests: dict[int, dict[str, Any] | None] | None = None
        """Of the steps that may yet be pruned; None for one that is not whole. Read once, and after a failure."""
        self.damaged: dict[int, str] = {}
        self.sparing = Sparing()

    def _connect(self) -> RemoteFiles:
        return RemoteFiles(self.url, self._patience_seconds)

    @property
    def _files(self) -> RemoteFiles:
        self._connection = self._connection or self._connect()
        return self._connection

    def _retrying(self, action: str, attempt: Callable[[], T]) -> T:
        deadline, pause = time.monotonic() + self._patience_seconds, 0.25
        while True:
            try:
                return attempt()
            except (InputError, RunError):
                raise
            except Exception as error:  # each backend has exceptions of its own
                if self._connection and not self._connection.is_object_store:
                    self._connection = None  # FTP and SFTP do not mend a broken one
                if is_refusal(error) or time.monotonic() + pause > deadline:
                    raise RunError(f"Cannot {action} {self.url}: {error} ({type(error).__name__})") from None
                if not self._is_mirror:
                    logger.warning("Cannot %s %s (%s). Trying again.", action, self.url, error)
            time.sleep(pause)
            pause = min(2 * pause, 30.0)

    def try_writing(self, name: str) -> None:
        """As a save does: into a new folder, and over a file that is there."""

        def probe() -> None:
            for content in (b"first", b"second"):
                self._files.write(f"{name}/probe", content)
            self._files.remove(f"{name}/probe")
            self._files.remove_empty_folder(name)

        self._retrying("write to", probe)

    # Reading

    def names(self) -> list[str]:
        return self._retrying("list", lambda: self._files.list())

    def fetch_files(self, names: list[str], into: Path) -> None:
        def fetch() -> None:
            for name in sorted(set(names) & set(self._files.list())):
                self._files.download(name, into / name)
                self._sent[name] = _stamp(into / name)

        self._retrying("read", fetch)

    def _steps(self) -> list[tuple[int, str]]:
        """Newest first, each with its folder's suffix."""
        names = (re.fullmatch(r"step-(\d{8,})(\.partial)?", name) for name in self._files.list("checkpoints"))
        return sorted(((int(name[1]), name[2] or "") for name in names if name), reverse=True)

    def fetch_checkpoint(self, into: CheckpointStore) -> bool:
        """The newest whole one, if there is any; `damaged` then says what was wrong with newer ones."""
        for step, suffix in self._retrying("list", self._steps):
            try:
                if self._fetch_step(step, suffix, into.path(step, ".partial")):
                    self.damaged.pop(step, None)
                    return True
            except Damaged as problem:
                self.damaged[step] = str(problem)
        return False

    def _fetch_step(self, step: int, suffix: str, folder: Path) -> bool:
        def fetch(names: list[str]) -> None:
            # A replacement that is pending holds only the files that differ, and have not been moved yet.
            places = {
                name: place for place in (_folder(step), _folder(step, suffix)) for name in self._files.list(place)
            }
            for name in set(names) & places.keys():
                self._files.download(f"{places[name]}/{name}", folder / name)

        manifest = self._retrying("read", lambda: self._files.read(f"{_folder(step, suffix)}/{MANIFEST}"))
        if manifest is None:  # an upload that never ended
            return False
        names = list(store.parse_manifest(manifest, step, f"{self.url}/{_folder(step)}")["files"])
        folder.mkdir(parents=True, exist_ok=True)
        self._retrying("read", lambda: fetch(names))
        (folder / MANIFEST).write_bytes(manifest)
        store.verify(folder, step)
        return True

    # Writing

    def send(
        self,
        folder: Path,
        checkpoint: Checkpoint | None,
        keep: int,
        *,
        is_last: bool,
        check_source: Callable[[], None] = lambda: None,
    ) -> None:
        """The run's files and then its checkpoint, so that a checkpoint never outlives the lines that lead to it.

        The summary follows only the last, so that it never stands over a folder that is not whole.
        """
        self._furthest = max(self._furthest, checkpoint.step if checkpoint else -1)

        def confirm() -> None:
            check_source()
            self._confirm()

        def attempt() -> None:
            try:
                check_source()
                if is_last:
                    self._forget_what_has_gone(checkpoint)
                if self._send(folder, checkpoint, keep, confirm) and is_last:
                    self._send_if_changed(folder, folder / SUMMARY, confirm)
            except Exception:
                self._manifests = None
                raise

        self._retrying("write to", attempt)

    def _forget_what_has_gone(self, checkpoint: Checkpoint | None) -> None:
        """Files that someone has deleted are then sent again."""
        present = set(self._files.list())
        self._sent = {name: stamp for name, stamp in self._sent.items() if name.partition("/")[0] in present}
        if checkpoint and {MANIFEST, *checkpoint.manifest["files"]} - set(self._files.list(_folder(checkpoint.step))):
            self.damaged[checkpoint.step] = "a file has gone"
            if self._manifests is not None:
                self._manifests[checkpoint.step] = None

    def _send(self, folder: Path, checkpoint: Checkpoint | None, keep: int, confirm: Callable[[], None]) -> bool:
        if self._is_mirror and self._has_claimed and self._files.read(_OWNER) is None:  # it was deleted: fill it again
            self._has_claimed, self._manifests, self._sent = False, None, {}
        if self._manifests is None:
            self._manifests = self._take_stock(folder, self._furthest)
        tops = [path for path in folder.iterdir() if path.name not in ("checkpoints", SUMMARY) and path.name[0] != "."]
        for path in sorted(file for top in tops for file in (top.rglob("*") if top.is_dir() else [top])):
            self._send_if_changed(folder, path, confirm)
        if checkpoint is not None:
            if not self._send_checkpoint(checkpoint, self._manifests, confirm):
                return False
            self._prune(self._manifests, checkpoint.step, keep)
        return True

    def _take_stock(self, folder: Path, own_step: int) -> dict[int, dict[str, Any] | None]:
        """Find out what is there, and finish or clear what a kill or a failure has left."""
        if self._has_claimed:
            self._confirm()
        steps = self._steps()
        manifests = {step: self._read_manifest(step) for step, suffix in steps if not suffix}
        if (newest := max((step for step, manifest in manifests.items() if manifest), default=-1)) > own_step:
            raise RunError(f"{self.url} holds a run that is further on, at step {newest}, and is left as it is.")
        if not self._has_claimed:
            self._claim()
        self._files.cancel_uploads()
        for step in (step for step, suffix in steps if suffix):
            self._finish_replacing(step)
            manifests[step] = self._read_manifest(step)
        for name in {SUMMARY, store.BEST}.intersection(self._files.list()):
            if not (folder / name).exists():  # from after the checkpoint that the run has gone back to
                self._files.remove(name)
        return manifests

    def _read_manifest(self, step: int) -> dict[str, Any] | None:
        text = None if step in self.damaged else self._files.read(f"{_folder(step)}/{MANIFEST}")
        try:
            return None if text is None else store.parse_manifest(text, step, f"{self.url}/{_folder(step)}")
        except Damaged:
            return None

    def _send_if_changed(self, folder: Path, path: Path, confirm: Callable[[], None]) -> None:
        name = path.relative_to(folder).as_posix()
        try:
            if path.is_file() and self._sent.get(name) != (stamp := _stamp(path)):
                self._files.write(name, path, confirm)
                self._sent[name] = stamp
        except FileNotFoundError:
            if path.exists():  # else it was a tracker's temporary file
                raise

    def _send_checkpoint(
        self, checkpoint: Checkpoint, manifests: dict[int, dict[str, Any] | None], confirm: Callable[[], None]
    ) -> bool:
        """False if the step was saved again meanwhile. One that is there already is replaced by way of a second
        folder, so that there is no moment without a whole one."""
        step, there = checkpoint.step, manifests.get(checkpoint.step)
        if there == checkpoint.manifest:
            return True
        place = _folder(step, _PENDING if there else "")
        for name, entry in checkpoint.manifest["files"].items():
            if there and there["files"].get(name) == entry:
                continue
            # Copying a large object is slow. It goes in parts, which cannot land late, and has its checksum.
            if self._files.is_object_store and entry["bytes"] > _LARGE_BYTES:
                confirm()
                self._files.write_in_parts(f"{place}/{name}", checkpoint.folder / name)
            else:
                self._files.write(f"{place}/{name}", checkpoint.folder / name, confirm)
        text = (checkpoint.folder / MANIFEST).read_bytes()
        if json.loads(text) != checkpoint.manifest:
            self._manifests = None
            return False
        self._files.write(f"{place}/{MANIFEST}", text, confirm)
        self.damaged.pop(step, None)
        if there:
            self._finish_replacing(step)
        manifests[step] = checkpoint.manifest
        return True

    def _finish_replacing(self, step: int) -> None:
        pending = _folder(step, _PENDING)
        names = self._files.list(pending)
        for name in sorted(names, key=lambda name: name == MANIFEST):
            if MANIFEST in names and step not in self.damaged:
                self._files.move(f"{pending}/{name}", f"{_folder(step)}/{name}")
            else:
                self._files.remove(f"{pending}/{name}")
        self._files.remove_empty_folder(pending)

    def _prune(self, manifests: dict[int, dict[str, Any] | None], newest: int, keep: int) -> None:
        whole = sorted(step for step, manifest in manifests.items() if manifest)
        kept = {*whole[-keep:], *self.sparing.choose(whole)}
        for step in [step for step in manifests.keys() - kept if step <= newest]:
            manifest = manifests.pop(step)
            if not (manifest and manifest.get("spared")):
                self._confirm()
                for name in (MANIFEST, *(manifest["files"] if manifest else store.PARTS)):
                    self._files.remove(f"{_folder(step)}/{name}")
                self._files.remove_empty_folder(_folder(step))

    # One writer

    def _claim(self) -> None:
        """An earlier job looks at the owner between sending a file and moving it, so none of its files can follow."""
        self._files.cancel_uploads()
        self._files.write(_OWNER, self._token)
        self._files.cancel_uploads()
        self._has_claimed = True

    def _confirm(self, files: RemoteFiles | None = None) -> None:
        deadline = time.monotonic() + _DOUBT_SECONDS
        while (owner := (files or self._files).read(_OWNER)) is None and time.monotonic() < deadline:
            time.sleep(0.5)
        if owner != self._token:
            fate = "deleted" if owner is None else f"taken by another job ({_first_line(owner)})"
            raise NotOurs(f"{self.url} was {fate}")

    @contextlib.contextmanager
    def leased(self, on_loss: Callable[[str], None]) -> Iterator[None]:
        """There are no locks here, so a live job keeps rewriting a file, and a newcomer watches whether it changes."""
        seen = self._retrying("read", lambda: self._files.read(LOCK_FILE))
        deadline = time.monotonic() + _LEASE_SECONDS
        while seen is not None and time.monotonic() < deadline:
            time.sleep(0.5)
            now = self._retrying("read", lambda: self._files.read(LOCK_FILE))
            if now is not None and now != seen:
                holder = _first_line(now)
                raise InputError(f"{self.url} is in use by another job ({holder}). Stop it, or choose another --out.")
            seen = now
        self._retrying("write to", lambda: _renew(self._files))
        self._retrying("write to", self._claim)
        done = threading.Event()
        thread = threading.Thread(target=self._keep_lease, args=(done, on_loss), name="samestep-lease", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join(_LEASE_SECONDS)

    def _keep_lease(self, done: threading.Event, on_loss: Callable[[str], None]) -> None:
        files, is_over = None, False
        while not is_over:
            is_over = done.wait(_RENEWAL_SECONDS)
            try:
                files = files or self._connect()  # its own, as not every client may be shared between threads
                self._confirm(files)
                if is_over:
                    files.remove(LOCK_FILE)
                else:
                    _renew(files)
            except NotOurs as loss:
                if not done.is_set():
                    with contextlib.suppress(RunError):  # the next save says so too
                        on_loss(str(loss))
                return
            except Exception:  # an outage shows at the next save
                files = None


def _renew(files: RemoteFiles) -> None:
    files.write_in_place(LOCK_FILE, f"on {socket.gethostname()}\n{uuid.uuid4()}\n".encode())


def _first_line(content: bytes) -> str:
    return content.decode(errors="replace").partition("\n")[0]


def _folder(step: int, suffix: str = "") -> str:
    return f"checkpoints/step-{step:08d}{suffix}"


def _stamp(path: Path) -> tuple[int, int, int]:
    return (status := path.stat()).st_size, status.st_mtime_ns, status.st_ino
