"""classification/small beside a plain DDP script that does the same work, in alternating runs.

python benchmarks/classification.py PHOTOS [--steps 30] [--rounds 3] [--nproc 2]
"""

import argparse
import contextlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from ruamel.yaml import YAML

from samestep.recipes.common.downloads import from_hub

LOG_EVERY = 5
COLUMNS = {
    "Training samples/s": "{:.1f}",
    "Wall seconds": "{:.1f}",
    "CPU seconds": "{:.1f}",
    "Peak memory, MB": "{:.0f}",
}


def memory_mb(root: psutil.Process) -> float:
    """Of all the job's processes. PSS counts a page that they share only once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.rss)
    return total / 2**20


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(command: list[str], out: Path, config: Path) -> list[float]:
    """One value for each column. The rate leaves out start-up, the first steps and evaluation; the rest do not."""
    start, cpu_start, peak = time.perf_counter(), cpu_seconds(), 0.0
    with tempfile.TemporaryFile("w+") as output:
        job = subprocess.Popen([sys.executable, "-m", *command], stdout=output, stderr=subprocess.STDOUT)
        root = psutil.Process(job.pid)
        while job.returncode is None:
            peak = max(peak, memory_mb(root))
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(0.5)
        if job.returncode:
            output.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{output.read()}")
    wall, cpu = time.perf_counter() - start, cpu_seconds() - cpu_start
    events = map(json.loads, (out / "events.jsonl").read_text().splitlines())
    first, *_, last = (event for event in events if event["event"] == "speed")
    samples = (last["step"] - first["step"]) * YAML().load(config)["batch_size"]
    return [samples / (last["time"] - first["time"]), wall, cpu, peak]


def one_round(data: Path, steps: int, nproc: int) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as scratch:
        ours, plain = Path(scratch, "ours"), Path(scratch, "plain")
        config = ours / "config.yaml"  # the plain script takes its settings from the run before it
        settings = [f"options.data={data}", f"steps={steps}", f"log.every={LOG_EVERY}"]
        train = ["samestep", "train", "classification/small", *settings, f"--out={ours}", f"--nproc={nproc}"]
        torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={nproc}"]
        script = [str(Path(__file__).with_name("classification_plain.py")), str(config), str(plain)]
        return {"samestep": measure(train, ours, config), "plain DDP": measure([*torchrun, *script], plain, config)}


def print_table(rounds: list[dict[str, list[float]]]) -> None:
    print(f"| | {' | '.join(COLUMNS)} |\n|---|{'---:|' * len(COLUMNS)}")
    medians = []
    for name in rounds[0]:
        columns = list(zip(*(results[name] for results in rounds), strict=True))
        medians.append([statistics.median(values) for values in columns])
        cells = [
            f"{form} ({form}–{form})".format(median, min(values), max(values))
            for form, median, values in zip(COLUMNS.values(), medians[-1], columns, strict=True)
        ]
        print(f"| {name} | {' | '.join(cells)} |")
    print(f"| ratio | {' | '.join(f'{ours / plain:.2f}' for ours, plain in zip(*medians, strict=True))} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train/ and val/")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--nproc", type=int, default=2, choices=(1, 2))
    arguments = parser.parse_args()
    if arguments.steps < 2 * LOG_EVERY or arguments.rounds < 1:
        parser.error(f"a rate needs at least one round of {2 * LOG_EVERY} steps")
    from_hub("timm/resnet18.a1_in1k", None)  # so that neither side is timed on the network
    os.environ |= {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    print_table([one_round(arguments.data, arguments.steps, arguments.nproc) for _ in range(arguments.rounds)])
    print(
        f"\nMedian (range) of {arguments.rounds} alternating run(s) of {arguments.steps} steps and one evaluation, "
        f"on {arguments.nproc} process(es); {os.cpu_count()} cores, PyTorch {torch.__version__}."
    )


if __name__ == "__main__":
    main()
