"""A stream of batches, read in this process or ahead of time by workers that live as long as the stream."""

import collections
import contextlib
import errno
import functools
import gc
import itertools
import logging
import multiprocessing
import os
import re
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Generator, Iterable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch.utils.data import DataLoader

from samestep.data.reading import BatchReader, Loaded, Request
from samestep.data.transport import RAISE_SHARED_MEMORY, SHARED_MEMORY, Packer
from samestep.errors import RunError
from samestep.processes import STOP_SIGNALS, die_with_parent, release_stop_signals, stop_signals_held

logger = logging.getLogger(__name__)

# A forked worker must not collect its parent's garbage: freeing a batch that lies on a GPU would abort it.
os.register_at_fork(after_in_child=gc.freeze)


def stream(
    reader: BatchReader, requests: Iterable[Request], *, workers: int, ahead: int, pin: bool, bitwise: bool
) -> Generator[Loaded, None, None]:
    """`ahead` is how many batches to keep in the making. A batch is the same whichever process reads it, so this one
    takes over where a container's limits leave no room for workers."""
    requests, unanswered = iter(requests), collections.deque[Request]()
    if workers > 0:
        answers = _through_workers(reader, _noting(requests, unanswered), workers, ahead, pin)
        try:
            with contextlib.closing(answers):
                for loaded in answers:
                    unanswered.popleft()
                    yield loaded
        except Exception as error:
            if (limit := _limit_behind(error)) is None:
                raise
            _warn_once(f"Going on without loader workers, which is slower: {limit}")
    for request in itertools.chain(unanswered, requests):
        # One thread as in a worker, since a kernel's rounding depends on the threads.
        with one_thread() if bitwise and torch.get_num_threads() > 1 else contextlib.nullcontext():
            loaded = reader.read(request)
        yield loaded


def _noting(requests: Iterator[Request], noted: collections.deque[Request]) -> Iterator[Request]:
    for request in requests:
        noted.append(request)
        yield request


def _limit_behind(error: Exception) -> str | None:
    """A worker's error arrives as text."""
    text = str(error)
    lacks_semaphores = isinstance(error, OSError) and error.errno == errno.ENOSPC  # they lie there too
    if lacks_semaphores or re.search(r"shared memory|/torch_\d|Bus error", text):
        return f"{SHARED_MEMORY} is too small for them. {RAISE_SHARED_MEMORY}"
    if os.strerror(errno.EMFILE) in text or "items of ancdata" in text:
        return "the limit on open files is too low for them. Raise it with `ulimit -n`, or Docker's --ulimit."
    if isinstance(error, BlockingIOError) or "can't start new thread" in text:
        return "the limit on processes is too low for them. Raise it with `ulimit -u`, or Docker's --pids-limit."
    return None


@functools.cache
def _warn_once(text: str) -> None:
    logger.warning("%s", text)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def start_worker(parent_pid: int, from_main_thread: bool, worker_id: int) -> None:
    # A signal to the process group is for the ranks, which need their workers to finish the step.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    release_stop_signals()
    die_with_parent(parent_pid, parent_thread_lasts=from_main_thread)


def _through_workers(
    reader: BatchReader, requests: Iterable[Request], workers: int, ahead: int, pin: bool
) -> Generator[Loaded, None, None]:
    batches, processes = _start_workers(reader, requests, workers, ahead, pin)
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
                    "It may have run out of memory. Try fewer `workers`."
                ) from None
            if loaded.failure is not None:
                raise loaded.failure
            yield loaded
    finally:
        _end_workers(batches, processes, pin)


def _start_workers(
    reader: BatchReader, requests: Iterable[Request], workers: int, ahead: int, pin: bool
) -> tuple[Iterator[Loaded], set[BaseProcess]]:
    from_main_thread = threading.current_thread() is threading.main_thread()
    for_each, others = max(2, -(-ahead // workers)), set(multiprocessing.active_children())
    with warnings.catch_warnings(), stop_signals_held():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # our threads hold no lock of theirs
        loader: Any = DataLoader(
            reader,  # type: ignore[arg-type]
            batch_size=None,
            sampler=requests,
            collate_fn=Packer.within_limits(for_each * workers + ahead),  # type: ignore[arg-type]
            num_workers=workers,
            prefetch_factor=for_each,
            pin_memory=pin,
            worker_init_fn=functools.partial(start_worker, os.getpid(), from_main_thread),
            multiprocessing_context="fork" if sys.platform == "linux" else None,
            generator=torch.Generator(),  # or it would draw from the global one
        )
        try:
            return iter(loader), set(multiprocessing.active_children()) - others
        except Exception as error:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
                worker.join()
            _forget_half_made_loader(error)
            raise


def _forget_half_made_loader(error: Exception) -> None:
    """It lives on in the traceback, and its clean-up would print an error of its own."""
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
    try:
        traceback.clear_frames(error.__traceback__)
    finally:
        sys.unraisablehook = hook


def _end_workers(batches: Any, processes: set[BaseProcess], pin: bool) -> None:
    """The loader's own way, when it is collected, is to wait five seconds for each worker and then send SIGTERM, which
    ours ignore. That way is left to it if its private parts have changed."""
    try:
        if getattr(batches, "_worker_pids_set", True):
            torch.utils.data._utils.signal_handling._remove_worker_pids(id(batches))  # their deaths are no error
            batches._worker_pids_set = False
        for worker in () if pin else processes:  # the pinning thread would be left reading from a dead worker
            worker.kill()
        batches._shutdown_workers()
    except (AttributeError, ValueError):
        return
    for worker in processes:
        worker.kill()
        worker.join()
