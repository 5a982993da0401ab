"""The engine's own cost: time per step on a tiny network, beside a bare DataLoader loop."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator

import torch
from measuring import print_table, quiet, spread
from torch import nn
from torch.nn import functional as F

import samestep

DATA = torch.utils.data.TensorDataset(torch.randn(8192, 32), torch.randint(4, (8192,)))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, ROUNDS = 300, 15


class Classify(samestep.Task):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))

    def loss(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return F.cross_entropy(self.net(batch[0]), batch[1])


def bare_steps() -> Iterator[None]:
    task = Classify().to(DEVICE)
    optimizer = torch.optim.AdamW(task.parameters())
    loader = torch.utils.data.DataLoader(DATA, 32, shuffle=True, drop_last=True)
    for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
        optimizer.zero_grad()
        task.loss([tensor.to(DEVICE) for tensor in batch]).backward()
        optimizer.step()
        yield


if __name__ == "__main__":
    quiet()
    with tempfile.TemporaryDirectory() as folder:
        config = {"steps": STEPS * ROUNDS + 1, "batch_size": 32, "workers": 0}
        loops = {
            "bare loop": bare_steps(),
            "samestep": samestep.Trainer(samestep.Job(Classify(), DATA), config, folder).steps(),
        }
        times: dict[str, list[float]] = {name: [] for name in loops}
        for name in [*loops] * ROUNDS:
            started = time.perf_counter()
            for _ in itertools.islice(loops[name], STEPS):
                pass
            times[name].append((time.perf_counter() - started) / STEPS * 1e6)
        next(loops["samestep"])
    bare = statistics.median(times["bare loop"][1:])
    rows = [[name, spread(own[1:], 0), f"{statistics.median(own[1:]) / bare:.2f}"] for name, own in times.items()]
    print_table([f"On the {DEVICE.upper()}", "Microseconds a step", "Ratio"], rows)
