"""What a search finds, a path through the levels and a genotype: built in, written out or read from files.

A search writes `network_path.npy`, of shape (12,): each cell's level, 0 to 3. The first is 0 or 1, and neighbours
differ by at most 1. `network_path_space.npy`, (12, 4, 3), is the same, one-hot at [cell, level, move]: move 0 comes
from a finer level, 1 from the same and 2 from a coarser one. Cell 0 has move 0.

`genotype.npy`, (10, 2), has rows of (edge, operation), two for each block. An edge is its block's offset (0, 2, 5, 9,
14) plus the state that it reads: 0 is the cell before last, 1 the last cell, and 2 + b is block b. An operation is a
place in `OPERATIONS`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Literal

import numpy as np

from samestep import InputError

Variant = Literal["upstream", "official"]

NUM_CELLS, NUM_BLOCKS, NUM_LEVELS = 12, 5, 4
TAPPED_CELL = 2
"""The cell whose output the decoder takes its detail from."""
OPERATIONS = ("zero", "max_pool", "avg_pool", "identity", "sep3", "sep5", "dil3", "dil5")
_FIRST_EDGES = (0, 2, 5, 9, 14, 20)

_SHARED_ROWS = ((0, 7), (1, 4), (2, 4), (3, 6), (5, 4), (8, 4), (11, 5), (13, 5))
PATHS = {"upstream": (1, 0, 0, 1, 2, 1, 2, 2, 3, 3, 2, 1), "official": (0, 0, 0, 1, 2, 1, 2, 2, 3, 3, 2, 1)}
# Upstream stores its last block as (19, 7), (18, 5) but exchanges the operations. These are the rows that it runs.
GENOTYPES = {"upstream": (*_SHARED_ROWS, (18, 7), (19, 5)), "official": (*_SHARED_ROWS, (17, 5), (19, 7))}


@dataclass(frozen=True)
class Architecture:
    path: tuple[int, ...]
    """The level of each cell; level l has stride 4·2^l."""
    genotype: tuple[tuple[int, int], ...]
    """Rows of (edge, operation), two for each block."""

    @property
    def inputs(self) -> list[tuple[int, str]]:
        """For each row, the state that it reads and the name of its operation."""
        return [(edge - _FIRST_EDGES[row // 2], OPERATIONS[op]) for row, (edge, op) in enumerate(self.genotype)]


def choose_architecture(
    variant: Variant,
    path: Path | Sequence[int] | None = None,
    genotype: Path | Sequence[Sequence[int]] | None = None,
) -> Architecture:
    """Each half is the variant's own, unless it is given as a `.npy` file or as numbers."""
    return Architecture(
        PATHS[variant] if path is None else _checked_path(*_as_array(path, "network_path"), isinstance(path, Path)),
        GENOTYPES[variant] if genotype is None else _checked_genotype(*_as_array(genotype, "genotype")),
    )


def _as_array(given: Path | Sequence[int] | Sequence[Sequence[int]], option: str) -> tuple[np.ndarray, str]:
    """With the name by which messages call it."""
    array, name = (_read(given), str(given)) if isinstance(given, Path) else (np.array(given), f"options.{option}")
    if array.dtype.kind not in "biuf" or not (np.isfinite(array).all() and (array == np.trunc(array)).all()):
        raise InputError(f"{name}: an architecture holds whole numbers only, and this array ({array.dtype}) does not.")
    return array.astype(np.int64), name


def _read(file: Path) -> np.ndarray:
    try:
        with file.open("rb") as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)
    except OSError as error:
        raise InputError(f"{file}: cannot read this architecture file: {error.strerror}.") from None
    except Exception as error:  # a damaged header raises whatever NumPy's parser meets
        raise InputError(f"{file}: this is no .npy file of plain numbers, as numpy.save writes ({error}).") from None


def _checked_path(array: np.ndarray, name: str, from_file: bool) -> tuple[int, ...]:
    """A search always writes twelve cells. A path that is written out may make a shorter or a longer network."""
    one_hot = (NUM_CELLS, NUM_LEVELS, 3)
    if not from_file and len(array) <= TAPPED_CELL:
        raise InputError(f"{name}: the decoder reads the third cell, so a path needs at least three.")
    if from_file and array.shape not in ((NUM_CELLS,), one_hot):
        raise InputError(
            f"{name}: a network path has the shape ({NUM_CELLS},), or {one_hot} when one-hot, not {array.shape}."
        )
    levels, moves = (array.tolist(), None) if array.ndim == 1 else _decode_one_hot(array, name)
    for cell, level in enumerate(levels):
        if not 0 <= level < NUM_LEVELS:
            raise InputError(f"{name}: cell {cell} is at level {level}, but levels run from 0 to {NUM_LEVELS - 1}.")
    if levels[0] > 1:
        raise InputError(f"{name}: the first cell is at level {levels[0]}, but the stem reaches only levels 0 and 1.")
    for cell, (before, level) in enumerate(pairwise(levels), start=1):
        if abs(level - before) > 1:
            raise InputError(f"{name}: cell {cell} jumps from level {before} to {level}; a path moves by at most 1.")
    expected = [0] + [1 + before - level for before, level in pairwise(levels)]
    for cell, (move, due) in enumerate(zip(moves or expected, expected, strict=True)):
        if move != due:
            raise InputError(f"{name}: cell {cell} is marked with move {move}, but the levels make it move {due}.")
    return tuple(levels)


def _decode_one_hot(array: np.ndarray, name: str) -> tuple[list[int], list[int]]:
    for cell, marks in enumerate(array):
        if np.count_nonzero(marks) != 1 or marks.sum() != 1:
            raise InputError(f"{name}: cell {cell} is not one-hot; it needs a single 1 among zeros.")
    _, levels, moves = np.nonzero(array)
    return levels.tolist(), moves.tolist()


def _checked_genotype(array: np.ndarray, name: str) -> tuple[tuple[int, int], ...]:
    if array.shape != (2 * NUM_BLOCKS, 2):
        raise InputError(f"{name}: a genotype has the shape ({2 * NUM_BLOCKS}, 2), not {array.shape}.")
    rows = tuple((edge, operation) for edge, operation in array.tolist())
    for row, (edge, operation) in enumerate(rows):
        block = row // 2
        first, last = _FIRST_EDGES[block], _FIRST_EDGES[block + 1] - 1
        if not first <= edge <= last:
            raise InputError(f"{name}: row {row} has edge {edge}, but block {block} has edges {first} to {last}.")
        if not 0 <= operation < len(OPERATIONS):
            raise InputError(f"{name}: row {row} has operation {operation}, but they run from 0 to 7.")
        if row % 2 and edge == rows[row - 1][0]:
            raise InputError(f"{name}: block {block} uses edge {edge} twice; it needs two different ones.")
    return rows
