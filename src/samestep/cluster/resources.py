"""How many threads and loader workers a process should use, from the cores that it really has."""

import ctypes
import math
import os
import platform
from pathlib import Path

from samestep.processes import Member

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_allocator(*, memory_is_short: bool) -> None:
    """Keeping freed blocks spares every step its page faults. Giving them back at once keeps the heap from growing,
    as it does to twice the size when shards and whole tensors come and go in turn."""
    is_chosen = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_chosen:
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_THRESHOLD, 1 << 20 if memory_is_short else 32 << 20)  # 32 MiB is the most it takes
        if not memory_is_short:
            library.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def _quota_cores() -> float:
    """A container's CPU limit, from cgroup v2 or v1."""
    root = Path("/sys/fs/cgroup")
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((root / name).read_text() for name in names).split())
        except (OSError, ValueError):  # absent, or "max"
            continue
        if quota > 0:
            return quota / period
    return math.inf


def cores_for(member: Member) -> int:
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    # Slurm and Open MPI may have bound each process to cores of its own; otherwise the ranks share the allowed ones.
    is_bound = member.launcher in ("slurm", "openmpi") and allowed * member.local_size <= machine
    own = allowed if is_bound else allowed / member.local_size
    return max(1, int(min(own, _quota_cores() / member.local_size)))


def choose_workers(cores: int, threads: int | None, on_cpu: bool) -> int:
    """On the CPU a worker takes its core from the model, so there are few unless cores are left over."""
    if not on_cpu:
        return min(8, max(cores - 1, 1))
    return min(4, cores // 4 if threads is None else max(cores - threads, 0))


def choose_threads(cores: int, workers: int) -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() and int(asked) > 0 else max(cores - workers, cores // 2, 1)
