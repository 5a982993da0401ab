"""A CSV or parquet table with a row for each file, as spreadsheets and people save one.

Nothing but its content tells a table's separator, or a title from its header. The cells that name files do: the right
separator sets most of them apart, and the data begins with the first.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import samestep
from samestep.kit import decode, normal_name, suggest
from samestep.recipes.common.extras import import_extra

TABLE_EXTENSIONS = (".csv", ".tsv", ".tab", ".txt", ".parquet", ".pq", ".xlsx", ".xls", ".ods")

_SEPARATORS = (",", ";", "\t", "|", " ")
_ROWS_TO_JUDGE_BY = 60
_INVISIBLE = re.compile("[\u200b\u200e\u200f\u2060\ufeff\x1a\0]")
_KEPT_AS_TEXT = re.compile(r"""="(.*)"|'([^']*)'?""")  # by a spreadsheet's formula or apostrophe
_HAS_ENDING = re.compile(r"\S\.[A-Za-z]\w{1,3}$")

NamesFile = Callable[[str], bool]


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Table:
    file: Path
    header: list[str]
    """Empty if it has none."""
    rows: list[Row]
    separator: str | None
    """None for parquet."""

    def place(self, row: Row) -> str:
        return f"{self.file}, {'line' if self.separator else 'row'} {row.line}"

    def name(self, column: int) -> str:
        return (self.header[column] if column < len(self.header) else "") or f"column {column + 1}"

    def find(self, name: str) -> int | None:
        """Letter case and spacing count only where they tell two columns apart."""
        found = [n for n, own in enumerate(self.header) if own == name]
        found = found or [n for n, own in enumerate(self.header) if _plain(own) == _plain(name)]
        if len(found) > 1:
            raise samestep.InputError(f"{self.file} has {len(found)} columns called '{name}'. Rename all but one.")
        return found[0] if found else None

    def column(self, name: str, key: str) -> int:
        if (found := self.find(name)) is None:
            hint = suggest(name, filter(None, self.header)) if self.header else "It has no header; add one."
            raise samestep.InputError(f"{self.file} has no column '{name}'. {hint}", key=key)
        return found

    def columns(self) -> list[int]:
        """Without empty ones, and without the nameless row numbers that pandas and R write."""

        def counts(column: int) -> bool:
            if self.header and not re.fullmatch(r"column \d+|Unnamed: \d+", self.name(column)):
                return True
            cells = {row.cell(column) for row in self.rows} - {""}
            return bool(cells) and not (self.header and all(map(str.isdecimal, cells)))

        return list(filter(counts, range(max(len(self.header), *(len(row.cells) for row in self.rows)))))


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_EXTENSIONS and not path.is_dir()


def read_table(file: Path, tests: Sequence[NamesFile], key: str) -> Table:
    """`tests` say whether a cell names a file. Each is used only if those before it find none."""
    try:
        content = file.read_bytes()
    except OSError as error:
        raise samestep.InputError(f"cannot read the table {file}: {error.strerror}.", key=key) from None
    if content.startswith(b"PAR1"):
        table = _read_parquet(file, key)
    elif content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")) or (text := decode(content, "cp1252")) is None:
        raise samestep.InputError(f"{file} is neither text nor parquet. Save it as CSV, in UTF-8.", key=key)
    else:
        table = _read_text(file, text, tests)
    if not table.rows:
        raise samestep.InputError(f"{file} has no rows of data.", key=key)
    return table


def _plain(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name.lstrip("# ").casefold())


def _tidy(cell: str) -> str:
    cell = (cell if cell.isascii() and cell.isprintable() else _INVISIBLE.sub("", normal_name(cell))).strip()
    if cell[:1] in ("=", "'") and (kept := _KEPT_AS_TEXT.fullmatch(cell)):
        return kept[1] or kept[2] or ""
    return cell.replace("\xa0", " ")


def _read_parquet(file: Path, key: str) -> Table:
    def as_text(value: Any) -> str:
        if isinstance(value, list):
            return json.dumps(value, default=str)
        return "" if value is None or isinstance(value, bytes | dict) else _tidy(str(value))

    parquet = import_extra("pyarrow.parquet", "Reading parquet", "shards")
    try:
        table = parquet.read_table(file)
    except (OSError, ValueError, NotImplementedError) as error:
        raise samestep.InputError(f"{file} is damaged: {error}", key=key) from None
    names = [re.sub(r"__index_level_\d+__", "", name) for name in table.column_names]
    records = zip(*(map(as_text, column.to_pylist()) for column in table.columns), strict=True)
    return Table(file, names, [Row(n, list(cells)) for n, cells in enumerate(records, 1) if any(cells)], None)


