"""The data set's format: its folders, the names inside each file, and how a file is opened and checked."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import samestep
from samestep.recipes.common.extras import import_extra

CHANNELS = (
    "TMQ", "U850", "V850", "UBOT", "VBOT", "QREFHT", "PS", "PSL",
    "T200", "T500", "PRECT", "TS", "TREFHT", "Z1000", "Z200", "ZBOT",
)  # fmt: skip
CLASSES = ("background", "cyclone", "river")
FIELDS, LABELS = "climate/data", "climate/labels_0"
STATS_FILE = "stats.h5"
SYNTHETIC = "synthetic"
"""An attribute of every made-up file."""
SIZE_MULTIPLE = 16


def require(module: str) -> Any:
    return import_extra(module, "The climate recipe", "climate")


def files_in(folder: Path) -> list[str]:
    """Sorted, so that a sample's index does not depend on the file system."""
    try:
        with os.scandir(folder) as entries:
            return sorted(e.path for e in entries if e.name.endswith(".h5") and not e.name.startswith("."))
    except OSError as error:
        raise samestep.InputError(f"Cannot list {folder}: {error.strerror}.") from None


def list_samples(root: Path, split: str) -> list[str]:
    folder = root / split
    try:
        files = files_in(folder)
    except samestep.InputError as error:
        raise samestep.InputError(
            f"{error} The data folder holds train/, validation/ and {STATS_FILE}.\n"
            "To try the recipe without the real data, write a made-up set: samestep climate synthesize DIR"
        ) from None
    if not files:
        raise samestep.InputError(f"{folder} holds no .h5 files.")
    return files


@contextlib.contextmanager
def open_file(path: str | Path) -> Iterator[Any]:
    """Opened for each read: a handle must not cross a fork. Parallel file systems often refuse HDF5's locks."""
    h5py = require("h5py")
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else f"it is damaged, or no HDF5 file ({error})"
        raise samestep.SampleError(path, reason) from None


def numbers_in(file: Any, name: str) -> Any:
    """The data set of that name, not yet read."""
    found = file.get(name)
    if not isinstance(found, require("h5py").Dataset) or found.shape is None or found.dtype.kind not in "fiu":
        raise samestep.SampleError(file.filename, f"it has no array of numbers called '{name}'")
    return found


def fields_in(file: Any) -> Any:
    fields = numbers_in(file, FIELDS)
    if fields.shape[2:] != (len(CHANNELS),) or not fields.size:
        expected = f"(height, width, {len(CHANNELS)})"
        raise samestep.SampleError(file.filename, f"'{FIELDS}' has the shape {fields.shape}, and not {expected}")
    return fields


def usable_size(file: Any) -> tuple[int, int]:
    height, width, _ = fields_in(file).shape
    if height % SIZE_MULTIPLE or width % SIZE_MULTIPLE:
        reason = f"it is {height}×{width}, and the network needs multiples of {SIZE_MULTIPLE}"
        raise samestep.SampleError(file.filename, reason)
    return height, width
