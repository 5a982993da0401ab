"""A stream of batches, read in this process or ahead of time by workers that live as long as the stream."""

import contextlib
import functools
import os
import signal
import sys
import threading
import warnings
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from samestep.data.reading import BatchReader, Loaded, Request
from samestep.errors import RunError
from samestep.processes import STOP_SIGNALS, die_with_parent, release_stop_signals, stop_signals_held


def stream(
    reader: BatchReader, requests: Iterable[Request], *, workers: int, ahead: int, pin: bool, bitwise: bool
) -> Generator[Loaded, None, None]:
    """`ahead` is how many batches to keep in the making."""
    if workers > 0:
        yield from _through_workers(reader, requests, workers, ahead, pin)
    elif bitwise and torch.get_num_threads() > 1:
        for request in requests:
            with _one_thread():  # as in a worker, since a kernel's rounding depends on the threads
                loaded = reader.read(request)
            yield loaded
    else:
        yield from map(reader.read, requests)


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _start_worker(parent_pid: int, from_main_thread: bool, worker_id: int) -> None:
    # A signal to the process group is for the ranks, which need their workers to finish the step.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    release_stop_signals()
    die_with_parent(parent_pid, parent_thread_lasts=from_main_thread)


def _unchanged(loaded: Loaded) -> Loaded:
    return loaded


def _through_workers(
    reader: BatchReader, requests: Iterable[Request], workers: int, ahead: int, pin: bool
) -> Iterator[Loaded]:
    from_main_thread = threading.current_thread() is threading.main_thread()
    with warnings.catch_warnings(), stop_signals_held():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader: Any = DataLoader(
            reader,  # type: ignore[arg-type]
            batch_size=None,
            sampler=requests,
            collate_fn=_unchanged,  # type: ignore[arg-type]
            num_workers=workers,
            prefetch_factor=max(2, -(-ahead // workers)),
            pin_memory=pin,
            worker_init_fn=functools.partial(_start_worker, os.getpid(), from_main_thread),
            multiprocessing_context="fork" if sys.platform == "linux" else None,
            generator=torch.Generator(),  # or it would draw from the global one
        )
        batches = iter(loader)
    try:
        while True:
            try:
                loaded = next(batches)
            except StopIteration:
                return
            except RuntimeError as error:
                if "DataLoader worker" not in str(error):
                    raise
                raise RunError(
                    f"A loader worker has died: {str(error).strip()}\n"
                    "It may have run out of memory, or of space in /dev/shm. Try fewer `workers`."
                ) from None
            if loaded.failure is not None:
                raise loaded.failure
            yield loaded
    finally:
        _end_workers(batches)


def _end_workers(batches: Any) -> None:
    """The loader's own way is to wait five seconds for each and then send SIGTERM, which ours ignore."""
    if batches._worker_pids_set:
        torch.utils.data._utils.signal_handling._remove_worker_pids(id(batches))  # their deaths are no error
        batches._worker_pids_set = False
    if not batches._pin_memory:  # the pinning thread would be left reading from a dead worker
        for worker in batches._workers:
            worker.kill()
    batches._shutdown_workers()
    for worker in batches._workers:
        worker.kill()
        worker.join()
