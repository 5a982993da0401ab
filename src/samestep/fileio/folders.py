"""Finding files, in the same order on every machine."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from samestep.errors import InputError

_HOUSEKEEPING = ("__MACOSX", "@eaDir")  # left by macOS's zip and by Synology's thumbnails


def normal_name(name: str) -> str:
    """One spelling for names that look the same: macOS stores `é` as two code points, most others as one."""
    return unicodedata.normalize("NFC", name)


def visible_entries(folder: str | os.PathLike[str]) -> list[os.DirEntry[str]]:
    """What a folder holds that is not hidden, in the same order on every machine."""
    try:
        with os.scandir(folder) as entries:
            found = [entry for entry in entries if entry.name[0] != "." and entry.name not in _HOUSEKEEPING]
    except OSError as error:
        raise InputError(f"Cannot list the folder {os.fspath(folder)}: {error.strerror}.") from None
    return sorted(found, key=lambda entry: (normal_name(entry.name), entry.name))


def is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def list_files(folder: str | os.PathLike[str], extensions: tuple[str, ...]) -> Iterator[str]:
    """The files at any depth, in a fixed order. Links are followed, unless they lead back up."""
    root = Path(folder)
    above = {os.path.realpath(parent) for parent in root.absolute().parents}
    return _walk(str(root), extensions, above.union(map(str, Path(os.path.realpath(root)).parents)))


def _walk(folder: str, extensions: tuple[str, ...], above: set[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:
        return
    for entry in visible_entries(folder):
        if is_folder(entry):
            yield from _walk(entry.path, extensions, above | {real})
        # A broken link is listed, so that it is reported when read.
        elif entry.name.lower().endswith(extensions) and (entry.is_symlink() or entry.is_file()):
            yield entry.path
