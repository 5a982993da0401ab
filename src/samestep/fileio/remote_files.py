"""Files wherever fsspec reaches. An upload is whole or absent, and one that comes late cannot replace a newer file.

A server may carry out a request long after its client has given up. So a file is sent under a name that is used once,
and then moved into place. A late upload lands on that name; a late move finds its source gone.
"""

import contextlib
import ftplib
import uuid
from collections.abc import Callable
from pathlib import Path

from samestep.errors import InputError
from samestep.fileio import files

# These have no folders to make, and move a file by copying it.
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "az", "oss", "tos", "oci"}
_STAGED = ".upload-"
_LONGEST_ANSWER_SECONDS = 120


def is_refusal(error: Exception) -> bool:
    """Whether trying again is of no use. Each backend has exceptions of its own."""
    kinds = (PermissionError, FileNotFoundError, FileExistsError, NotADirectoryError, ftplib.error_perm)
    status = getattr(error, "code", None) or getattr(error, "status_code", None)  # gcsfs, adlfs
    is_forbidden = status in (401, 403) or str(error).startswith("Forbidden")  # gcsfs raises a plain OSError
    return isinstance(error, kinds) or is_forbidden or "Credentials" in type(error).__name__


class RemoteFiles:
    """Names are relative to the URL. Errors are the backend's own."""

    def __init__(self, url: str, answer_seconds: float) -> None:
        import fsspec

        try:
            self._system, self._root = fsspec.core.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InputError(f"Cannot use {url}: {error}. For s3://, install s3fs.") from None
        if hasattr(self._system, "read_timeout"):  # s3fs would give up on a request after 15 seconds
            self._system.read_timeout = max(self._system.read_timeout, min(answer_seconds, _LONGEST_ANSWER_SECONDS))
        protocols = self._system.protocol
        self.is_object_store = not _OBJECT_STORES.isdisjoint([protocols] if isinstance(protocols, str) else protocols)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def list(self, folder: str = "") -> list[str]:
        try:
            paths = self._system.ls(self._path(folder), detail=False)
        except (FileNotFoundError, ftplib.error_perm) as error:
            _raise_unless_missing(error)
            return []
        return [path.rstrip("/").rpartition("/")[2] for path in paths if path.rstrip("/") != self._path(folder)]

    def read(self, name: str) -> bytes | None:
        try:
            return self._system.cat_file(self._path(name))
        except (FileNotFoundError, ftplib.error_perm) as error:
            _raise_unless_missing(error)
            return None

    def download(self, name: str, target: Path) -> None:
        self._system.get_file(self._path(name), str(target))

    def write_in_place(self, name: str, content: Path | bytes) -> None:
        """Only for a file of which a part, or a late copy, can do no harm. It may grow while it is sent."""
        self._make_parent(name)
        with self._system.open(self._path(name), "wb") as target:
            for chunk in [content] if isinstance(content, bytes) else files.read_chunks(content):
                target.write(chunk)

    def write_in_parts(self, name: str, content: Path) -> None:
        """For a large file in an object store, which shows it only once all its parts have arrived."""
        self._system.put_file(str(content), self._path(name))

    def write(self, name: str, content: Path | bytes, before_moving: Callable[[], None] = lambda: None) -> None:
        """After a failure, call `cancel_uploads` before writing anything newer."""
        staged = f"{_STAGED}{name.rpartition('/')[2][:100]}-{uuid.uuid4().hex}"
        try:
            self.write_in_place(staged, content)
            before_moving()
        except Exception:
            with contextlib.suppress(Exception):
                self.remove(staged)
            raise
        self.move(staged, name)

    def move(self, source: str, target: str) -> None:
        self._make_parent(target)
        try:
            if self.is_object_store:
                self._system.cp_file(self._path(source), self._path(target))
                self.remove(source)
            else:
                self._system.mv(self._path(source), self._path(target))
        except FileNotFoundError:
            raise OSError(f"{source} has gone") from None  # no refusal: it can be sent again

    def cancel_uploads(self) -> None:
        """Whoever began them, they can no longer land."""
        for name in self.list():
            if name.startswith(_STAGED):
                self.remove(name)
        if hasattr(self._system, "abort_mpu"):  # S3 bills the parts of an unfinished upload until it is aborted
            with contextlib.suppress(Exception):  # that needs permissions of its own
                bucket, _, prefix = f"{self._root}/".partition("/")
                found = self._system.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
                for upload in found.get("Uploads", ()):
                    if upload["Key"].removeprefix(prefix).startswith((_STAGED, "checkpoints/step-")):
                        self._system.abort_mpu(bucket, upload["Key"], upload["UploadId"])

    def remove(self, name: str) -> None:
        try:
            self._system.rm_file(self._path(name))
        except (FileNotFoundError, ftplib.error_perm) as error:
            _raise_unless_missing(error)

    def remove_empty_folder(self, name: str) -> None:
        if not self.is_object_store:
            with contextlib.suppress(OSError, ftplib.error_perm):
                self._system.rmdir(self._path(name))

    def _make_parent(self, name: str) -> None:
        if not self.is_object_store:
            self._system.makedirs(self._path(name.rpartition("/")[0]), exist_ok=True)


def _raise_unless_missing(error: Exception) -> None:
    if isinstance(error, ftplib.error_perm) and not str(error).startswith("550"):
        raise error