def _parse(file: Path, text: str, separator: str, most: int | None = None) -> list[Row]:
    """The rows that are not empty, each with the line on which it begins."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    rows: list[Row] = []
    line = 1
    try:
        for cells in reader:
            if any(cells := list(map(_tidy, cells))):
                rows.append(Row(line, cells))
            if len(rows) == most:
                break
            line = reader.line_num + 1
    except csv.Error:
        if most is None:
            raise _unclosed(file, line) from None
    return rows


def _unclosed(file: Path, line: int) -> samestep.InputError:
    return samestep.InputError(f"{file}, line {line}: a quotation mark is not closed, and hides the rows after it.")


def _filled(row: Row) -> int:
    return sum(map(bool, row.cells))


def _read_text(file: Path, text: str, tests: Sequence[NamesFile]) -> Table:
    samples = {separator: _parse(file, text, separator, _ROWS_TO_JUDGE_BY) for separator in _SEPARATORS}
    for names_file in tests:
        named: dict[tuple[str, int], set[str]] = {}
        for separator, rows in samples.items():
            for column, cell in (item for row in rows if len(row.cells) > 1 for item in enumerate(row.cells)):
                if cell and names_file(cell):
                    named.setdefault((separator, column), set()).add(cell)
        if named:
            separator, column = max(named, key=lambda choice: len(named[choice]))
            return _cut_out(file, _parse(file, text, separator), separator, column, names_file)
    # The caller will report that its files are missing.
    separator = max(_SEPARATORS[:-1], key=lambda choice: sum(_filled(row) > 1 for row in samples[choice]))
    rows = _parse(file, text, separator)
    start = next((n for n, row in enumerate(rows) if _filled(row) > 1), 0)
    return Table(file, rows[start].cells if rows else [], rows[start + 1 :], separator)


def _cut_out(file: Path, rows: list[Row], separator: str, column: int, names_file: NamesFile) -> Table:
    """The header and the data, from among titles and notes. `column` names the files."""

    def is_found(row: Row) -> bool:
        return bool(row.cell(column)) and names_file(row.cell(column))

    def is_note(row: Row) -> bool:
        first = next(filter(None, row.cells))
        is_prose = _filled(row) == 1 and not _HAS_ENDING.search(first) and re.search(r"\s|^[\W_]+$|^sep=", first)
        return bool(first.startswith(("#", "//")) or is_prose) and not is_found(row)

    start = next(n for n, row in enumerate(rows) if is_found(row))
    model = rows[start].cell(column)
    values = {(n, cell.casefold()) for row in rows[start : start + 1000] for n, cell in enumerate(row.cells) if cell}

    def is_header(row: Row) -> bool:
        """As against a row whose file is missing, which must be reported."""
        own = row.cell(column)
        is_alike = _HAS_ENDING.search(own) or (re.search(r"\d", own) and re.search(r"\d", model))
        is_known = all((n, cell.casefold()) in values for n, cell in enumerate(row.cells) if cell and n != column)
        return _filled(row) > 1 and not is_alike and (not is_known or row.cells in (r.cells for r in rows[start:]))

    above = [n for n in range(start) if is_header(rows[n])]
    header = rows[above[-1]].cells if above else []
    first = (
        above[-1] + 1 if above else next((n for n in range(start) if _HAS_ENDING.search(rows[n].cell(column))), start)
    )
    data = [row for row in rows[first:] if row.cells != header and not is_note(row)]
    for row in data:
        hidden = (line for cell in row.cells if "\n" in cell for line in cell.split("\n")[1:])
        if any(is_found(Row(0, list(map(_tidy, line.split(separator))))) for line in hidden):
            raise _unclosed(file, row.line)
        if header and any(row.cells[len(header) :]):
            raise samestep.InputError(
                f"{file}, line {row.line}: this row has more cells than the header's {len(header)}. "
                f"Put a cell that holds {separator!r} in quotation marks."
            )
    return Table(file, header, data, separator)
