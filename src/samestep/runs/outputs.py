"""Files and tables that a command writes for the user."""

import contextlib
import csv
import io
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from samestep.errors import InputError, abridge
from samestep.fileio import files
from samestep.fileio.json_lines import strict

_FORMULA_STARTS = ("=", "+", "-", "@")


def refuse_to_overwrite(paths: Iterable[Path]) -> None:
    if taken := [path for path in paths if path.exists() or path.is_symlink()]:
        exists = "exists" if len(taken) == 1 else "exist"
        raise InputError(f"{abridge(taken, 3)} already {exists}. Choose another --out, or add --overwrite.")


def write_file(path: Path, content: bytes | files.Chunks) -> None:
    """Whole or not at all."""
    try:
        with contextlib.suppress(FileExistsError):  # a file in the folder's place: writing then says so
            path.parent.mkdir(parents=True, exist_ok=True)
        files.replace_file(path, [content] if isinstance(content, bytes) else content)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


@contextlib.contextmanager
def scratch_folder(target: Path) -> Iterator[Path]:
    """For files that a library writes itself. It is on the disk of `target`, where they are then moved."""
    near = next(folder for folder in (target, *target.absolute().parents) if folder.is_dir())
    try:
        with tempfile.TemporaryDirectory(prefix=".export-", dir=near) as folder:
            yield Path(folder)
    except OSError as error:
        if error.errno is None:  # transformers tells of a missing model in this way
            raise
        raise InputError(f"Cannot write {target}: {error.strerror}. Choose another place.") from None


def move_file(path: Path, source: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as file:
        os.fsync(file.fileno())
    files.rename(source, path)


def as_json(rows: Sequence[Mapping[str, Any]]) -> str:
    return "[\n" + ",\n".join(f"  {json.dumps(strict(dict(row)))}" for row in rows) + "\n]\n"


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    columns = sorted(dict.fromkeys(key for row in rows for key in row), key=lambda key: key == "error")
    text = io.StringIO()
    # Text is quoted too, so that a spreadsheet which splits at semicolons does not split it.
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue().encode(errors="backslashreplace").decode()


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that looks like a formula; an apostrophe keeps it text."""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith(_FORMULA_STARTS) or value[:1] in ("\t", "\r") else value
    return json.dumps(strict(value)) if isinstance(value, list | tuple | dict) else strict(value)
