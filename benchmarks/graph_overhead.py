"""What the graph costs: `esrgan/small`'s step beside the same step written by hand, in time and peak memory.

Each contender has a process of its own, and they take turns. It needs Linux, and no data or download.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import timm  # noqa: F401 (once, before the processes part)
import torch
from measuring import forget_peak_memory, memory_mb, print_table, quiet, spread
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

import samestep
from samestep.config import presets
from samestep.fileio import yaml_text
from samestep.recipes.graph.recipe import build

PRESET = yaml_text.parse(Path(str(presets.find_preset("esrgan/small"))).read_text(), "esrgan/small")[0]
LOSSES = PRESET["options"]["phases"]["generator"]["losses"]
BATCH = PRESET["micro_batch_size"]  # what each of two processes computes
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class ByHand(samestep.Task):
    def __init__(self, graph: Any) -> None:
        super().__init__()
        self.generator, self.critic, self.features = graph.generator, graph.discriminator, graph.features

    def phases(self) -> list[samestep.Phase]:
        return [
            samestep.Phase("generator", self.generator, self.generator_loss),
            samestep.Phase("discriminator", self.critic, self.critic_loss),
        ]

    def generator_loss(self, batch: dict[str, Tensor]) -> dict[str, Any]:
        sr, hq = self.generator(batch["lq"]), batch["hq"]
        with torch.no_grad():
            wanted, real = self.features(hq), self.critic(hq)
        perceptual, fake = sum(map(F.l1_loss, self.features(sr), wanted)), self.critic(sr)
        gan = (F.softplus(real - fake.mean()).mean() + F.softplus(real.mean() - fake).mean()) / 2
        terms = {"pixel": F.l1_loss(sr, hq), "perceptual": perceptual, "gan": gan}
        return {"loss": sum(LOSSES[name]["weight"] * term for name, term in terms.items()), "outputs": {"sr": sr}}

    def critic_loss(self, batch: dict[str, Tensor], outputs: dict[str, Tensor]) -> Tensor:
        real, fake = self.critic(batch["hq"]), self.critic(outputs["sr"].detach())
        return F.softplus(fake.mean() - real).mean() + F.softplus(fake - real.mean()).mean()


def plain_loop(task: ByHand, data: Any) -> Iterator[None]:
    task.to(DEVICE, memory_format=torch.channels_last)
    first, second = (torch.optim.Adam(net.parameters(), 1e-4, fused=True) for net in (task.generator, task.critic))
    loader = torch.utils.data.DataLoader(data, BATCH, shuffle=True, drop_last=True)
    for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
        batch = {name: images.to(DEVICE) for name, images in batch.items()}
        task.critic.requires_grad_(False)
        result = task.generator_loss(batch)
        result["loss"].backward()
        first.step()
        first.zero_grad()
        task.critic.requires_grad_(True)
        task.critic_loss(batch, result["outputs"]).backward()
        second.step()
        second.zero_grad()
        yield


def steps_of(name: str, folder: Path) -> Iterator[Any]:
    options = PRESET["options"] | {"data": folder / "photos", "val_dataset": None}
    options["networks"]["features"]["pretrained"] = False
    LOSSES["gan"]["after"] = 0
    torch.manual_seed(0)
    job = build(**options)
    if name == "plain PyTorch loop":
        return plain_loop(ByHand(job.task), job.train)
    job = job if name == "graph" else samestep.Job(ByHand(job.task), job.train.dataset)
    config = {"steps": 10**6, "batch_size": BATCH, "workers": 0, "optimizer": {"name": "adam", "lr": 1e-4}}
    return samestep.Trainer(job, config, folder / name).steps()


def serve(name: str, folder: Path, pipe: Connection) -> None:
    """One step for each request; then the peak memory, in all and above what the first step started from."""
    quiet()
    steps = steps_of(name, folder)
    forget_peak_memory()
    idle = memory_mb("VmRSS")
    while pipe.recv():
        started, worked = time.perf_counter(), time.process_time()
        next(steps)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        pipe.send((time.perf_counter() - started, time.process_time() - worked))
    peak = memory_mb("VmHWM")
    pipe.send((torch.cuda.max_memory_allocated() / 1e6,) * 2 if DEVICE == "cuda" else (peak, peak - idle))


def measure(folder: Path, rounds: int) -> list[list[str]]:
    context = multiprocessing.get_context("spawn" if DEVICE == "cuda" else "fork")
    pipes, processes = {}, []
    for name in ("plain PyTorch loop", "hand-written task", "graph"):
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(name, folder, theirs), daemon=True))
        processes[-1].start()
        theirs.close()

    def ask(name: str, for_step: bool) -> Any:
        pipes[name].send(for_step)
        return pipes[name].recv()

    orders = itertools.islice(itertools.cycle(itertools.permutations(pipes)), rounds + 2)
    times = [{name: ask(name, True) for name in order} for order in orders][2:]  # two to warm up
    memory = {name: ask(name, False) for name in pipes}
    for process in processes:
        process.join()
    rows = []
    for name in pipes:
        wall, cpu = (statistics.median(t["graph"][clock] / t[name][clock] for t in times) for clock in (0, 1))
        seconds, (peak, growth) = spread([t[name][0] for t in times]), memory[name]
        ratios = f"{wall:.3f} ({cpu:.3f})", f"{memory['graph'][0] / peak:.3f}"
        rows.append([name, seconds, ratios[0], f"{peak:.0f} ({growth:.0f})", ratios[1]])
    return rows


if __name__ == "__main__":
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        # With glibc's moving threshold, a peak depends on the order of earlier requests more than on what is live.
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    with tempfile.TemporaryDirectory() as scratch:
        (photos := Path(scratch) / "photos").mkdir()
        for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (8, 200, 200, 3), dtype=np.uint8)):
            Image.fromarray(pixels).save(photos / f"{number}.png")
        table = measure(Path(scratch), parser.parse_args().rounds)
    head = ["Seconds a step", "Graph ÷ this (in CPU time)", "Peak MB (of which in the steps)", "Graph ÷ this"]
    print_table([f"On the {DEVICE.upper()}", *head], table)
