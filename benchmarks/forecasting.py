"""Preprocessing, and forward plus backward against a plain reading of SIMPL, on Argoverse 2 scenarios.

    python benchmarks/forecasting.py DATA [--rounds N]

Times are CPU time on one thread. Memory is measured on Linux, in a fresh process for each side.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from alternating import alternate
from measuring import memory_mb

from samestep.recipes.forecasting.batch import Sample, collate
from samestep.recipes.forecasting.design import Design
from samestep.recipes.forecasting.network import Simpl
from samestep.recipes.forecasting.scene import Scene
from samestep.recipes.forecasting.source import Source

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests" / "recipes" / "forecasting"))
from plain_simpl import PlainSimpl

UPSTREAM_SECONDS = 0.98  # SIMPL's own preprocessing of a scene, on one thread of a 2.0 GHz Xeon
MOST_SCENES = 8


def read_scenes(source: Source) -> list[Scene]:
    places = [(split, index) for split in source.splits.values() for index in range(len(split.entries))]
    return [source.read(split, index) for split, index in places[:MOST_SCENES]]


def make_step(side: str, scenes: list[Scene]) -> Callable[[], None]:
    """One batch of all the scenes, forward and backward, in training mode."""
    torch.manual_seed(0)
    net = PlainSimpl("av2", "bezier") if side == "plain" else Simpl(Design("av2", "bezier"))

    def step() -> None:
        net.zero_grad()
        if side == "plain":
            outputs = [tensor for scene in scenes for tensor in net(scene)]
        else:
            outputs = net(collate([Sample(0, "", scene) for scene in scenes]))
        torch.stack([tensor.square().sum() for tensor in outputs]).sum().backward()

    return step


def peak_mebibytes(side: str, scenes: list[Scene]) -> float:
    """How far one step raises the process's resident memory."""
    torch.set_num_threads(1)
    step = make_step(side, scenes)
    before = memory_mb("VmRSS")
    step()
    return (memory_mb("VmHWM") - before) * 1e6 / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    source = Source(arguments.data)
    if source.version.name != "av2":
        parser.error("the data must be Argoverse 2")
    scenes = read_scenes(source)
    with tempfile.TemporaryDirectory() as folder:
        cached = Source(arguments.data, cache_folder=Path(folder))
        seconds = alternate(4 * arguments.rounds, raw=lambda: read_scenes(source), cached=lambda: read_scenes(cached))
    seconds |= alternate(arguments.rounds, plain=make_step("plain", scenes), ours=make_step("ours", scenes))
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # freed tensors go back at once, so the peak is what was in use
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        peak = {side: pool.apply(peak_mebibytes, (side, scenes)) for side in ("plain", "ours")}

    ms = {name: statistics.median(values) / len(scenes) * 1000 for name, values in seconds.items()}
    ratios = sorted(plain / ours for plain, ours in zip(seconds["plain"], seconds["ours"], strict=True))
    tokens = sorted(len(scene.history) + len(scene.lanes) for scene in scenes)
    upstream = UPSTREAM_SECONDS * 1000
    print(f"{len(scenes)} scenes of {tokens[0]} to {tokens[-1]} tokens; PyTorch {torch.__version__}; medians.\n")
    print("| | samestep | Compared with | Ratio |\n|---|---|---|---|")
    for label, name in (("Reading and preprocessing", "raw"), ("The same from the cache", "cached")):
        print(f"| {label}, a scene | {ms[name]:.1f} ms | {upstream:.0f} ms, upstream | {upstream / ms[name]:.0f}× |")
    print(
        f"| Forward and backward, a scene | {ms['ours']:.0f} ms | {ms['plain']:.0f} ms, plain | "
        f"{statistics.median(ratios):.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f}) |"
    )
    print(
        f"| Peak memory of that batch | {peak['ours']:.0f} MiB | {peak['plain']:.0f} MiB, plain | "
        f"{peak['plain'] / peak['ours']:.2f}× |"
    )


if __name__ == "__main__":
    main()
