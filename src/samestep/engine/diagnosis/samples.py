"""A micro-batch taken apart into its samples, and collated again from some of them."""

import copy
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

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
        is_list = isinstance(samples, list) and len(samples) == len(micro.indices)
        self.each: list[Any] = samples if is_list else []
        """Empty if the data set makes its own batches."""

    def only(self, rows: list[int], device: torch.device) -> MicroBatch:
        micro = self._micro
        for restore, state in zip(
            (torch.set_rng_state, np.random.set_state, random.setstate), self._states, strict=True
        ):
            restore(state)  # type: ignore[operator]
        batch = self._collate([copy.deepcopy(self.each[row]) for row in rows])

        def cut(tensor: Tensor) -> Tensor:
            return tensor[rows] if tensor.shape[:1] == (len(micro.indices),) else tensor

        indices = [micro.indices[row] for row in rows]
        return replace(micro, indices=indices, batch=to_device(batch, device), outputs=map_tensors(micro.outputs, cut))
