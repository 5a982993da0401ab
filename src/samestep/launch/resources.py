"""How many threads and loader workers a process should use, from the cores that it really has."""

import ctypes
import math
import os
import platform

from samestep.launch.limits import control_groups, fit_threads, fit_workers, numbers_in
from samestep.processes import RankInfo

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def tune_allocator(device_type: str, *, memory_is_short: bool) -> None:
    """Keeping freed blocks spares every step its page faults. Giving them back at once keeps the heap from growing,
    as it does to twice the size when shards and whole tensors come and go in turn."""
    is_chosen = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if device_type == "cpu" and platform.libc_ver()[0] == "glibc" and not is_chosen:
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        library.mallopt(_M_MMAP_MAX, 65536 if memory_is_short else 0)  # a mapped block is given back when it is freed
        library.mallopt(_M_TRIM_THRESHOLD, 1 << 20 if memory_is_short else 2**31 - 1)


def _quota_cores() -> float:
    quotas = [
        numbers_in(folder / "cpu.max")
        or numbers_in(folder / "cpu.cfs_quota_us") + numbers_in(folder / "cpu.cfs_period_us")
        for folder in control_groups("cpu")
    ]
    return min((quota[0] / quota[1] for quota in quotas if len(quota) == 2 and quota[0] > 0), default=math.inf)


def default_cache_bytes() -> int:
    """A quarter of the memory of the host, or of the container or job if that has a limit."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in control_groups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            limits += numbers_in(folder / name)
    return min(limits) // 4


def cores_for(rank_info: RankInfo) -> int:
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    # Slurm and MPI may have bound each process to cores of its own; otherwise the ranks share the allowed ones.
    is_bound = rank_info.launcher in ("slurm", "openmpi", "mpich") and allowed * rank_info.local_size <= machine
    own = allowed if is_bound else allowed / rank_info.local_size
    return max(1, int(min(own, _quota_cores() / rank_info.local_size)))


def choose_workers(cores: int, threads: int | None, on_cpu: bool) -> int:
    """On the CPU a worker takes its core from the model, so there are few unless cores are left over."""
    if not on_cpu:
        return min(8, max(cores - 1, 1))
    return min(4, cores // 4 if threads is None else max(cores - threads, 0))


def choose_threads(cores: int, workers: int) -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdecimal() and int(asked) > 0 else max(cores - workers, cores // 2, 1)


def choose_workers_and_threads(
    rank_info: RankInfo, workers: int | None, threads: int | None, device_type: str
) -> tuple[int, int]:
    """Those that are given stand, but for workers that the limit on processes has no room for."""
    cores = cores_for(rank_info)
    workers = choose_workers(cores, threads, device_type == "cpu") if workers is None else workers
    threads = threads or fit_threads(choose_threads(cores, workers), rank_info.local_size)
    return fit_workers(workers, threads, rank_info.local_size), threads
