"""Which of a folder's files are data. None is left out in silence, and a stored run keeps those that it began with."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from samestep.errors import abridge
from samestep.fileio.folders import list_files

logger = logging.getLogger(__name__)

# Notes, labels and what file managers leave behind. Nobody takes these for samples.
_COMPANIONS = (
    ".aae", ".bib", ".cfg", ".csv", ".cue", ".db", ".htm", ".html", ".ini", ".ipynb", ".json", ".jsonl", ".lab", ".log",
    ".m3u", ".md", ".md5", ".parquet", ".py", ".sh", ".textgrid", ".tsv", ".txt", ".xls", ".xlsx", ".xml", ".xmp",
    ".yaml", ".yml", ":zone.identifier", "license", "readme",
)  # fmt: skip


@dataclass
class Rules:
    """Those under which a job is built."""

    as_format_1: bool = False
    made_a_difference: bool = False


_rules = [Rules()]


@contextlib.contextmanager
def building(*, as_format_1: bool) -> Iterator[Rules]:
    _rules.append(Rules(as_format_1))
    try:
        yield _rules[-1]
    finally:
        _rules.pop()


def began_in_format_1() -> bool:
    """Ask only where the answer changes the data: the job of such a run is then built a second time."""
    _rules[-1].made_a_difference = True
    return _rules[-1].as_format_1


@dataclass(frozen=True)
class FileKind:
    name: str
    endings: tuple[str, ...]
    """Such a file is listed unseen, so that a damaged one is reported when it is read."""
    format_1_endings: tuple[str, ...]
    recognizes: Callable[[str], bool]
    """Looks into a file with any other ending."""


class Listing:
    """Lists any number of folders, and on leaving its block says once what it has left out."""

    def __init__(self, kind: FileKind) -> None:
        self._kind = kind
        self._foreign: list[str] = []
        self._too_new: list[str] = []

    def __enter__(self) -> "Listing":
        return self

    def __exit__(self, *error: object) -> None:
        _warn(self._foreign, f"as they are in no {self._kind.name} format that can be read. Convert any that you need")
        _warn(self._too_new, "as this run began without them. A new run would use them")

    def files(self, folder: str | os.PathLike[str]) -> list[str]:
        return list(filter(self.takes, list_files(folder, ("",))))

    def takes(self, file: str) -> bool:
        kind, name = self._kind, file.lower()
        if name.endswith(kind.format_1_endings):
            return True
        if name.endswith(_COMPANIONS):
            return False
        if not (name.endswith(kind.endings) or kind.recognizes(file)):
            self._foreign.append(file)
        elif began_in_format_1():
            self._too_new.append(file)
        else:
            return True
        return False


def _warn(files: list[str], reason: str) -> None:
    if files:
        endings = dict.fromkeys(os.path.splitext(file)[1].lower() or "no ending" for file in files)  # noqa: PTH122
        logger.warning("%d file(s) (%s), such as %s, are left out, %s.", len(files), abridge(endings), files[0], reason)
