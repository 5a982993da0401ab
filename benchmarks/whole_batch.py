"""What `Phase(encode=)` costs: a step of examples/contrastive.py, beside one whose loss sees only its micro-batch.

It needs Linux and `transformers`, and downloads all-MiniLM-L6-v2.
"""

import argparse
import multiprocessing
import os
import runpy
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from measuring import forget_peak_memory, memory_mb, print_table, quiet, spread

import samestep

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "contrastive.py"))
MICRO_BATCH, TOKENS = 8, 24


def steps_of(batch_size: int, out: Path, *, whole: bool, optimizer: str = "adamw") -> tuple[Iterator[int], list[None]]:
    """The steps, and a list that grows by one with each forward pass over a micro-batch."""
    quiet()
    torch.manual_seed(0)
    job, passes = EXAMPLE["build"](), list[None]()
    task = job.task

    def encode(batch: object) -> object:
        passes.append(None)
        return task.encode(batch)

    def collate(pairs: list[tuple[str, str]]) -> list[object]:  # of one length, or a peak would be the longest's
        options = {"padding": "max_length", "truncation": True, "max_length": TOKENS, "return_tensors": "pt"}
        return [job.tokenizer(list(texts), **options) for texts in zip(*pairs, strict=True)]

    ordinary = samestep.Phase("search", task, lambda batch: task.contrast(encode(batch)))
    task.phases = lambda: [samestep.Phase("search", task, task.contrast, encode=encode) if whole else ordinary]
    config = {"steps": 99, "batch_size": batch_size, "micro_batch_size": MICRO_BATCH, "workers": 0, "device": "cpu"}
    config |= {"optimizer": {"name": optimizer, "lr": 1e-5}, "checkpoint": {"every": 99}}
    return samestep.Trainer(samestep.Job(task, job.train, collate=collate), config, out).steps(), passes


def times(micro_batches: int, rounds: int, folder: Path) -> list[object]:
    sides = [steps_of(micro_batches * MICRO_BATCH, folder / str(whole), whole=whole) for whole in (False, True)]
    seconds: list[list[float]] = [[], []]
    for _ in range(rounds + 1):
        for (steps, passes), own in zip(sides, seconds, strict=True):
            passes.clear()
            started = time.perf_counter()
            next(steps)
            own.append(time.perf_counter() - started)
    ordinary, whole = (own[1:] for own in seconds)  # the first round warms up
    ratios = [mine / theirs for mine, theirs in zip(whole, ordinary, strict=True)]
    row = [micro_batches, len(sides[1][1]), spread(ordinary, 2), spread(whole, 2), spread(ratios, 2)]
    for steps, _ in sides:
        steps.close()
    return row


def peak_mb(batch_size: int, folder: Path) -> float:
    """Above what the step starts from. With SGD, so that the peak lies in the passes."""
    steps, _ = steps_of(batch_size, folder, whole=True, optimizer="sgd")
    next(steps)  # it reads the weights, which were only mapped
    forget_peak_memory()
    idle = memory_mb("VmRSS")
    next(steps)
    return memory_mb("VmHWM") - idle


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["time", "memory"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.what == "memory" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        # With glibc's moving threshold, a peak depends on the order of earlier requests more than on what is live.
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | {"MALLOC_MMAP_THRESHOLD_": "4096"})
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.what == "time":
            rows = [times(count, arguments.rounds, Path(scratch, str(count))) for count in (1, 4, 16)]
            print_table(["Micro-batches", "Forward passes", "Ordinary step (s)", "With `encode` (s)", "Ratio"], rows)
        else:
            rows = []
            for size in (16, 160):
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                    peak = pool.submit(peak_mb, size, Path(scratch, str(size))).result()
                # Two embeddings of 384 numbers and their gradients, apart and joined; four matrices of scores.
                rows.append([size, f"{peak:.1f}", f"{4 * (size * 2 * 384 * 4 + 4 * size**2) / 1e6:.1f}"])
            print_table(["Batch", "Peak in a step (MB)", "The embeddings and the loss need (MB)"], rows)
