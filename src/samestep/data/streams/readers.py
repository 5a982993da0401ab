"""A process's lanes, read here on demand or ahead of time by workers. The chunks are the same either way."""

import collections
import contextlib
import multiprocessing
import os
import pickle
import signal
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import torch

from samestep.data.batches import on_cpu
from samestep.data.loader import one_thread, start_worker
from samestep.data.streams.lanes import Chunk, Cursor, Lane
from samestep.errors import InputError, RunError
from samestep.processes import stop_signals_held


class LaneReaders:
    def __init__(self, lanes: dict[int, Lane], *, bitwise: bool) -> None:
        self._lanes, self._threads = lanes, one_thread if bitwise else contextlib.nullcontext

    def seek(self, cursors: dict[int, Cursor], is_repeatable: bool) -> dict[int, Chunk]:
        with self._threads():
            return {lane: self._lanes[lane].seek(at, is_repeatable=is_repeatable) for lane, at in cursors.items()}

    def next_chunk(self, lane: int, passes: int) -> Chunk:
        with self._threads():
            return self._lanes[lane].next_chunk(passes)

    def close(self) -> None:
        pass


_worker_lanes: dict[int, Lane] = {}


def _begin_worker(lanes: dict[int, Lane], parent: int, from_main_thread: bool) -> None:
    start_worker(parent, from_main_thread, 0)
    torch.set_num_threads(1)
    _worker_lanes.update(lanes)


def pickled(value: object) -> bytes:
    """Tensors are copied first, as a view would take all of its storage along."""
    try:
        return pickle.dumps(on_cpu(value), pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InputError(f"A stream's samples go from one process to another, and these cannot: {error}.") from None


def _seek_in_worker(lane: int, cursor: Cursor, is_repeatable: bool) -> bytes:
    return pickled(_worker_lanes[lane].seek(cursor, is_repeatable=is_repeatable))


def _read_in_worker(lane: int, passes: int) -> bytes:
    return pickled(_worker_lanes[lane].next_chunk(passes))


class WorkerReaders(LaneReaders):
    """A lane stays with one worker, which holds its iterator. Only this process's own workers write the pickles."""

    def __init__(self, lanes: dict[int, Lane], workers: int, chunks_ahead: int) -> None:
        arguments = (lanes, os.getpid(), threading.current_thread() is threading.main_thread())
        fork = multiprocessing.get_context("fork")
        self._pools = [ProcessPoolExecutor(1, fork, _begin_worker, arguments) for _ in range(min(workers, len(lanes)))]
        with stop_signals_held(), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self._pids = [pool.submit(os.getpid).result() for pool in self._pools]
        self._pool_of = {lane: self._pools[turn % len(self._pools)] for turn, lane in enumerate(lanes)}
        self._ahead = {lane: collections.deque[tuple[int, Future[bytes]]]() for lane in lanes}
        self._chunks_ahead = chunks_ahead

    def seek(self, cursors: dict[int, Cursor], is_repeatable: bool) -> dict[int, Chunk]:
        with _noticing_deaths():
            asked = [
                self._pool_of[lane].submit(_seek_in_worker, lane, cursors[lane], is_repeatable) for lane in cursors
            ]
            return {lane: pickle.loads(answer.result()) for lane, answer in zip(cursors, asked, strict=True)}

    def next_chunk(self, lane: int, passes: int) -> Chunk:
        with _noticing_deaths():
            ahead = self._ahead[lane]
            while ahead and ahead[0][0] != passes:
                ahead.popleft()[1].cancel()
            while len(ahead) <= self._chunks_ahead:
                ahead.append((passes, self._pool_of[lane].submit(_read_in_worker, lane, passes)))
            return pickle.loads(ahead.popleft()[1].result())

    def close(self) -> None:
        for pid in self._pids:  # one may be in the middle of a long read
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for pool in self._pools:
            pool.shutdown(wait=False, cancel_futures=True)


@contextlib.contextmanager
def _noticing_deaths() -> Iterator[None]:
    try:
        yield
    except BrokenProcessPool:
        raise RunError("A loader worker has died. It may have run out of memory. Try fewer `workers`.") from None
