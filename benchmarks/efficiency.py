"""How near a step of each small preset comes to this machine's matrix-multiply rate, on one thread or one GPU.

Only the arithmetic of products, convolutions and attention counts, as the plain algorithms would do it.
"""

import contextlib
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from contenders.works import DATA
from measuring import print_table, quiet
from torch.utils import flop_counter

import samestep
from samestep.cli.job import call_recipe
from samestep.cli.train import read_command
from samestep.config.draft import read_source

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FOLDERS = {
    "classification": "photos", "segmentation": "streets", "climate": None, "forecasting": "argoverse1",
    "super-resolution": "super-resolution/T91", "esrgan": "super-resolution/T91", "diffusion": "photos",
    "audio-quantizer": "audio/recordings", "byol": "photos",
}  # fmt: skip
WARM_UP_SECONDS, TIMED_SECONDS, COUNTED_STEPS = 3, 3, 2


def convolution_backward(dy, x, weight, _bias, _stride, _padding, _dilation, transposed, _more, _groups, mask, **_):
    """Each gradient costs what the forward pass does. PyTorch's own formula overlooks groups."""
    return sum(mask[:2]) * flop_counter.conv_flop_count(x, weight, dy, transposed)


def attention(query, key, value, *_, **__):
    return flop_counter.sdpa_flop_count(query, key, value)


FORMULAS = {
    torch.ops.aten.convolution_backward: convolution_backward,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda _, *args, **__: 2 * attention(*args),
}


def seconds_each(steps: Iterator[object], seconds: float) -> float:
    started = time.perf_counter()
    for count, _ in enumerate(steps, 1):
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        if (taken := time.perf_counter() - started) > seconds:
            return taken / count
    raise AssertionError("the run was too short")


@contextlib.contextmanager
def stepping(preset: str, data: Path, *overrides: str) -> Iterator[Iterator[int]]:
    settings = [f"options.data={data}", "steps=100000", "threads=1", "workers=0", "eval={every: null}", *overrides]
    if preset.startswith("esrgan"):  # with all its losses from the start
        settings += ["options.phases.generator.losses.gan.after=0"]
    draft = read_source(preset, settings)
    job = call_recipe(draft, read_command(draft))[0]
    with (
        tempfile.TemporaryDirectory() as out,
        contextlib.closing(samestep.Trainer(job, draft.values, out).steps()) as steps,
    ):
        yield steps


if __name__ == "__main__":
    quiet()
    torch.set_num_threads(1)
    side = 8192 if DEVICE == "cuda" else 1024
    matrix = torch.randn(side, side, device=DEVICE)
    peak = max(2 * side**3 / seconds_each((matrix @ matrix for _ in itertools.count()), 0.5) for _ in range(5))
    rows = []
    with tempfile.TemporaryDirectory() as made_up:
        subprocess.run(
            [sys.executable, "-m", "samestep", "climate", "synthesize", made_up], check=True, capture_output=True
        )
        for name, folder in FOLDERS.items():
            if not (data := DATA / folder if folder else Path(made_up)).is_dir():
                continue
            counter = flop_counter.FlopCounterMode(display=False, custom_mapping=FORMULAS)
            with stepping(f"{name}/small", data, "memory_format=as_built") as steps, counter:
                list(itertools.islice(steps, COUNTED_STEPS))
            with stepping(f"{name}/small", data) as steps:
                seconds_each(steps, WARM_UP_SECONDS)
                seconds = seconds_each(steps, TIMED_SECONDS)
            work = counter.get_total_flops() / COUNTED_STEPS
            rows.append([f"{name}/small", f"{work / 1e9:.1f}", f"{seconds * 1e3:.0f}", f"{work / seconds / peak:.0%}"])
    print_table(["Preset", "GFLOP a step", "ms a step", f"Share of {peak / 1e9:.0f} GFLOP/s"], rows)
