"""What a table says of each image: its class, its labels or its numbers, and its group."""

import itertools
import json
import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

import numpy as np

import samestep
from samestep.kit import abridge, normal_name, suggest
from samestep.recipes.classification.image_names import ImageNames
from samestep.recipes.common.table_numbers import read_numbers
from samestep.recipes.common.tables import Row, read_table

logger = logging.getLogger(__name__)

Target = Literal["class", "labels", "number"]

_NO_VALUE = re.compile(r"|[-–—?]+|n/a|na|nan|null|<na>|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
_YES, _NO = ("1", "true", "yes", "y", "x", "t"), ("0", "false", "no", "n", "f")


@dataclass(frozen=True)
class Columns:
    """The options on how to read a table."""

    image_column: str | None = None
    label_column: str | Sequence[str] | None = None
    target: Target | None = None
    group_column: str | None = None
    image_folder: Path | None = None
    match_case: bool = False


@dataclass(frozen=True)
class Labelled:
    classes: list[str]
    """Or the names of the labels, or of the numbers."""
    samples: list[tuple[str, Any]]
    """Each file with its class's number, or with an array that has a value for each name."""
    groups: dict[str, str]
    """By file."""


class LabelTable:
    def __init__(self, file: Path, options: Columns, key: str, training: "LabelTable | None" = None) -> None:
        """The columns that the `training` table has used are looked for by their names."""
        self._options, self._names = options, ImageNames(options.image_folder or file.absolute().parent, file)
        if not self._names.folder.is_dir() and options.image_folder:
            raise samestep.InputError(f"there is no folder {options.image_folder}.", key="options.image_folder")
        self._table = read_table(file, [self._names.is_at_hand, lambda cell: bool(self._names.candidates(cell))], key)
        self._choose_columns(training)
        self.target: Target = training.target if training else self._choose_target()

    def _choose_columns(self, training: "LabelTable | None") -> None:
        table, options, usable = self._table, self._options, self._table.columns()
        group = options.group_column
        self._group = table.find(group or "") if group and training else None
        if group and not training:
            self._group = table.column(group, "options.group_column")
        given = [options.label_column] if isinstance(options.label_column, str) else options.label_column
        labels = [table.column(name, "options.label_column") for name in given or ()]
        image = table.column(options.image_column, "options.image_column") if options.image_column else None
        if training is not None:
            image = table.find(training._table.name(training._image)) if image is None else image
            known = table.find(training._table.name(training._labels[0]))
            labels = labels or ([] if known is None else [known])
        free = [column for column in usable if column not in (self._group, image, *labels)]
        if len(free) < (image is None) + (not labels):
            raise samestep.InputError(
                f"{table.file} needs a column of images and one of labels, but has only "
                f"{abridge(repr(table.name(column)) for column in usable)}."
            )
        if image is None and (labels or len(free) == 2):  # then the labels' column is beyond doubt too
            free.insert(0, free.pop(next((n for n, column in enumerate(free) if self._names_images(column)), 0)))
        self._image: int = free.pop(0) if image is None else image
        self._labels: list[int] = labels or [next((column for column in free if column >= usable[1]), free[0])]
        if len({self._image, *self._labels}) <= len(self._labels):
            raise samestep.InputError("a column is named twice, or is the images' too.", key="options.label_column")

    def _names_images(self, column: int) -> bool:
        return any(row.cell(column) and self._names.candidates(row.cell(column)) for row in self._table.rows[:20])

    def _choose_target(self) -> Target:
        target, table = self._options.target, self._table
        if target in ("labels", "number") or (target and len(self._labels) == 1):
            return target
        if len(self._labels) == 1:
            self._require_plain_classes()
            return "class"
        cells = {_whole(row.cell(column)).casefold() for row in table.rows for column in self._labels}
        if target is None and cells <= {*_YES, *_NO, ""}:
            return "labels"
        raise samestep.InputError(
            "with several label columns, it is labels (each says yes or no) or number.", key="options.target"
        )

    def _require_plain_classes(self) -> None:
        """Measurements or lists of labels would make a class of each value, and nobody would notice."""
        rows = {self._fold(_whole(row.cell(self._labels[0]))): row for row in reversed(self._table.rows)}
        numbers = [cell for cell in rows if re.fullmatch(r"[-+$€£]?[\d.,]*\d(e[-+]?\d+)? ?[%€]?", cell)]
        doubts: list[tuple[str, Target]] = []
        for cell in rows:
            parts = set(filter(None, _split(cell, r"[,;|\s]")))
            if cell.startswith("[") or (len(parts) > 1 and parts <= rows.keys()):
                doubts.append((cell, "labels"))
        if len(numbers) == sum(not _NO_VALUE.fullmatch(cell) for cell in rows):
            doubts += [(cell, "number") for cell in numbers if not cell.lstrip("-").isdecimal()]
        if doubts:
            cell, target = min(doubts, key=lambda doubt: rows[doubt[0]].line)
            what = {"labels": "several labels", "number": "a measurement"}[target]
            text = f"'{cell}' may be {what}, or the name of a class. Set options.target={target}, or =class."
            raise self._refuse([rows[cell]], text)

    def read(self, classes: list[str] | None = None) -> Labelled:
        """Given the `classes` of training, it may have no others. The order of the rows makes no difference."""
        table, files = self._table, self._files()
        names = [table.name(column) for column in self._labels]
        values: Any
        if self.target == "number":
            self._require_values(self._labels, "label")
            values = np.array([read_numbers(table, column) for column in self._labels]).T
        elif len(self._labels) > 1:
            values = np.array([self._ticks(column) for column in self._labels]).T
            if unused := [repr(name) for name, own in zip(names, values.T, strict=True) if not own.any()]:
                logger.warning("%s: no image has the label %s.", table.file, abridge(unused))
        elif self.target == "labels":
            names, lists = self._numbered(self._label_lists(), files, classes)
            values = np.zeros((len(files), len(names)), bool)
            for number, own in enumerate(lists):
                values[number, own] = True
        else:
            self._require_values(self._labels, "label", files)
            names, lists = self._numbered([[_whole(row.cell(self._labels[0]))] for row in table.rows], files, classes)
            values = [own[0] for own in lists]
        groups = []
        if self._group is not None:
            self._require_values([self._group], "group")
            groups = [self._fold(_whole(row.cell(self._group))) for row in table.rows]
        kept = self._once_each(files, values, groups)
        # As folders are listed, so that the same images give the same steps.
        kept.sort(key=lambda n: (values[n] if self.target == "class" else 0, normal_name(files[n]).split("/")))
        logger.info(
            "%s: %d images under '%s', with their %s under %s.",
            *(
                table.file,
                len(kept),
                table.name(self._image),
                {"class": "class", "labels": "labels"}.get(self.target, "numbers"),
            ),
            abridge(f"'{table.name(column)}'" for column in self._labels),
        )
        by_file = {files[n]: groups[n] for n in kept} if groups else {}
        return Labelled(classes or names, [(files[n], values[n]) for n in kept], by_file)

    def _refuse(self, rows: list[Row], text: str) -> samestep.InputError:
        more = f" The same goes for line {abridge(row.line for row in rows[1:])}." if rows[1:] else ""
        return samestep.InputError(f"{self._table.place(rows[0])}: {text}{more}")

    def _require_values(self, columns: Iterable[int], what: str, files: Sequence[str] = ()) -> None:
        """A class may be called NA, if its folder is."""
        folders = {_folder_of(file) for file in files}
        for column in columns:
            rows = self._table.rows
            if empty := [row for row in rows if _NO_VALUE.fullmatch(cell := row.cell(column)) and cell not in folders]:
                found = f" (it says '{empty[0].cell(column)}')" if empty[0].cell(column) else ""
                text = f"the {what} under '{self._table.name(column)}' is empty{found}. Fill it in, or remove the row."
                raise self._refuse(empty, text)

    def _files(self) -> list[str]:
        table, column = self._table, self._image
        self._require_values([column], "image's name")
        found = [self._names.candidates(row.cell(column)) for row in table.rows]
        if not self._options.image_column and all(row.cell(column).isdecimal() for row in table.rows):
            self._refuse_row_numbers(found)
        if missing := [row for row, own in zip(table.rows, found, strict=True) if not own]:
            advice = "Correct the name, or remove the row."
            if len(missing) == len(found):
                others = [
                    n for n in table.columns() if missing[0].cell(n) and self._names.candidates(missing[0].cell(n))
                ]
                advice = (
                    "options.image_folder says where the images are, and options.image_column which column names them."
                )
                advice = f"Did you mean options.image_column='{table.name(others[0])}'?" if others else advice
            raise self._refuse(
                missing, f"there is no image '{missing[0].cell(column)}' in {self._names.folder}. {advice}"
            )
        for row, own in zip(table.rows, found, strict=True):
            if len(own) > 1:
                text = f"'{row.cell(column)}' may be {own[0]} or {own[1]}. Write its path, or set options.image_folder."
                raise self._refuse([row], text)
        return [own[0] for own in found]

    def _refuse_row_numbers(self, found: list[list[str]]) -> None:
        """They may fit files that are named by number, while another column names the right ones."""
        table = self._table
        for other in (n for n in table.columns() if self._names.is_at_hand(table.rows[0].cell(n))):
            if any(self._names.candidates(row.cell(other)) != own for row, own in zip(table.rows, found, strict=True)):
                raise samestep.InputError(
                    f"{table.file}: '{table.name(self._image)}' holds numbers, and '{table.name(other)}' other images. "
                    f"Did you mean options.image_column='{table.name(other)}'? If not, name the first."
                )

    def _ticks(self, column: int) -> list[bool]:
        """An empty cell says no, unless other cells say so in words."""
        rows = self._table.rows
        cells = [_whole(row.cell(column)).casefold() for row in rows]
        if set(cells) & set(_NO):
            self._require_values([column], "label")
        if odd := [row for row, cell in zip(rows, cells, strict=True) if cell not in (*_YES, *_NO, "")]:
            text = f"'{odd[0].cell(column)}' under '{self._table.name(column)}' is neither yes nor no. Write 1 or 0."
            raise self._refuse(odd, text)
        return [cell in _YES for cell in cells]

    def _label_lists(self) -> list[list[str]]:
        """Spaces part labels only in a column that has no other sign between them."""
        rows, cells = self._table.rows, [row.cell(self._labels[0]) for row in self._table.rows]
        between = r"[,;|\n]" if any(re.search(r"[,;|\n]|^\[.*\]$", cell) for cell in cells) else r"\s"
        lists = [[_whole(name) for name in _split(cell, between) if not _NO_VALUE.fullmatch(name)] for cell in cells]
        if doubt := _doubt_about_spaces(lists, are_parted_by_spaces=between == r"\s"):
            logger.warning("%s: %s Write a comma between labels, and after one alone.", self._table.file, doubt)
        if bare := [row for row, own in zip(rows, lists, strict=True) if not own]:
            logger.warning(
                "%s: the label is empty, here and in %d more rows. Such an image is taken to show none of the labels.",
                *(self._table.place(bare[0]), len(bare) - 1),
            )
        return lists

    def _fold(self, name: str) -> str:
        name = " ".join(name.split())
        return name if self._options.match_case else name.casefold()

    def _numbered(
        self, lists: list[list[str]], files: list[str], classes: list[str] | None
    ) -> tuple[list[str], list[list[int]]]:
        classes = classes or self._find_classes(lists, files)
        exact = {name: number for number, name in enumerate(classes)}
        numbers = {self._fold(name): number for name, number in exact.items()}
        numbered = [[exact.get(name, numbers.get(self._fold(name), -1)) for name in own] for own in lists]
        for row, own, found in zip(self._table.rows, lists, numbered, strict=True):
            if -1 in found:
                name = own[found.index(-1)]
                raise self._refuse([row], f"training has no image of '{name}'. {suggest(name, classes)}")
        return classes, numbered

    def _find_classes(self, lists: list[list[str]], files: list[str]) -> list[str]:
        """Where the labels are the names of the images' folders, they are spelt and ordered as those would be."""
        spellings: dict[str, Counter[str]] = {}
        for name, count in Counter(name for own in lists for name in own).items():
            spellings.setdefault(self._fold(name), Counter())[" ".join(name.split())] += count
        if mixed := [" and ".join(map(repr, own)) for own in spellings.values() if len(own) > 1]:
            logger.warning(
                "%s: these labels are taken for the same: %s. options.match_case=true keeps them apart.",
                *(self._table.file, abridge(mixed, 3)),
            )
        if len(spellings) < (2 if self.target == "class" else 1):
            raise samestep.InputError(
                f"{self._table.file} has {'only ' + repr(*spellings) if spellings else 'no label'} under "
                f"'{self._table.name(self._labels[0])}'. options.label_column names another column."
            )
        folders = {self._fold(name): name for name in sorted({_folder_of(file) for file in files})}
        if folders.keys() >= spellings.keys():
            return sorted(folders[key] for key in spellings)
        return [max(sorted(own), key=own.__getitem__) for _, own in sorted(spellings.items())]

    def _once_each(self, files: list[str], values: Any, groups: list[str]) -> list[int]:
        rows, first = self._table.rows, dict[str, int]()
        for number, file in enumerate(files):
            if (earlier := first.setdefault(file, number)) == number:
                continue
            is_same = np.array_equal(values[earlier], values[number])
            if not is_same or (groups and groups[earlier] != groups[number]):
                columns = [self._group or 0] if is_same else self._labels
                here, there = (", ".join(map(rows[n].cell, columns)) for n in (number, earlier))
                text = (
                    f"{rows[number].cell(self._image)} has '{here}' here, but '{there}' on line {rows[earlier].line}."
                )
                raise self._refuse([rows[number]], f"{text} Keep one row for each image.")
        if repeats := len(files) - len(first):
            logger.warning("%s: %d row(s) repeat an earlier one, and count once.", self._table.file, repeats)
        return list(first.values())


def _doubt_about_spaces(lists: list[list[str]], *, are_parted_by_spaces: bool) -> str | None:
    counts = Counter(name for own in lists for name in own)
    if are_parted_by_spaces:
        pairs = Counter(pair for own in lists for pair in itertools.pairwise(own))
        twins = (f"{a} {b}" for (a, b), count in pairs.items() if count == counts[a] == counts[b])
        return next((f"'{name}' is read as two labels, which are never apart." for name in twins), None)
    joined = (name for name in counts if " " in name and any(part in counts for part in name.split()))
    return next((f"'{name}' is read as one label, though part of it is another." for name in joined), None)


def _folder_of(file: str) -> str:
    return normal_name(file.rsplit(os.sep, 2)[-2])


def _whole(cell: str) -> str:
    """A column of integers may come back from pandas, NumPy or a spreadsheet with decimals or an exponent."""
    plain = unicodedata.normalize("NFKC", cell)
    if re.fullmatch(r"-?\d(\.\d+)?[eE]\+\d\d", plain) and (exact := Decimal(plain)) == int(exact):
        return str(int(exact))
    number = re.fullmatch(r"(-?[0-9]+)([.,](00?|0{4,}))?", plain)  # 1.000 may be a thousand
    return number[1] if number else cell


def _split(cell: str, between: str) -> list[str]:
    """A list may also stand as JSON, or as Python or NumPy print it."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return [name.strip() for name in re.split(between, cell)]
    try:
        return [normal_name(str(name)).strip() for name in json.loads(cell)]
    except ValueError:
        quoted = [a or b for a, b in re.findall(r"""'([^']*)'|"([^"]*)\"""", cell)]
        return quoted or [name.strip() for name in re.split("," if "," in cell else r"\s", cell[1:-1])]
