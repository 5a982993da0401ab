"""How long the replicas' comparison holds training up, beside the rest of a save. Two processes, 100 MB of weights."""

import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
from checkpoints import Endless, Wide
from measuring import events, print_table, spread

import samestep
from samestep.parallel import replicas

ROUNDS = 7


class Waiting(Wide):
    def before_step(self) -> None:
        """Or the next save would be charged for the writing of this one."""
        for thread in (thread for thread in threading.enumerate() if thread.name == "samestep-save"):
            thread.join()


def build(report: Path) -> samestep.Job:
    check = replicas.check_replicas

    def timed(task: torch.nn.Module, parallelism, step: int) -> None:
        parallelism.world.barrier()
        started = time.perf_counter()
        check(task, parallelism, step)
        if parallelism.world.is_first:
            with report.open("a") as file:
                print(time.perf_counter() - started, file=file)

    replicas.check_replicas = timed
    return samestep.Job(Waiting(1000, 25), Endless(100, 1000))


def measure(optimizer: dict[str, object]) -> list[object]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        settings = {"recipe": f"{Path(__file__).resolve()}:build", "options": {"report": str(folder / "seconds")}}
        settings |= {"steps": ROUNDS + 2, "batch_size": 2, "micro_batch_size": 1, "threads": 1, "workers": 0}
        settings |= {"optimizer": optimizer, "checkpoint": {"every": 1, "keep": 1}}
        (folder / "config.yaml").write_text(json.dumps(settings))
        command = ["train", folder / "config.yaml", "--out", folder / "run", "--nproc", "2"]
        subprocess.run([sys.executable, "-m", "samestep", *command], check=True, stdout=subprocess.DEVNULL)
        # The first round warms up, and the last save is not in the background.
        comparing = list(map(float, (folder / "seconds").read_text().split()))[1:-1]
        saves = events(folder / "run", "save")[1:-1]
    saving = [save["held_seconds"] for save in saves]
    ratios = [a / b for a, b in zip(comparing, saving, strict=True)]
    size = statistics.median(save["bytes"] for save in saves) / 1e6
    return [f"{optimizer['name']}, {size:.0f} MB", spread(comparing), spread(saving), spread(ratios, 2)]


if __name__ == "__main__":
    rows = [measure({"name": "adamw"}), measure({"name": "sgd", "momentum": 0})]
    print_table(["Checkpoint", "Comparison (s)", "The save's copy (s)", "Ratio"], rows)
