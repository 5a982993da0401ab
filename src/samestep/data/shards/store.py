"""Finding shard files and reading ranges of them, on a disk or wherever fsspec reaches."""

import glob
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from samestep.data.indexed import SourceError
from samestep.errors import InputError
from samestep.fileio.folders import list_files, normal_name
from samestep.fileio.places import is_url
from samestep.fileio.remote_files import is_refusal

logger = logging.getLogger(__name__)

T = TypeVar("T")

_READING_SECONDS, _LISTING_SECONDS = 600.0, 60.0
_DOUBT_SECONDS = 15.0  # a server that is starting may deny that it has a file
_VERSIONS = ("ETag", "etag", "blob_id", "md5Hash", "Last-Modified", "mtime", "modify", "created")

# By process: a connection must be neither used nor closed after a fork.
_systems: dict[tuple[int, str], Any] = {}


class ShardFile(NamedTuple):
    url: str
    size: int
    version: str
    """What the file system changes when the file is written."""
    touched: int = 0
    """A local file's ctime. It shows a change behind an old mtime, but is no sign of one."""

    @property
    def is_remote(self) -> bool:
        return is_url(self.url)

    def read(self, start: int, stop: int) -> bytes:
        stop = min(stop, self.size)
        if start >= stop:
            return b""
        content, now = self._fetch(start, stop) if self.is_remote else self._read_local(start, stop)
        if (now.size, now.version) != (self.size, self.version):
            raise SourceError(f"{self.url} has changed while it was in use. Put it back, or start the run again.")
        if len(content) != stop - start:
            raise SourceError(f"{self.url} gave {len(content)} bytes for a range of {stop - start}. Download it first.")
        return content

    def _read_local(self, start: int, stop: int) -> tuple[bytes, "ShardFile"]:
        try:
            descriptor = os.open(self.url, os.O_RDONLY)
            try:
                content = os.pread(descriptor, stop - start, start)
                while len(content) < stop - start and (  # one call moves 2 GB at most
                    more := os.pread(descriptor, stop - start - len(content), start + len(content))
                ):
                    content += more
                return content, _local(self.url, os.fstat(descriptor))
            finally:
                os.close(descriptor)
        except OSError as error:
            raise SourceError(f"Cannot read {self.url}: {error.strerror}.") from None

    def _fetch(self, start: int, stop: int) -> tuple[bytes, "ShardFile"]:
        def fetch(system: Any) -> tuple[bytes, ShardFile]:
            return system.cat_file(self.url, start=start, end=stop), _remote(self.url, system.info(self.url), self)

        return _retrying(self.url, fetch, _READING_SECONDS, _DOUBT_SECONDS)


def _local(path: str, status: os.stat_result) -> ShardFile:
    return ShardFile(path, status.st_size, str(status.st_mtime_ns), status.st_ctime_ns)


def _remote(url: str, info: dict[str, Any], listed: ShardFile | None = None) -> ShardFile:
    """A listing and a look at one file need not give the same fields."""
    versions = [f"{key}={info[key]}" for key in _VERSIONS if info.get(key)]
    if listed is not None:
        field = listed.version.partition("=")[0]
        versions = [*(version for version in versions if version.startswith(f"{field}=")), listed.version]
    if info.get("size") is None:
        raise InputError(f"The server does not tell the size of {url}, so it cannot be read in parts. Download it.")
    return ShardFile(url, int(info["size"]), versions[0] if versions else "")


def _system(url: str) -> Any:
    import fsspec

    key = (os.getpid(), "/".join(url.split("/")[:3]))
    if key not in _systems:
        try:
            _systems[key] = fsspec.core.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)[0]
        except (ImportError, ValueError) as error:
            raise InputError(f"Cannot use {url}: {error}. For s3://, install s3fs.") from None
    return _systems[key]


def takes_parallel_requests(url: str) -> bool:
    return _retrying(url, lambda system: system.async_impl or system.protocol == "hf", _READING_SECONDS, 0)


def _retrying(url: str, attempt: Callable[[Any], T], seconds: float, seconds_if_refused: float) -> T:
    began, pause = time.monotonic(), 0.25
    while True:
        system = None
        try:
            return attempt(system := _system(url))
        except InputError:
            raise
        except Exception as error:  # each backend has exceptions of its own
            if system is not None and not system.async_impl:  # FTP and SFTP do not mend a broken connection
                _systems.pop((os.getpid(), "/".join(url.split("/")[:3])), None)
            cause = error.__cause__  # over HTTP, a server that is down looks like a file that is missing
            is_outage = isinstance(cause, OSError | TimeoutError) or getattr(cause, "status", 0) >= 500
            if time.monotonic() + pause - began > (
                seconds_if_refused if is_refusal(error) and not is_outage else seconds
            ):
                raise SourceError(f"Cannot read {url}: {error} ({type(error).__name__})") from None
            logger.warning("Cannot read %s (%s). Trying again.", url, error)
        time.sleep(pause)
        pause = min(2 * pause, 10.0)


def find(patterns: list[str], endings: tuple[str, ...]) -> list[ShardFile]:
    """Sorted, and each once. From a folder, only the files with one of these endings."""
    files: dict[str, ShardFile] = {}
    for pattern in (each for given in patterns for each in _expand_braces(given)):
        found = _find_remote(pattern, endings) if is_url(pattern) else _find_local(pattern, endings)
        if not found:
            raise InputError(f"No shard matches {pattern}. Give a file, a folder or a pattern such as 'train-*.tar'.")
        files |= {file.url: file for file in found}
    return sorted(files.values(), key=lambda file: (normal_name(file.url), file.url))


def _expand_braces(pattern: str) -> Iterator[str]:
    """`{000..127}` and `{a,b}`, as in WebDataset."""
    if (match := re.search(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}", pattern)) is None:
        yield pattern
        return
    first, last, listed = match.groups()
    if not listed and int(first) > int(last):
        raise InputError(f"The range in {pattern} is empty.")
    parts = listed.split(",") if listed else (str(n).zfill(len(first)) for n in range(int(first), int(last) + 1))
    for part in parts:
        yield from _expand_braces(pattern[: match.start()] + part + pattern[match.end() :])


def _find_local(pattern: str, endings: tuple[str, ...]) -> list[ShardFile]:
    paths = [pattern] if Path(pattern).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
    files = list(list_files(pattern, endings)) if Path(pattern).is_dir() else [p for p in paths if not Path(p).is_dir()]
    try:
        return [_local(path, Path(path).stat()) for path in files]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _find_remote(pattern: str, endings: tuple[str, ...]) -> list[ShardFile]:
    def look(system: Any) -> list[ShardFile]:
        if re.search(r"[*\[]", pattern):
            found = system.glob(pattern, detail=True)
        elif (info := system.info(pattern))["type"] != "directory":
            return [_remote(pattern, info)]
        else:
            found = system.find(pattern, detail=True)
            found = {path: info for path, info in found.items() if path.lower().endswith(endings)}
        # A listing leaves out what the URL says of the server, such as its port.
        root = system._strip_protocol(fixed := re.split(r"/[^/]*[*\[]", pattern)[0]).rstrip("/")
        urls = {fixed + path.removeprefix(root): info for path, info in found.items() if info["type"] != "directory"}
        visible = {url: info for url, info in urls.items() if not url.rpartition("/")[2].startswith(".")}
        return [_remote(url, info if info.get("size") else system.info(url)) for url, info in visible.items()]

    try:
        return _retrying(pattern, look, _LISTING_SECONDS, 0)
    except SourceError as error:
        raise InputError(f"{error}\nCheck the URL and the credentials.") from None
