"""Memory for each rank in every sharding mode: 101 million parameters, AdamW, two steps and a save."""

import atexit
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from measuring import forget_peak_memory, memory_mb, print_table

import samestep

WIDTH, DEPTH = 2048, 24


class Deep(samestep.Task):
    def __init__(self, report: Path) -> None:
        super().__init__()
        self.report, self.bare = report / f"rank-{os.environ.get('RANK', 0)}.json", memory_mb("VmRSS")
        self.net = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH)))

    def loss(self, batch: torch.Tensor) -> torch.Tensor:
        return self.net(batch).square().mean()

    def before_step(self) -> None:
        if self.step == 0:
            self.starting = memory_mb("VmHWM") - self.bare
            forget_peak_memory()
            atexit.register(self.write_report)

    def write_report(self) -> None:
        self.report.write_text(json.dumps([self.starting, memory_mb("VmHWM") - self.bare]))


def build(report: Path) -> samestep.Job:
    return samestep.Job(Deep(report), list(torch.randn(16, WIDTH)))


def measure(sharding: str, processes: int) -> list[object]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        settings = {"recipe": f"{Path(__file__).resolve()}:build", "options": {"report": scratch}, "sharding": sharding}
        settings |= {"steps": 2, "batch_size": 4, "micro_batch_size": 1, "device": "cpu", "workers": 0}
        (folder / "config.yaml").write_text(json.dumps(settings))
        command = ["train", folder / "config.yaml", "--out", folder / "run", "--nproc", str(processes)]
        subprocess.run([sys.executable, "-m", "samestep", *command], check=True, stdout=subprocess.DEVNULL)
        peaks = [json.loads(path.read_text()) for path in folder.glob("rank-*.json")]
    return [sharding, processes, *(f"{max(column):.0f}" for column in zip(*peaks, strict=True))]


if __name__ == "__main__":
    # One process holds everything, whatever the mode.
    cases = [("full", 1), *((sharding, n) for sharding in ("optimizer", "full") for n in (2, 4))]
    print_table(
        ["`sharding`", "Processes", "While starting (MB)", "Training and saving (MB)"],
        [measure(*case) for case in cases],
    )
