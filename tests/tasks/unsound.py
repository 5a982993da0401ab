"""A task with one of the mistakes that break the promises."""

import os
from pathlib import Path

import numpy as np
import torch
from torch import nn

import samestep


class Files(torch.utils.data.Dataset):
    def __init__(self, folder, mistake):
        names = os.listdir(folder)  # noqa: PTH208
        if mistake != "unsorted":
            names = list(set(names)) if mistake == "set" else sorted(names)
        self.values = [float(Path(folder, name).read_text()) for name in names]
        self.rng = np.random.default_rng(0) if mistake == "generator" else np.random
        self.offset = np.random.default_rng().random() if mistake == "unseeded" else 0

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return torch.tensor([self.values[index] + self.offset + self.rng.normal()])


class Fit(samestep.Task):
    def __init__(self, mistake):
        super().__init__()
        self.net, self.mistake, self.temperature = nn.Linear(1, 1), mistake, 1.0

    def before_step(self):
        if self.mistake == "state":
            self.temperature *= 0.9

    def loss(self, batch):
        return (self.net(batch) * self.temperature - batch).square().mean()


def build(data: Path, mistake: str):
    return samestep.Job(Fit(mistake), Files(data, mistake))
