"""The climate recipe's reading beside the reference's method: CPU time on one thread, in alternating runs.

python benchmarks/climate.py
"""

import logging
import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch
from alternating import compare

from samestep.recipes.climate.recipe import build
from samestep.recipes.climate.synthetic import write_set


class PlainSnapshots:
    """The upstream method: HDF5 picks the channels, and the collation copies a transposed view."""

    def __init__(self, root: Path, channels: list[int]) -> None:
        self.files, self.channels = sorted((root / "train").glob("*.h5")), channels
        with h5py.File(root / "stats.h5") as file:
            low, high = (file[f"climate/{name}"][channels][:, None, None] for name in ("minval", "maxval"))
        self.shift, self.scale = low, 1 / (high - low)

    def sample(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        with h5py.File(self.files[index]) as file:
            fields, labels = file["climate/data"][..., self.channels], file["climate/labels_0"][...].astype(np.int64)
        return self.scale * (fields.transpose(2, 0, 1) - self.shift), labels

    def batch(self, size: int) -> list[torch.Tensor]:
        return torch.utils.data.default_collate([self.sample(index) for index in range(size)])


def compare_reading(root: Path, channels: list[int]) -> None:
    job, plain = build(root, channels, width=0.01, middle_blocks=0, mlperf=None), PlainSnapshots(root, channels)

    def ours() -> list[torch.Tensor]:
        return job.collate(job.train.__getitems__([0]))

    torch.testing.assert_close(list(ours()), plain.batch(1), check_dtype=False)
    compare(f"File to batch, 768×1152, {len(channels)} channels", lambda: plain.batch(1), ours, 15)


def main() -> None:
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    print("| Work | Plain | samestep | Speed |\n|---|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_set(root, {"train": 1, "validation": 1}, (768, 1152))
        compare_reading(root, list(range(16)))
        compare_reading(root, [0, 1, 2, 7])


if __name__ == "__main__":
    main()
