"""Long lists of files."""

import os
from collections.abc import Iterable

import numpy as np


class PackedPaths:
    """File names in one block. A forked worker would copy a list of them, as reading an object writes its count."""

    def __init__(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        encoded = list(map(os.fsencode, paths))
        self._edges = np.cumsum([0, *map(len, encoded)])
        self._block = b"".join(encoded)

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __getitem__(self, index: int) -> str:
        index = range(len(self))[index]
        return os.fsdecode(self._block[self._edges[index] : self._edges[index + 1]])
