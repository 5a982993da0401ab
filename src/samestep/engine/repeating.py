"""What it takes to run a micro-batch a second time."""

import contextlib
import copy
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from samestep.data.batches import map_tensors
from samestep.data.source import MicroBatch


def copy_of(micro: MicroBatch) -> MicroBatch:
    """The task's code may change its batch, as `batch.pop("labels")` and `images /= 255` do."""
    return replace(micro, batch=_copied(micro.on_device()), outputs=_copied(micro.outputs), copier=None)


def _copied(value: Any) -> Any:
    return map_tensors(value, torch.clone, copy.deepcopy)


@contextlib.contextmanager
def generators_kept(device: torch.device) -> Iterator[None]:
    for_numpy, for_python = np.random.get_state(), random.getstate()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
    np.random.set_state(for_numpy)
    random.setstate(for_python)
