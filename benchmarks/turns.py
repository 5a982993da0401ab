"""Time per step. All contenders stay alive in processes of their own, and take short turns, so that they meet the same
noise. The others sleep while one is timed."""

import contextlib
import importlib
import importlib.util
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from contend import MODULES, contend
from measuring import memory_mb

MISSING_PEERS = [name for name in ("Lightning", "Accelerate") if importlib.util.find_spec(name.lower()) is None]


@dataclass
class Entry:
    contender: str
    processes: int = 1
    settings: dict[str, object] = field(default_factory=dict)
    apart: bool = False
    """The processes work at the same time, each on a job of its own."""
    seconds: list[float] = field(default_factory=list)
    """For one step, in each turn after the first."""
    cpu_seconds: list[float] = field(default_factory=list)
    """The same, in the CPU time of all its processes."""
    peak_mb: list[float] = field(default_factory=list)
    """Of the largest process, after each turn."""


def _rank(
    work: str, entry: Entry, environment: dict[str, str], out: Path, pipe: Connection, parents: Connection
) -> None:
    parents.close()  # the fork's copy would keep this process waiting after its parent has been killed
    os.environ |= environment
    with (out / f"output-{environment.get('RANK', 0)}.txt").open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    torch.set_num_threads(1)
    left, started, used = pipe.recv(), time.perf_counter(), time.process_time()

    def after_step() -> None:
        nonlocal left, started, used
        left -= 1
        if not left:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            pipe.send((time.perf_counter() - started, time.process_time() - used, memory_mb("VmHWM")))
            left, started, used = pipe.recv(), time.perf_counter(), time.process_time()

    contend(work, entry.contender, out, after_step, **entry.settings)


@contextlib.contextmanager
def _started(work: str, entry: Entry) -> Iterator[tuple[list[Connection], Path]]:
    context = multiprocessing.get_context("fork")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    pipes, ranks = [], []
    with tempfile.TemporaryDirectory() as out:
        for rank in range(entry.processes):
            job = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": entry.processes, "LOCAL_WORLD_SIZE": entry.processes}
            job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
            is_one_job = entry.processes > 1 and not entry.apart
            environment = {"OMP_NUM_THREADS": "1"} | {key: str(value) for key, value in job.items() if is_one_job}
            ours, theirs = context.Pipe()
            folder = Path(out, str(rank if entry.apart else 0))
            folder.mkdir(exist_ok=True)
            ranks.append(context.Process(target=_rank, args=(work, entry, environment, folder, theirs, ours)))
            ranks[-1].start()
            theirs.close()
            pipes.append(ours)
        try:
            yield pipes, Path(out)
        finally:
            for process in ranks:
                process.kill()
                process.join()


def take_turns(work: str, entries: dict[str, Entry], steps: int, rounds: int) -> None:
    """Each process has one thread. All start from the same imports, so that their memory can be compared."""
    contenders = [f"contenders.{module}" for name, module in MODULES.items() if name not in MISSING_PEERS]
    for module in ("torch._dynamo", "timm", "samestep.engine.trainer", *contenders):
        importlib.import_module(module)
    with contextlib.ExitStack() as stack:
        jobs = {name: stack.enter_context(_started(work, entry)) for name, entry in entries.items()}
        for turn in range(rounds + 1):
            for name, (pipes, out) in jobs.items():
                for pipe in pipes:
                    pipe.send(steps if turn else max(steps, 2))
                try:
                    seconds, cpu_seconds, peaks = zip(*(pipe.recv() for pipe in pipes), strict=True)
                except EOFError:
                    sys.exit(f"{name} failed:\n" + "".join(file.read_text() for file in out.rglob("output-*")))
                entries[name].peak_mb.append(max(peaks))
                if turn:
                    entries[name].seconds.append(max(seconds) / steps)
                    entries[name].cpu_seconds.append(sum(cpu_seconds) / steps)
