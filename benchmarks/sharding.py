"""Memory for each rank in every sharding mode: 101 million parameters, AdamW, three steps and a save."""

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
        self.report.write_text(json.dumps([self.starting, memory_mb("VmHWM") - self.bare]))


def build(report: Path) -> samestep.Job:
    return samestep.Job(Deep(report), list(torch.randn(16, WIDTH)))


def measure(sharding: str, processes: int) -> list[object]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        settings = {"recipe": f"{Path(__file__).resolve()}:build", "options": {"report": scratch}, "sharding": sharding}
        settings |= {"steps": 3, "batch_size": 4, "micro_batch_size": 1, "device": "cpu", "workers": 0}
        saving = (
            {} if sharding == "none" else {"checkpoint": {"every": 2, "keep": 1}}
        )  # a save in the background is a copy
        (folder / "config.yaml").write_text(json.dumps(settings | saving))
        command = ["train", folder / "config.yaml", "--out", folder / "run", "--nproc", str(processes)]
        # glibc would keep freed blocks of this size, and hide what is really in use.
        environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "1000000"}
        subprocess.run(
            [sys.executable, "-m", "samestep", *command], check=True, stdout=subprocess.DEVNULL, env=environment
        )
        peaks = [json.loads(path.read_text()) for path in folder.glob("rank-*.json")]
    return [sharding, processes, *(f"{max(column):.0f}" for column in zip(*peaks, strict=True))]


if __name__ == "__main__":
    cases = [("none", 1), ("none", 2), *((sharding, n) for sharding in ("optimizer", "full") for n in (2, 4))]
    print_table(
        ["`sharding`", "Processes", "While starting (MB)", "While training (MB)"], [measure(*case) for case in cases]
    )
