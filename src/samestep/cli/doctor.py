"""`samestep doctor`: whether a job's processes meet, match, have room, talk at speed, and can write and lock."""

import functools
import logging
import math
import shutil
import socket
import time
import uuid
from pathlib import Path
from typing import Any

import torch

from samestep.checkpoint.lock import FolderLock
from samestep.checkpoint.remote import RemoteFolder
from samestep.cli.train import launched_rank_info
from samestep.data.transport import RAISE_SHARED_MEMORY, free_shared_memory
from samestep.errors import FAILED, FINISHED, InputError, RunError, abridge
from samestep.fileio.places import absolute_place, is_url
from samestep.launch import limits, local, resources
from samestep.launch.rank import run_rank
from samestep.launch.sagemaker import SageMaker
from samestep.logs import machine
from samestep.parallel.watchdog import report_death
from samestep.parallel.world import World
from samestep.processes import RankInfo

logger = logging.getLogger(__name__)

_MESSAGE_BYTES = 32 << 20
_TIMEOUT_SECONDS = 120
_LEAST_FILES, _LEAST_TASKS, _LEAST_SHARED_BYTES = 512, 64, 256 << 20


def doctor(out: str | None, nproc: int | None, device: str) -> int:
    rank_info = launched_rank_info(nproc)
    examine = functools.partial(_examine, out and absolute_place(out), device)
    if rank_info.launcher in ("none", "local") and (platform := SageMaker.detect()) is not None:
        hosts, current = platform.hosts()
        if current not in hosts:  # in an instance group that does not train
            return FINISHED
        rank_info = platform.first_rank_info(nproc or 1)
    if (nproc or 1) == 1:
        return examine(rank_info)
    return local.launch(examine, rank_info, 0, lambda *death: report_death(*death) is not None)


def _examine(out: str | None, device: str, rank_info: RankInfo) -> int:
    def examine(world: World) -> int:
        problems = [*_compare_ranks(world), *_check_limits(world), *_time_exchange(world)]
        problems += _try_folder(world, out) if out else []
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


def _check_limits(world: World) -> list[str]:
    """Of the host that has least of each."""
    own = (limits.raise_open_file_limit(), limits.room_for_tasks()[0], free_shared_memory())
    files, tasks, memory = (
        min(math.inf if n == -1 else n for n in each) for each in zip(*world.gather(own), strict=True)
    )
    words = ["no limit" if n == math.inf else f"{n:,.0f}" for n in (files, tasks, memory / 2**20)]
    logger.info("Open files: %s. Room for processes and threads: %s. Free in /dev/shm, in MiB: %s.", *words)
    findings = (
        (files < _LEAST_FILES + 2 * world.size, f"the limit on open files is {words[0]}. {limits.RAISE_FILES}"),
        (tasks < _LEAST_TASKS, f"only {words[1]} more processes and threads are allowed. {limits.RAISE_TASKS}"),
        (memory < _LEAST_SHARED_BYTES, f"/dev/shm has {words[2]} MiB free, which slows loading. {RAISE_SHARED_MEMORY}"),
    )
    return [text for is_found, text in findings if is_found]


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
    stem, problem = world.broadcast(f".samestep-doctor-{uuid.uuid4().hex}"), None
    folder = next(path for path in (Path(out).absolute(), *Path(out).absolute().parents) if path.exists())
    try:
        if not is_url(out):
            (folder / stem).mkdir(exist_ok=True)
            (folder / stem / str(world.rank)).write_text("")
        elif world.is_first:
            RemoteFolder(out, 0).try_writing(stem)
    except (OSError, RunError, InputError) as error:
        problem = f"rank {world.rank} cannot write to {out}: {getattr(error, 'strerror', None) or error}."
    problems = [text for text in world.gather(problem) if text]
    if not problems and is_url(out):
        logger.info("The run folder %s is writable, and shared.", out)
    elif not problems:
        problems = _try_lock(world, folder / stem, out)
    for turn in (True, False):  # rank 0 first, so that those that share the folder find it gone
        if world.is_first == turn:
            shutil.rmtree(folder / stem, ignore_errors=True)
        world.barrier()
    return problems


def _try_lock(world: World, probe: Path, out: str) -> list[str]:
    """As a run does: rank 0 holds the lock, and the others must see whose it is, and be refused it."""
    lock, finding = FolderLock(probe), "holder"
    with world.together():
        if world.is_first:
            lock.acquire(probe.name)
    if not world.is_first:
        if lock.bears(probe.name):
            finding = "refused" if lock.excludes_us() else "admitted"
        else:
            finding = "blind" if (probe / "0").exists() else "apart"
    findings = world.gather(finding)
    lock.release()
    ranks = {kind: abridge(rank for rank, found in enumerate(findings) if found == kind) for kind in set(findings)}
    sharing = f"not shared with rank {ranks['apart']}: each host keeps its own copy" if "apart" in ranks else "shared"
    logger.info("The run folder %s is writable, and %s.", out, sharing)
    if "refused" in ranks:
        logger.info("Its lock keeps out rank %s while rank 0 holds it.", ranks["refused"])
    texts = {
        "admitted": "rank {} can take the lock that rank 0 holds, so a second job would get in. On NFS, drop `nolock`.",
        "blind": "rank {} shares the folder, but cannot read what rank 0 has flushed. Give each host its own folder.",
    }
    return [text.format(ranks[kind]) for kind, text in texts.items() if kind in ranks]
