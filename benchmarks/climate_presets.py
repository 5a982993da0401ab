"""The climate presets through the real command, on synthetic data.

python benchmarks/climate_presets.py [small] [full]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from samestep.recipes.climate.synthetic import write_set


def train(name: str, preset: str, data: Path, *arguments: str) -> None:
    out = data.with_name(f"{data.name}-run")
    command = [sys.executable, "-m", "samestep", "train", preset, f"options.data={data}", "device=cpu", "threads=1"]
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen([*command, *arguments, "--out", out], stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)  # counts the ranks too
        if status:
            output.seek(0)
            sys.exit(output.read())
    summary = json.loads((out / "summary.json").read_text())
    cost = f"{usage.ru_utime + usage.ru_stime:.0f} s | {usage.ru_maxrss / 2**20:.1f} GiB"
    print(f"| {name} | {summary['step']} | {summary['val']['iou']:.3f} | {cost} |", flush=True)


def main(parts: list[str]) -> None:
    print("| Run | Steps | Validation IoU | CPU time | Largest process |\n|---|---:|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as scratch:
        if "small" in parts:
            for data_seed, seed in enumerate((333, 1, 2, 3, 4)):
                data = Path(scratch) / f"small-{seed}"
                write_set(data, {"train": 256, "validation": 32}, (64, 96), data_seed)
                name = f"`climate/small`, seed {seed}, data seed {data_seed}"
                train(name, "climate/small", data, f"seed={seed}", "--nproc", "2")
        if "full" in parts:
            data = Path(scratch) / "full"
            write_set(data, {"train": 1, "validation": 1}, (768, 1152))
            train("`climate`, batch 1, 768×1152", "climate", data, "batch_size=1", "steps=1", "--nproc", "1")


if __name__ == "__main__":
    main(sys.argv[1:] or ["small", "full"])
