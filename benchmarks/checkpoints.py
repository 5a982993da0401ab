"""What a save costs a run, beside torch.save, and with many checkpoints kept; and a resume, far into a huge data set.

Usage: checkpoints.py [saving] [keeping] [resuming]
"""

import os
import statistics
import sys
import tempfile
import threading
import time
import tracemalloc
from pathlib import Path

import torch
from measuring import events, forget_peak_memory, memory_mb, print_table, quiet, spread, warn_of_null_gpu

import samestep
from samestep.checkpoint import encoding, store, tensor_file

ROUNDS = 7


class Wide(samestep.Task):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(depth)))

    def loss(self, batch: torch.Tensor) -> torch.Tensor:
        return self.net(batch).square().mean()


class Endless(torch.utils.data.Dataset):
    def __init__(self, length: int, width: int) -> None:
        self.length, self.width = length, width

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.full((self.width,), index / self.length)


def timed(function) -> float:
    started = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def saving(folder: Path) -> None:
    """A step that saves, less a step that does not. 25 million parameters with AdamW make 300 MB."""
    task = Wide(1000, 25)
    config = {"steps": 10**6, "batch_size": 2, "threads": 1, "workers": 0, "checkpoint": {"every": 3, "keep": 1}}
    steps = samestep.Trainer(samestep.Job(task, Endless(100, 1000)), config, out=folder / "run").steps()
    state = {name: [p.detach().clone() for p in task.parameters()] for name in ("weights", "mean", "square")}
    ours, plain, growth = [], [], []
    for _ in range(ROUNDS):
        next(steps)
        forget_peak_memory()
        ordinary = timed(lambda: next(steps))
        usual_peak = memory_mb("VmHWM")
        ours.append(timed(lambda: next(steps)) - ordinary)
        for thread in (thread for thread in threading.enumerate() if thread.name == "samestep-save"):
            thread.join()
        growth.append(memory_mb("VmHWM") - usual_peak)
        (folder / "plain.pt").unlink(missing_ok=True)
        plain.append(timed(lambda: torch.save(state, folder / "plain.pt")))
    steps.close()
    size = events(folder / "run", "save")[0]["bytes"] / 1e6
    ratio = statistics.median(ours) / statistics.median(plain)
    rows = [
        ["samestep", spread(ours), f"{ratio:.2f}", f"{max(growth):.0f}"],
        ["torch.save, not flushed", spread(plain), 1, "-"],
    ]
    print_table([f"Saving {size:.0f} MB", "Training is held up (s)", "Ratio", "More memory (MB)"], rows)


def keeping(folder: Path) -> None:
    """Whole runs of a tiny network that save at every step, and prune nothing."""

    def fit(count: int, settings: dict[str, int], name: str) -> float:
        config = {"steps": count, "batch_size": 2, "threads": 1, "workers": 0, "checkpoint": {"every": 1, **settings}}
        seconds = timed(samestep.Trainer(samestep.Job(Wide(4, 1), Endless(100, 4)), config, out=folder / name).fit)
        assert len(list((folder / name / "checkpoints").iterdir())) == count
        return seconds

    fit(10, {"keep": 10}, "warm-up")
    rows = []
    for key, value in (("keep", 10**6), ("keep_every", 1)):
        rounds = [[fit(count, {key: value}, f"{key}-{count}-{n}") for count in (100, 1000)] for n in range(5)]
        rows.append([key, *map(spread, zip(*rounds, strict=True)), spread([many / few for few, many in rounds], 1)])
    print_table(["Kept by", "100 checkpoints (s)", "1,000 checkpoints (s)", "Ratio"], rows)


def trainer_at(step: int, length: int, folder: Path) -> samestep.Trainer:
    """A real run of ten steps, whose checkpoint and log are then moved on to `step`."""

    def trainer() -> samestep.Trainer:
        config = {"steps": 2 * 10**6, "batch_size": 64, "threads": 1, "workers": 0}
        return samestep.Trainer(samestep.Job(Wide(32, 2), Endless(length, 32)), config, out=folder)

    trainer().fit(stop_at=10)
    checkpoints = store.CheckpointStore(folder / "checkpoints")
    parts = {path.name: tensor_file.read_file(path).decode() for path in checkpoints.path(10).glob("*.safetensors")}
    parts[store.STATE]["progress"].update(step=step, logged_step=step)
    checkpoints.save(
        step, {name: tensor_file.file_chunks(encoding.encode(p)) for name, p in parts.items()}, keep_forever=False
    )
    line = (folder / "metrics.jsonl").read_text()
    (folder / "metrics.jsonl").write_text("".join(line.replace(": 10,", f": {n},", 1) for n in range(10, step + 1, 10)))
    os.sync()  # or the resume's first flush would also write out the log that was just made up
    return trainer()


def resuming(folder: Path) -> None:
    """From calling `steps()` to the end of the first step."""
    cases = [(10, 10**6), (10, 10**8), (10**6, 10**8)]
    seconds: dict[tuple[int, int], list[float]] = {case: [] for case in cases}
    peaks = {}
    for number in range(2 * ROUNDS + 1):
        for step, length in cases:
            steps = trainer_at(step, length, folder / f"{number}-{step}-{length}").steps()
            if number == 0:
                tracemalloc.start()
                assert next(steps) == step + 1
                peaks[step, length] = tracemalloc.get_traced_memory()[1]
                tracemalloc.stop()
            else:
                seconds[step, length].append(1000 * timed(steps.__next__))
            steps.close()
    rows = [
        [f"{step:,}", f"{length:,}", spread(seconds[step, length], 1), f"{peaks[step, length] / 1e6:.2f}"]
        for step, length in cases
    ]
    print_table(
        ["Resuming at step", "Samples", "To the end of the first step (ms)", "Python and NumPy peak (MB)"], rows
    )


if __name__ == "__main__":
    quiet()
    warn_of_null_gpu()
    with tempfile.TemporaryDirectory() as scratch:
        for measure in (saving, keeping, resuming):
            if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
                measure(Path(scratch))
