"""From what a table calls an image to its file."""

import os
import re
from functools import cached_property
from pathlib import Path

from samestep.kit import list_files, normal_name
from samestep.recipes.common.images import IMAGE_EXTENSIONS, IMAGES

# A table may have millions of rows, and paths as text take a fraction of the time.
# ruff: noqa: PTH113, PTH118, PTH119, PTH120, PTH122, PTH206


def _is_image(file: str) -> bool:
    return file.lower().endswith(IMAGE_EXTENSIONS) or IMAGES.recognizes(file)


def _key(name: str) -> str:
    """A spreadsheet turns the name 007 into 7, and pandas into 7.0."""
    number = re.fullmatch(r"0*(\d+)(\.0+)?", name)
    return number[1] if number else normal_name(name).casefold()


class ImageNames:
    """A name is a path from the folder. Failing that, it may lack its ending, its first folders or its letter case."""

    def __init__(self, folder: Path, table: Path) -> None:
        self.folder, self._table_words = folder, _words(table.stem)

    def _joined(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.folder, name.replace("\\", "/")))

    def is_at_hand(self, name: str) -> bool:
        """Without a search."""
        return os.path.isfile(file := self._joined(name)) and _is_image(file)

    def candidates(self, name: str) -> list[str]:
        """There should be one."""
        if self.is_at_hand(name):
            return [self._joined(name)]
        path = self._joined(name)
        *folders, last = path.removeprefix(os.path.join(self.folder, "")).split(os.sep)
        if path.startswith(os.path.join(self.folder, "")):
            tail = os.sep + _key(os.path.join(*folders, "")) if folders else ""
            found = [f for f in self._by_name.get(_key(last), ()) if _key(os.path.dirname(f) + os.sep).endswith(tail)]
        else:
            found = [path + ending for ending in IMAGE_EXTENSIONS if os.path.isfile(path + ending)]
        found = list(filter(_is_image, found))
        for is_likelier in (
            lambda file: last in (os.path.basename(file), os.path.splitext(os.path.basename(file))[0]),
            lambda file: os.path.dirname(file) == os.path.dirname(path),
            # Kaggle's train.csv is about train/ or train_images/, and test/ may have the same names.
            lambda file: self._table_words & _words(os.path.relpath(os.path.dirname(file), self.folder)),
        ):
            found = (list(filter(is_likelier, found)) or found) if len(found) > 1 else found
        return found

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for file in list_files(self.folder, ("",)):
            name = os.path.basename(file)
            for key in {_key(name), _key(os.path.splitext(name)[0])}:
                index.setdefault(key, []).append(file)
        return index


def _words(text: str) -> set[str]:
    return set(re.findall("train|val|test", text.casefold()))
