"""Limits far above real use. A mistyped number is refused at once, and does not take the host's memory first."""

from samestep.errors import InputError
from samestep.settings import SettingError

MOST = {"batch_size": 100_000_000, "workers": 1024, "threads": 2048}
MOST_MICRO_BATCHES = 1_000_000
MOST_PROCESSES = 1024


def check_limits(batch_size: int, micro_batch_size: int, workers: int | None, threads: int | None) -> None:
    for key, value in (("batch_size", batch_size), ("workers", workers), ("threads", threads)):
        if (value or 0) > MOST[key]:
            raise SettingError(key, f"{value:,} is above the limit of {MOST[key]:,}")
    if (count := -(-batch_size // micro_batch_size)) > MOST_MICRO_BATCHES:
        raise SettingError(
            "batch_size",
            f"a step would have {count:,} micro-batches, and the limit is {MOST_MICRO_BATCHES:,}. "
            "Lower it, or raise micro_batch_size",
        )


def check_processes(nproc: int | None) -> None:
    if (nproc or 1) > MOST_PROCESSES:
        raise InputError(f"--nproc: {nproc:,} is above the limit of {MOST_PROCESSES:,} processes on one host.")
