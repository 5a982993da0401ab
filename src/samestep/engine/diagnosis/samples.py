"""A micro-batch taken apart into its samples, and collated again from some of them."""

import copy
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from samestep.data.batches import collate, map_tensors, to_device
from samestep.data.source import BatchSource, MicroBatch


class NotingCollate:
    """Stands in for a job's `collate`, which is where any kind of data shows its samples. It needs `workers: 0`."""

    def __init__(self, inner: Callable[[Any], Any] | None) -> None:
        self.inner = inner or collate
        self.noted: list[Any] | None = None

    def __call__(self, samples: Any) -> Any:
        if self.noted is not None:  # a collate may change its samples, and draw, as mixup does
            self.noted = [copy.deepcopy(samples), torch.get_rng_state(), np.random.get_state(), random.getstate()]
        return self.inner(samples)


class Samples:
    def __init__(self, micro: MicroBatch, step: int, source: BatchSource, noting: NotingCollate) -> None:
        noting.noted = []
        source.read(step, micro.position)
        (samples, *self._states), noting.noted = noting.noted, None
        self._micro, self._collate = micro, noting.inner
        # A data set that makes its own batches has no list of samples. Rows are then cut from the batch.
        self._is_list = isinstance(samples, list) and len(samples) == len(micro.indices)
        self.each = samples if self._is_list else [self._cut(micro.batch, [row]) for row in range(len(micro.indices))]

    def only(self, rows: list[int], device: torch.device) -> MicroBatch:
        micro, (for_torch, for_numpy, for_python) = self._micro, self._states
        if self._is_list:
            torch.set_rng_state(for_torch)
            np.random.set_state(for_numpy)
            random.setstate(for_python)
            batch = self._collate([copy.deepcopy(self.each[row]) for row in rows])
        else:
            batch = self._cut(micro.batch, rows)
        indices, outputs = [micro.indices[row] for row in rows], self._cut(micro.outputs, rows)
        return replace(micro, indices=indices, batch=to_device(batch, device), outputs=outputs)

    def _cut(self, value: Any, rows: list[int]) -> Any:
        count = len(self._micro.indices)
        return map_tensors(value, lambda tensor: tensor[rows] if tensor.shape[:1] == (count,) else tensor)
