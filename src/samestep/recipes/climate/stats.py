"""stats.h5: each channel's range over the training set."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import samestep
from samestep.recipes.climate import layout


def read_range(root: Path) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest value of all 16 channels."""
    path = root / layout.STATS_FILE
    if not path.exists():
        raise samestep.InputError(f"There is no {path}. Write it with: samestep climate stats {root}")
    try:
        with layout.open_file(path) as file:
            low, high = (np.float32(layout.numbers_in(file, f"climate/{name}")[()]) for name in ("minval", "maxval"))
        if not low.shape == high.shape == (len(layout.CHANNELS),):
            raise samestep.SampleError(path, f"minval and maxval must hold {len(layout.CHANNELS)} numbers each")
        if not (np.isfinite(high - low) & (low <= high)).all():
            raise samestep.SampleError(path, "minval and maxval must be finite, and minval must not be the larger")
    except samestep.SampleError as error:
        raise samestep.InputError(f"{error}.\nWrite it anew with: samestep climate stats {root} --overwrite") from None
    return np.asarray(low), np.asarray(high)


def _measure(path: str) -> np.ndarray:
    """Five rows with a number for each channel: cells, sum, sum of squares, minimum, maximum."""
    with layout.open_file(path) as file:
        fields = layout.fields_in(file)[...]
    # Down the rows first: NumPy reduces long rows many times faster than 16 numbers at a time.
    low, high = fields.min(0).min(0), fields.max(0).max(0)
    if not np.isfinite([low, high]).all():
        raise samestep.SampleError(path, f"'{layout.FIELDS}' holds NaN or infinity")
    total = fields.sum(0, dtype=np.float64).sum(0)
    squares = np.einsum("hwc,hwc->wc", fields, fields, dtype=np.float64).sum(0)
    return np.stack([np.full_like(total, fields.shape[0] * fields.shape[1]), total, squares, low, high])


def write_stats(root: Path, workers: int = 1, report: Callable[[int, int], None] | None = None) -> int:
    """Returns the number of samples. They are added in sorted order, so `workers` does not change the result."""
    h5py, files = layout.require("h5py"), layout.list_samples(root, "train")
    target = root / layout.STATS_FILE
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    with contextlib.ExitStack() as cleanup:
        partial.touch()  # a folder that cannot be written to must not cost hours of reading
        cleanup.callback(partial.unlink, missing_ok=True)
        if workers > 1:
            pool = ProcessPoolExecutor(min(workers, len(files)), multiprocessing.get_context("spawn"))
            cleanup.callback(pool.shutdown, cancel_futures=True)
        measured = []
        for rows in pool.map(_measure, files) if workers > 1 else map(_measure, files):
            measured.append(rows)
            if report is not None:
                report(len(measured), len(files))
        cells, total, squares, low, high = np.stack(measured, 1)
        with h5py.File(partial, "w", locking=False) as file:
            file["climate/count"] = len(files)
            file["climate/mean"], file["climate/sqmean"] = total.sum(0) / cells.sum(0), squares.sum(0) / cells.sum(0)
            file["climate/minval"], file["climate/maxval"] = np.float32(low.min(0)), np.float32(high.max(0))
        partial.replace(target)
    return len(files)
