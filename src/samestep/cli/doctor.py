"""`samestep doctor`: whether a job's processes meet, match, talk at speed and can write."""

import contextlib
import dataclasses
import functools
import logging
import socket
import time
import uuid
from pathlib import Path
from typing import Any

import torch

from samestep.checkpoint.remote import RemoteFolder
from samestep.cli.train import launched_rank_info
from samestep.errors import FAILED, FINISHED, InputError, RunError, abridge
from samestep.fileio.places import absolute_place, is_url
from samestep.launch import local, resources
from samestep.launch.rank import run_rank
from samestep.launch.sagemaker import SageMaker
from samestep.logs import machine
from samestep.parallel.watchdog import report_death
from samestep.parallel.world import World
from samestep.processes import RankInfo

logger = logging.getLogger(__name__)

_MESSAGE_BYTES = 32 << 20
_TIMEOUT_SECONDS = 120


def doctor(out: str | None, nproc: int | None, device: str) -> int:
    rank_info = launched_rank_info(nproc)
    examine = functools.partial(_examine, out and absolute_place(out), device)
    if rank_info.launcher == "none" and (platform := SageMaker.detect()) is not None:
        rank_info = platform.first_rank_info(nproc or 1)
    elif nproc:
        rank_info = (
            dataclasses.replace(RankInfo(launcher="local"), size=nproc, local_size=nproc) if nproc > 1 else rank_info
        )
    if (nproc or 1) == 1:
        return examine(rank_info)
    return local.launch(examine, rank_info, 0, lambda *death: report_death(*death) is not None)


def _examine(out: str | None, device: str, rank_info: RankInfo) -> int:
    def examine(world: World) -> int:
        problems = [*_compare_ranks(world), *_time_exchange(world), *(_try_folder(world, out) if out else ())]
        logger.info("%s", "\n".join(f"Problem: {problem}" for problem in problems) or "No problem found.")
        return FAILED if problems else FINISHED

    return run_rank(examine, rank_info, device, _TIMEOUT_SECONDS)


def _compare_ranks(world: World) -> list[str]:
    own: dict[str, Any] = {"rank": world.rank, "host": socket.gethostname(), "device": world.device}
    own |= {"name": machine.hardware(world.device)["name"], "cores": resources.cores_for(world.rank_info)}
    rows = [{key: str(value) for key, value in row.items()} for row in world.gather(own | machine.versions())]
    widths = {key: max(len(key), *(len(row[key]) for row in rows)) for key in rows[0]}
    for row in [{key: key for key in widths}, *rows]:
        logger.info("%s", "  ".join(row[key].ljust(width) for key, width in widths.items()).rstrip())
    logger.info("All %d process(es) met. Launcher: %s.", world.size, world.rank_info.launcher)
    found = {key: sorted({row[key] for row in rows}) for key in machine.versions()}
    return [f"the ranks have different versions of {key}: {abridge(seen)}." for key, seen in found.items() if seen[1:]]


def _time_exchange(world: World) -> list[str]:
    if world.size == 1:
        return []
    message, seconds, sums = torch.empty(_MESSAGE_BYTES // 4, device=world.device), [], set()
    for _ in range(5):
        message.fill_(1)
        world.add_counts([0])  # start together
        started = time.perf_counter()
        world.all_reduce(message)
        sums.add(message[-1].item())
        seconds.append(time.perf_counter() - started)
    rate = _MESSAGE_BYTES / min(seconds) / 1e9
    logger.info("All-reduce bandwidth: %.2f GB/s (%d MiB in %.1f ms).", rate, _MESSAGE_BYTES >> 20, min(seconds) * 1e3)
    return [] if all(world.gather(sums == {world.size})) else ["the all-reduce gave a wrong sum."]


def _try_folder(world: World, out: str) -> list[str]:
    """Leaves nothing behind. A folder that is not there yet is judged by the nearest one above it."""
    stem = world.broadcast(f".samestep-doctor-{uuid.uuid4().hex}")
    folder = next(path for path in (Path(out).absolute(), *Path(out).absolute().parents) if path.exists())
    probe, problem = folder / f"{stem}-{world.rank}", None
    try:
        if not is_url(out):
            probe.write_text("")
        elif world.is_first:
            RemoteFolder(out, 0).try_writing(stem)
    except (OSError, RunError, InputError) as error:
        problem = f"rank {world.rank} cannot write to {out}: {getattr(error, 'strerror', None) or error}."
    problems = [text for text in world.gather(problem) if text]
    apart = [rank for rank, sees in enumerate(world.gather(is_url(out) or (folder / f"{stem}-0").exists())) if not sees]
    with contextlib.suppress(OSError):
        probe.unlink()
    if not problems:
        sharing = f"not shared with rank {abridge(apart)}: each host keeps its own copy" if apart else "shared"
        logger.info("The run folder %s is writable, and %s.", out, sharing)
    return problems
