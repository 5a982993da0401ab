"""How a batch travels from a loader worker: in shared memory while there is room, and else through the pipe.

Each tensor in shared memory holds an open file and a mapping for as long as it lives, and a step may hold thousands.
"""

import contextlib
import math
import os
import pickle
import resource
from dataclasses import dataclass, replace
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch import Tensor

from samestep.data.batches import map_tensors
from samestep.data.reading import Loaded
from samestep.errors import InputError

SHARED_MEMORY = "/dev/shm"
RAISE_SHARED_MEMORY = "Raise it with Docker's --shm-size, or in Kubernetes with an emptyDir of medium Memory there."
_MOST_MAPPINGS = 30_000  # Linux allows a process 65,530
_SHARE = 0.5


def free_shared_memory() -> float:
    try:
        status = os.statvfs(SHARED_MEMORY)
    except OSError:
        return math.inf
    return status.f_bavail * status.f_frsize


class _Pickled:
    """Becomes the batch again where it is unpickled. Only this process's own workers write these bytes."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._content,)


@dataclass(frozen=True)
class Packer:
    """Pickles in the worker's own thread. The queue would do it in another, where an error loses the batch."""

    most_tensors: float
    most_bytes: float

    @classmethod
    def within_limits(cls, batches_alive: int) -> "Packer":
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        tensors = min(_SHARE * files if files >= 0 else math.inf, _MOST_MAPPINGS)
        return cls(tensors / batches_alive, _SHARE * free_shared_memory() / batches_alive)

    def __call__(self, loaded: Loaded) -> Any:
        if self._fits(loaded.batch):
            with contextlib.suppress(Exception):  # others use the shared memory too
                return _Pickled(bytes(ForkingPickler.dumps(loaded)))
        try:
            return _Pickled(pickle.dumps(loaded, pickle.HIGHEST_PROTOCOL))
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            text = f"A loader worker cannot pass its batch on: {error}. Leave that out of the batch, or set workers=0."
            return replace(loaded, batch=None, failure=InputError(text))

    def _fits(self, batch: Any) -> bool:
        tensors: list[Tensor] = []

        def note(value: Any) -> Any:
            if isinstance(value, Tensor):
                tensors.append(value)
            else:  # such as a graph library's batch, whose tensors we cannot see
                tensors.extend(each for each in getattr(value, "__dict__", {}).values() if isinstance(each, Tensor))
            return value

        with contextlib.suppress(Exception):
            map_tensors(batch, note, note)
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        return max(len(tensors), 1) <= self.most_tensors and size <= self.most_bytes
