"""The climate recipe beside plain PyTorch: CPU time on one thread, in alternating runs.

python benchmarks/climate.py [read] [step]
"""

import contextlib
import logging
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np
import torch
from torch.nn import functional as F

import samestep
from samestep.recipes.climate.network import DeepCam
from samestep.recipes.climate.recipe import build
from samestep.recipes.climate.synthetic import write_set
from samestep.recipes.climate.task import CLASS_WEIGHTS

LR, DECAY = 0.002, 0.01


class PlainSnapshots:
    """The upstream method: HDF5 picks the channels, and the collation copies a transposed view."""

    def __init__(self, root: Path, channels: list[int]) -> None:
        self.files, self.channels = sorted((root / "train").glob("*.h5")), channels
        with h5py.File(root / "stats.h5") as file:
            low, high = (file[f"climate/{name}"][channels][:, None, None] for name in ("minval", "maxval"))
        self.shift, self.scale = low, 1 / (high - low)

    def sample(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        with h5py.File(self.files[index]) as file:
            fields, labels = file["climate/data"][..., self.channels], file["climate/labels_0"][...].astype(np.int64)
        return self.scale * (fields.transpose(2, 0, 1) - self.shift), labels

    def batch(self, size: int) -> list[torch.Tensor]:
        return torch.utils.data.default_collate([self.sample(index) for index in range(size)])


class PlainTraining:
    """Channels first, with LAMB one tensor at a time."""

    def __init__(self, net: torch.nn.Module, data: PlainSnapshots, batch_size: int) -> None:
        self.net, self.data, self.batch_size = net, data, batch_size
        self.moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in net.parameters()]
        self.log: list[tuple[float, float]] = []

    def step(self) -> None:
        fields, labels = self.data.batch(self.batch_size)
        logits = self.net(fields)
        loss = F.cross_entropy(logits, labels, torch.tensor(CLASS_WEIGHTS), reduction="none").mean()
        self.net.zero_grad()
        loss.backward()
        pairs = [(row == c, label == c) for row, label in zip(logits.argmax(1), labels, strict=True) for c in range(3)]
        iou = statistics.fmean(((a & b).sum() / (a | b).sum()).nan_to_num(1).item() for a, b in pairs)
        self.log.append((loss.item(), iou))
        self.update(len(self.log))

    @torch.no_grad()
    def update(self, t: int) -> None:
        torch.nn.utils.clip_grad_norm_(self.net.parameters(), 1.0)
        for weight, (m, v) in zip(self.net.parameters(), self.moments, strict=True):
            m.lerp_(weight.grad, 0.1)
            v.mul_(0.999).addcmul_(weight.grad, weight.grad, value=0.001)
            move = m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-6) + DECAY * weight
            own, size = weight.norm().item(), move.norm().item()
            weight.sub_(move, alpha=LR * (own / size if own and size else 1))


def compare(name: str, plain: Callable[[], object], ours: Callable[[], object], rounds: int) -> None:
    """Medians, after one round to warm up."""
    seconds: tuple[list[float], list[float]] = ([], [])
    for _ in range(rounds + 1):
        for function, times in zip((plain, ours), seconds, strict=True):
            started = time.process_time()
            function()
            times.append(time.process_time() - started)
    theirs, mine = (statistics.median(times[1:]) for times in seconds)
    print(f"| {name} | {theirs * 1e3:,.0f} ms | {mine * 1e3:,.0f} ms | {theirs / mine:.2f}× |", flush=True)


def compare_reading(root: Path, channels: list[int]) -> None:
    job, plain = build(root, channels, width=0.01, middle_blocks=0, mlperf=None), PlainSnapshots(root, channels)

    def ours() -> list[torch.Tensor]:
        return job.collate(job.train.__getitems__([0]))

    torch.testing.assert_close(list(ours()), plain.batch(1), check_dtype=False)
    compare(f"File to batch, 768×1152, {len(channels)} channels", lambda: plain.batch(1), ours, 15)


def compare_step(
    name: str, root: Path, batch_size: int, size: tuple[int, int], rounds: int, **shape: float | int
) -> None:
    """The training set is one batch, so both sides read the same files and must reach the same loss."""
    write_set(root, {"train": batch_size, "validation": 1}, size)
    built, losses = build(root, mlperf=None, **shape), []
    net = DeepCam(**shape)
    net.load_state_dict(built.task.net.state_dict())
    plain = PlainTraining(net, PlainSnapshots(root, list(range(16))), batch_size)

    def note_loss(event: dict) -> None:
        if event["event"] == "train":
            losses.append(event["values"]["loss"])

    job = samestep.Job(built.task, built.train, collate=built.collate, observer=note_loss)
    config = {"steps": rounds + 2, "batch_size": batch_size, "device": "cpu", "threads": 1, "workers": 0}
    config |= {"optimizer": {"name": "lamb", "lr": LR, "weight_decay": DECAY}, "log": {"every": 1}}
    with contextlib.closing(samestep.Trainer(job, config, root / "run").steps()) as steps:
        compare(f"Step of {name}, batch {batch_size}, {size[0]}×{size[1]}", plain.step, steps.__next__, rounds)
    assert math.isclose(losses[1], plain.log[1][0], rel_tol=1e-2), (losses, plain.log)


def main(parts: list[str]) -> None:
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    print("| Work | Plain | samestep | Speed |\n|---|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if "read" in parts:
            write_set(folder / "full", {"train": 1, "validation": 1}, (768, 1152))
            compare_reading(folder / "full", list(range(16)))
            compare_reading(folder / "full", [0, 1, 2, 7])
        if "step" in parts:
            compare_step("the small network", folder / "small", 8, (64, 96), 15, width=0.125, middle_blocks=2)
            compare_step("the published network", folder / "published", 2, (192, 288), 3)


if __name__ == "__main__":
    main(sys.argv[1:] or ["read", "step"])
