"""Columns from a CSV file, also as a spreadsheet saves it. Every fault is a ValueError that names its cause."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from samestep.kit import decode

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20
# By decimal mark. Digits are either not grouped, or grouped in threes.
_NUMBER = {
    mark: re.compile(rf"[+-]?(\d*|\d{{1,3}}([{group} '’\u00a0\u202f]\d{{3}})+)(\{mark}\d*)?([eE][+-]?\d+)?")
    for mark, group in ((".", ","), (",", "."))
}


@dataclass(frozen=True)
class Table:
    columns: dict[str, Sequence[str]]
    lines: list[int]
    """Where each row stands in the file."""

    def texts(self, name: str) -> np.ndarray:
        cells = [cell.strip() for cell in self.columns[name]]
        if "" in cells:
            raise ValueError(f"line {self.lines[cells.index('')]}: {name} is empty")
        return np.array(cells)

    def numbers(self, *names: str) -> np.ndarray:
        """A row for each name. They are read together, since they share the file's decimal mark."""
        cells = [cell for name in names for cell in self.columns[name]]
        try:
            values = np.array(cells, np.float64)
        except ValueError:
            values = _read_local_numbers([cell.strip().replace("−", "-") for cell in cells])
        if not (finite := np.isfinite(values)).all():
            first = int(finite.argmin())
            column, row = divmod(first, len(self.lines))
            raise ValueError(f"line {self.lines[row]}: {names[column]} is {cells[first]!r}, which is not a number")
        return values.reshape(len(names), -1)


def _read_local_numbers(cells: list[str]) -> np.ndarray:
    """By the decimal mark that fits more cells; NaN for the cells that it does not fit."""
    point, comma = (np.array([_local_number(cell, mark) for cell in cells]) for mark in ".,")
    if np.isfinite(point).all() and np.isfinite(comma).all() and (differs := point != comma).any():
        raise ValueError(
            f"in {cells[int(differs.argmax())]!r} the separator may mark decimals or thousands. "
            "Save the numbers without a thousands separator"
        )
    return max(point, comma, key=lambda values: np.isfinite(values).sum())


def _local_number(cell: str, mark: str) -> float:
    if not _NUMBER[mark].fullmatch(cell):
        return np.nan
    try:
        return float(re.sub(rf"[^\deE+\-{mark}]", "", cell).replace(mark, "."))
    except ValueError:
        return np.nan


def _plain_name(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", cell.strip().strip("\"'\ufeff").strip()).upper()


def _find_header(text: io.StringIO, names: Sequence[str]) -> tuple[int, str, list[str]]:
    """Reads up to the header, and gives its line number, its delimiter and its names."""
    missing = list(names)
    for number in range(1, _MOST_TITLE_LINES + 2):
        line = text.readline()
        for delimiter in _DELIMITERS:
            header = [_plain_name(cell) for cell in line.split(delimiter)]
            missing = min(missing, [name for name in names if name not in header], key=len)
            if not missing:
                if doubled := [name for name in names if header.count(name) > 1]:
                    raise ValueError(f"line {number}: there are two columns {doubled[0]}")
                return number, delimiter, header
    if len(missing) == len(names):
        raise ValueError(f"there is no header line with the columns {', '.join(names)}")
    raise ValueError(f"the header has no column {', '.join(missing)}")


def read_table(content: bytes, names: Sequence[str]) -> Table:
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ValueError("this is a workbook or an archive, not text. Save or unpack it as CSV")
    text = (decode(content, "cp1252", "latin_1") or "").rstrip("\x1a")
    if not text.strip():
        raise ValueError("the file is empty")
    stream = io.StringIO(text, newline=None)
    header_line, delimiter, header = _find_header(stream, names)
    places = [header.index(name) for name in names]
    width, needed = len(header), max(places) + 1
    while not header[width - 1]:
        width -= 1
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
    rows, lines = [], []
    try:
        for row in reader:
            if not "".join(row).strip():
                continue
            line = header_line + reader.line_num
            if len(row) < needed or (len(row) > width and "".join(row[width:]).strip()):
                raise ValueError(f"line {line} has {len(row)} cells, but the header has {width}")
            rows.append(row)
            lines.append(line)
    except csv.Error as error:
        raise ValueError(f"line {header_line + reader.line_num}: {error}") from None
    if not rows:
        raise ValueError("there are no rows below the header")
    return Table({name: [row[place] for row in rows] for name, place in zip(names, places, strict=True)}, lines)
