"""From HDF5 files to batches, with each value written once and never transposed."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

import samestep
from samestep.recipes.climate import layout

_BLOCK_BYTES = 2**22  # rows are normalised while still in the cache; smaller reads lose that to h5py's overhead
_MOST_PROBES = 8


class Batch(NamedTuple):
    fields: Tensor
    """N×C×H×W float32, channels last in memory as in the files."""
    labels: Tensor
    """N×H×W uint8."""


def collate(samples: Batch | Sequence[tuple[Tensor, Tensor]]) -> Batch:
    if isinstance(samples, Batch):
        return samples
    fields = torch.stack([sample[0].permute(1, 2, 0) for sample in samples])
    return Batch(fields.permute(0, 3, 1, 2), torch.stack([sample[1] for sample in samples]))


class Scaling:
    """The chosen channels, in any order, each with its range over the training set."""

    def __init__(self, channels: Sequence[int], low: np.ndarray, high: np.ndarray) -> None:
        self.channels, self.low, self._high = list(channels), low, high
        self.span = np.where(high > low, high - low, np.float32(1))  # a constant channel becomes 0

    def as_metadata(self) -> dict[str, list[Any]]:
        names = [layout.CHANNELS[number] for number in self.channels]
        return {"channels": names, "minval": self.low.tolist(), "maxval": self._high.tolist()}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Self:
        low, high = (np.array(metadata[name], np.float32) for name in ("minval", "maxval"))
        return cls([layout.CHANNELS.index(name) for name in metadata["channels"]], low, high)

    def read(self, file: Any, out: np.ndarray) -> None:
        """The file's scaled fields, into H×W×C floats."""
        stored = layout.fields_in(file)
        height, width, count = stored.shape
        if (height, width) != out.shape[:2]:
            reason = "it is {}×{}, and the first sample in its folder is {}×{}".format(height, width, *out.shape)
            raise samestep.SampleError(file.filename, reason)
        rows = max(1, _BLOCK_BYTES // (4 * width * count))
        if stored.chunks:  # a chunk that is read in parts is decompressed for each
            rows = math.ceil(rows / stored.chunks[0]) * stored.chunks[0]
        takes_all = self.channels == list(range(count))
        # As long as a row, since NumPy is slow to broadcast 16 numbers at a time.
        low, span = np.tile(self.low, (width, 1)), np.tile(self.span, (width, 1))
        for top in range(0, height, rows):
            block = out[top : top + rows]
            if takes_all:
                stored.read_direct(block, np.s_[top : top + rows])
            else:  # HDF5 is far slower at picking channels than at reading them all
                block[...] = stored[top : top + rows].take(self.channels, 2)
            block -= low
            block /= span
            if not np.isfinite(block).all():
                raise samestep.SampleError(file.filename, f"'{layout.FIELDS}' holds NaN or infinity")


class Snapshots(torch.utils.data.Dataset[tuple[Tensor, Tensor]]):
    """One split."""

    def __init__(self, files: list[str], scaling: Scaling) -> None:
        self.files, self._scaling = files, scaling
        self.size, self.is_synthetic = _probe(files)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        batch = self.__getitems__([index])
        return batch.fields[0], batch.labels[0]

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        fields = _new_floats((len(indices), *self.size, len(self._scaling.channels)))
        labels = np.empty((len(indices), *self.size), np.uint8)
        for place, index in enumerate(indices):
            with layout.open_file(self.files[index]) as file:
                self._scaling.read(file, fields.numpy()[place])
                labels[place] = self._read_labels(file)
        return Batch(fields.permute(0, 3, 1, 2), torch.from_numpy(labels))

    def _read_labels(self, file: Any) -> np.ndarray:
        stored = layout.numbers_in(file, layout.LABELS)
        if stored.shape != self.size:
            reason = f"'{layout.LABELS}' has the shape {stored.shape}, and its fields have {self.size}"
            raise samestep.SampleError(file.filename, reason)
        labels = stored[...]
        for label in np.unique(labels) if labels.dtype.kind == "f" else (labels.min(), labels.max()):
            if label not in range(len(layout.CLASSES)):
                reason = f"it has the label {label}; the classes are 0 (background), 1 (cyclone) and 2 (river)"
                raise samestep.SampleError(file.filename, reason)
        return labels


def _new_floats(shape: tuple[int, ...]) -> Tensor:
    if torch.utils.data.get_worker_info() is None:
        return torch.from_numpy(np.empty(shape, np.float32))  # NumPy asks for huge pages, which fault far less
    # As PyTorch's own collation does, or the batch would be copied on its way out of the worker.
    storage = torch.UntypedStorage._new_shared(4 * math.prod(shape))  # type: ignore[attr-defined]
    return torch.empty(0, dtype=torch.float32).set_(storage).view(shape)


def _probe(files: list[str]) -> tuple[tuple[int, int], bool]:
    """The size of the first sound file, and whether it is made up. A bad one is left for `bad_samples` to judge."""
    faults = []
    for path in files[:_MOST_PROBES]:
        try:
            with layout.open_file(path) as file:
                return layout.usable_size(file), layout.SYNTHETIC in file.attrs
        except samestep.SampleError as error:
            faults.append(str(error))
    raise samestep.InputError(f"The folder's first {len(faults)} file(s) cannot be used. {faults[0]}.")
