"""One lane of a stream: a copy of the data set that is told which part it is, and read a chunk at a time.

A chunk follows from the seed, the lane, the pass and its number, whichever process reads it and whenever.
"""

import contextlib
import copy
import itertools
import logging
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data._utils import worker

from samestep.data.current_step import at_step
from samestep.data.indexed import SourceError
from samestep.errors import InputError, describe
from samestep.randomness import CallersGenerators, derive, seed_generators

logger = logging.getLogger(__name__)

CHUNK = 32
"""Samples. Stored cursors count in chunks, so this is part of the checkpoint format."""

_ALONE = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}


class Cursor(NamedTuple):
    """Where a chunk begins. Checkpoints hold these fields, in this order."""

    passes: int = 0
    number: int = 0
    state: Any = None
    """The data set's own, if it has one."""
    checksum: int | None = None
    """Of the chunk, by which a resume knows that it has found it again."""


class Chunk(NamedTuple):
    cursor: Cursor
    samples: list[Any]

    @property
    def is_last(self) -> bool:
        return len(self.samples) < CHUNK


class _WorkerInfo:
    """As PyTorch's, and it notes whether the stream asks how many parts there are."""

    rng, worker_method = None, "multiprocessing"

    def __init__(self, lane: int, lanes: int, seed: int, dataset: Any) -> None:
        self.id, self._lanes, self.seed, self.dataset = lane, lanes, seed, dataset
        self.was_asked = False

    @property
    def num_workers(self) -> int:
        self.was_asked = True
        return self._lanes


@contextlib.contextmanager
def _as_only_process(info: _WorkerInfo | None) -> Iterator[None]:
    """A stream that asks learns that it is rank 0 of 1, and that its worker is its lane."""
    variables = {name: os.environ[name] for name in _ALONE if name in os.environ}
    earlier = worker._worker_info, dist.get_rank, dist.get_world_size
    os.environ.update({name: _ALONE[name] for name in variables})
    worker._worker_info = info  # type: ignore[assignment]
    dist.get_rank, dist.get_world_size = (lambda group=None: 0), (lambda group=None: 1)
    try:
        yield
    finally:
        worker._worker_info, dist.get_rank, dist.get_world_size = earlier
        os.environ.update(variables)


def stream_length(dataset: Any) -> int | None:
    with _as_only_process(None), contextlib.suppress(TypeError, NotImplementedError):
        return len(dataset)
    return None


def has_state(dataset: Any) -> bool:
    return callable(getattr(dataset, "state_dict", None)) and callable(getattr(dataset, "load_state_dict", None))


def checksum(value: Any, total: int = 0, depth: int = 8) -> int:
    """Of the content. A pickle would also show where in memory it lay."""
    if isinstance(value, Tensor) and value.layout == torch.strided:
        value = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy() if value.numel() else b""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist() if value.dtype.hasobject else value.tobytes()
    if isinstance(value, str | int | float | None):
        value = repr(value).encode()
    if isinstance(value, bytes | bytearray):
        return zlib.crc32(value, total)
    if isinstance(value, Mapping):  # WebDataset notes each sample's file, which may move
        value = [item for key, item in value.items() if key not in ("__url__", "__local_path__")]
    elif callable(getattr(value, "tobytes", None)):  # an image
        return zlib.crc32(value.tobytes(), total)
    elif not isinstance(value, list | tuple):
        value = list(getattr(value, "__dict__", {}).values())
    if len(value) > 8 and set(map(type, value)) <= {int, float, str}:
        return zlib.crc32(repr(list(value)).encode(), total)
    for member in value if depth else ():
        total = checksum(member, total, depth - 1)
    return total


@dataclass
class Lane:
    dataset: Any
    number: int
    lanes: int
    seed: int
    can_store: Callable[[Any], bool] | None = None
    """Given this, cursors carry the data set's own state, if it has one that can be stored."""

    def __post_init__(self) -> None:
        self._passes, self._next_number = -1, 0

    @property
    def splits_itself(self) -> bool:
        return self._info.was_asked

    def _begin(self, passes: int, number: int = 0, state: Any = None) -> None:
        """Each pass has a fresh copy, so that it does not depend on those before it."""
        try:
            self._copy = copy.deepcopy(self.dataset)
        except (TypeError, RuntimeError, ValueError):  # it holds an open file, or the like
            self._copy = copy.copy(self.dataset)
        seed = derive(self.seed, "lane", self.number, passes)[0] % 2**31
        self._info = _WorkerInfo(self.number, self.lanes, seed, self._copy)
        self._passes, self._next_number, self._state = passes, number, state
        self._iterator: Iterator[Any] | None = None

    def _read(self) -> Chunk:
        number, state = self._next_number, self._state
        with _as_only_process(self._info), CallersGenerators(torch.device("cpu")), at_step(None):
            seed_generators(self.seed, "lane", self.number, self._passes, number)
            try:
                if self._iterator is None:
                    if callable(getattr(self._copy, "set_epoch", None)):
                        self._copy.set_epoch(self._passes)
                    if state is not None:
                        self._copy.load_state_dict(copy.deepcopy(state))
                    self._iterator = iter(self._copy)
                samples = list(itertools.islice(self._iterator, CHUNK))
                self._state = self._own_state() if len(samples) == CHUNK else None
            except InputError:
                raise
            except Exception as error:
                raise SourceError(
                    f"The stream {type(self.dataset).__name__} has failed near sample {number * CHUNK} of lane "
                    f"{self.number}: {describe(error)}\nA stream cannot go on after an error, even with "
                    "bad_samples=skip. Catch it inside the stream."
                ) from None
        self._next_number += 1
        return Chunk(Cursor(self._passes, number, state, checksum(samples)), samples)

    def _own_state(self) -> Any:
        if self.can_store is None or not has_state(self._copy):
            return None
        state = self._copy.state_dict()
        if self._state is None and not self.can_store(state):
            logger.warning("The stream's state_dict holds what only pickle could store, so a resume reads through it.")
            self.can_store = None
            return None
        return copy.deepcopy(state)

    def next_chunk(self, passes: int) -> Chunk:
        if passes != self._passes:
            self._begin(passes)
        return self._read()

    def seek(self, cursor: Cursor, *, is_repeatable: bool) -> Chunk:
        """The chunk at a cursor: by the data set's own state if that finds it again, or else by reading up to it."""
        if cursor.state is not None and has_state(self.dataset):
            self._begin(*cursor[:3])
            with contextlib.suppress(SourceError):  # `datasets` cannot load some of its own states
                if (chunk := self._read()).cursor.checksum == cursor.checksum or not is_repeatable:
                    return chunk
            if self.number == 0:
                logger.info("The stream's state_dict does not restore all of it; a shuffle buffer is often left out.")
        if cursor.number and self.number == 0:
            logger.info("Reading through about %s samples of the stream.", f"{cursor.number * CHUNK * self.lanes:,}")
        self._begin(cursor.passes)
        for _ in range(cursor.number):
            self._read()
        return self._read()
