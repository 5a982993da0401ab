"""A container's limits on open files, processes and shared memory: what they are, and how to raise them."""

import contextlib
import errno
import logging
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

from samestep.errors import InputError

logger = logging.getLogger(__name__)

_MEMBERSHIP, _CONTROL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_ENOUGH_FILES = 1 << 16
_FILES_FOR_A_RANK = 32
_OWN_THREADS = 4  # the main one, the watchdog, saving and output
_THREADS_TO_CONNECT = 6  # the store, the heartbeat and gloo
_TASKS_FOR_A_WORKER = 10  # its process and its queues' threads, once for training and once for validation

RAISE_FILES = "Raise it with `ulimit -n`, or Docker's --ulimit nofile=65536."
RAISE_TASKS = "Raise it with `ulimit -u`, Docker's --pids-limit or Kubernetes' podPidsLimit."


def control_groups(controller: str) -> Iterator[Path]:
    """This process's cgroup, in version 2 or 1, and those above it: the limit of any of them binds."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            yield from (_CONTROL_GROUPS / (controller if controllers else "") / part for part in (own, *own.parents))


def numbers_in(file: Path) -> list[int]:
    try:
        return [int(word) for word in file.read_text().split()]
    except (OSError, ValueError):  # absent, or "max"
        return []


def raise_open_file_limit() -> int:
    """As far as this process may by itself. Returns the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (wanted := _ENOUGH_FILES if hard < 0 else min(hard, _ENOUGH_FILES)):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _task_limits() -> Iterator[tuple[int, int]]:
    """Each limit on processes and threads, and how many count against it now."""
    for folder in control_groups("pids"):
        if len(found := numbers_in(folder / "pids.max") + numbers_in(folder / "pids.current")) == 2:
            yield found[0], found[1]
    limit, user = resource.getrlimit(resource.RLIMIT_NPROC)[0], os.getuid()
    if 0 <= limit <= 8192 and user != 0:  # counting takes time, and root is exempt
        everyone = (process.info for process in psutil.process_iter(["uids", "num_threads"]))
        yield limit, sum(each["num_threads"] or 1 for each in everyone if each["uids"] and each["uids"].real == user)


def room_for_tasks() -> tuple[float, float]:
    """How many more processes and threads may be started, and the limit that binds."""
    return min(((limit - used, limit) for limit, used in _task_limits()), default=(math.inf, math.inf))


def check_room(new_processes: int, job_size: int, threads: int | None = None) -> None:
    """Refuses what cannot fit. `new_processes` is 0 for a rank that is already running."""
    files, needed_files = raise_open_file_limit(), _FILES_FOR_A_RANK + job_size + 3 * new_processes
    if 0 <= files < needed_files:
        raise InputError(f"The limit on open files is {files}, and this job needs {needed_files}. {RAISE_FILES}")
    for_each = _OWN_THREADS + (threads or 1) - 1 + _THREADS_TO_CONNECT * (job_size > 1)
    needed, (room, limit) = for_each * new_processes or for_each - 1, room_for_tasks()
    if room < needed:
        raise InputError(
            f"The limit on processes and threads is {limit}, which leaves room for {max(room, 0)}, and this job needs "
            f"{needed} more. {RAISE_TASKS} Or ask for fewer processes or `threads`."
        )


def fit_threads(threads: int, local_size: int) -> int:
    """OpenMP ends the process if it cannot start one. Half of the room is left for the rest."""
    return int(max(min(threads, (room_for_tasks()[0] / local_size - _OWN_THREADS) / 2), 1))


def fit_workers(workers: int, threads: int, local_size: int) -> int:
    """As many as there is room for. More would take the room that a save needs for its thread."""
    room, limit = room_for_tasks()
    spare = room / local_size - _OWN_THREADS - threads
    if workers == 0 or workers * _TASKS_FOR_A_WORKER <= spare:
        return workers
    fitting = max(int(spare // _TASKS_FOR_A_WORKER), 0)
    text = f"The limit of {limit} processes and threads leaves room for {fitting} loader worker(s), not {workers}."
    logger.warning("%s %s", text, RAISE_TASKS)
    return fitting


def name_limit(error: BaseException) -> str | None:
    """The limit that an error comes from, if any, and how to raise it."""
    text = str(error)
    if os.strerror(errno.EMFILE) in text or "received 0 items of ancdata" in text:
        return f"The limit on open files is {resource.getrlimit(resource.RLIMIT_NOFILE)[0]}. {RAISE_FILES}"
    cannot_start = "can't start new thread" in text or os.strerror(errno.EAGAIN) in text
    if cannot_start and (limit := room_for_tasks()[1]) < math.inf:
        return f"The limit on processes and threads is {limit}. {RAISE_TASKS}"
    return None
