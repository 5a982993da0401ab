"""Starting and watching the processes of one host.

torchelastic's agent is not used, because it would restart after any status but 0, turn 75 into 1, and kill ranks that
are still saving.
"""

import atexit
import contextlib
import dataclasses
import datetime
import logging
import multiprocessing
import os
import signal
import socket
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from typing import Any

import torch.distributed as dist

from samestep.errors import BAD_INPUT, FAILED, FINISHED, STOPPED, RunError
from samestep.fileio.streams import flush_output, guarded_output
from samestep.launch.limits import check_room, name_limit
from samestep.parallel.world import NO_RESTART
from samestep.processes import (
    LOOPBACK,
    RankInfo,
    die_with_parent,
    release_stop_signals,
    stop_request,
    stop_signals_held,
)

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
# After one rank has failed, the others have this long to finish a save and say why; less once the cause is told.
_GRACE_SECONDS = 60.0
_GRACE_ONCE_TOLD_SECONDS = 3.0

RankMain = Callable[[RankInfo], int]
OnDeath = Callable[[dist.Store | None, int, int], bool]
"""Given the store, and the rank and exit code of the first to fail, says whether the cause has been told."""


def launch(main: RankMain, first: RankInfo, max_restarts: int, on_death: OnDeath) -> int:
    """Start this host's processes, of which `first` is the first. Returns the job's exit status."""
    check_room(first.local_size, first.size)
    if first.local_size == first.size:
        first = dataclasses.replace(first, hosts_store=False, supervised=True, job_id=uuid.uuid4().hex)
    with guarded_output(), stop_request.listening():
        for attempt in range(max_restarts + 1):
            status, may_restart = _attempt(main, first, on_death)
            if status != FAILED or not may_restart or stop_request.signal_name or attempt == max_restarts:
                break
            logger.warning("Restarting from the last checkpoint (restart %d of %d).", attempt + 1, max_restarts)
    return status


def _attempt(main: RankMain, first: RankInfo, on_death: OnDeath) -> tuple[int, bool]:
    listener, store, ranks = None, None, list[BaseProcess]()
    if first.supervised:  # the port is held from the moment it is chosen, so that two jobs cannot pick the same
        listener = socket.create_server((LOOPBACK, 0), backlog=max(128, 4 * first.size))
        first = dataclasses.replace(first, address=LOOPBACK, port=listener.getsockname()[1])
    try:
        for n in range(first.local_size):
            ranks.append(_start(main, dataclasses.replace(first, rank=first.rank + n, local_rank=n), listener))
        if listener is not None:  # only now, so that its threads did not exist at the fork
            patience = datetime.timedelta(seconds=30)
            server = dist.TCPStore(
                LOOPBACK, first.port, None, True, patience, False, master_listen_fd=listener.detach()
            )
            store = dist.PrefixStore("samestep", server)
        status = _watch(ranks, lambda local_rank, code: on_death(store, first.rank + local_rank, code))
        return status, store is None or not store.check([NO_RESTART])
    finally:
        for process in ranks:
            process.kill()
            process.join()


def _start(main: RankMain, rank_info: RankInfo, listener: socket.socket | None) -> BaseProcess:
    forks = sys.platform == "linux"  # a forked rank need not import PyTorch again
    context: Any = multiprocessing.get_context("fork" if forks else "spawn")
    process = context.Process(target=_rank_main, args=(main, rank_info, os.getpid(), listener if forks else None))
    try:
        with stop_signals_held(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # NumPy's idle pool
            process.start()
    except OSError as error:
        raise RunError(f"Cannot start rank {rank_info.rank}: {error.strerror}. {name_limit(error) or ''}") from None
    return process


def _environment(rank_info: RankInfo) -> dict[str, str]:
    """What torchrun would set, for user code that looks."""
    values = {
        "RANK": rank_info.rank,
        "WORLD_SIZE": rank_info.size,
        "LOCAL_RANK": rank_info.local_rank,
        "LOCAL_WORLD_SIZE": rank_info.local_size,
        "MASTER_ADDR": rank_info.address,
        "MASTER_PORT": rank_info.port,
    }
    return {name: str(value) for name, value in values.items()}


def _rank_main(main: RankMain, rank_info: RankInfo, launcher_pid: int, inherited: socket.socket | None) -> None:
    die_with_parent(launcher_pid)
    if inherited is not None:
        inherited.close()
    os.environ.update(_environment(rank_info))
    stop_request.listen_from_now_on()
    release_stop_signals()
    atexit._clear()  # the launcher's
    status = main(rank_info)
    # Not by returning, which would skip these and wait for every thread.
    atexit._run_exitfuncs()
    flush_output()
    os._exit(status)


def _watch(ranks: Sequence[BaseProcess], on_death: Callable[[int, int], bool]) -> int:
    forwarded = False
    deadline: float | None = None
    while True:
        statuses = [process.exitcode for process in ranks]
        if stop_request.signal_name and not forwarded:
            forwarded = True
            # Always as SIGTERM: a terminal has sent the ranks its Ctrl-C too, and they must not count it twice.
            for process in (process for process in ranks if process.exitcode is None and process.pid):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid or 0, signal.SIGTERM)
        failed = [(rank, code) for rank, code in enumerate(statuses) if code and code != STOPPED]
        if failed and deadline is None:
            is_told = on_death(*min(failed, key=lambda pair: pair[1] in (FAILED, BAD_INPUT)))
            deadline = time.monotonic() + (_GRACE_ONCE_TOLD_SECONDS if is_told else _GRACE_SECONDS)
        if None not in statuses or (deadline is not None and time.monotonic() > deadline):
            return next((agreed for agreed in (FINISHED, STOPPED, BAD_INPUT) if set(statuses) == {agreed}), FAILED)
        time.sleep(_POLL_SECONDS)
