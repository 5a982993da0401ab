"""A task over files named by numbers, which shows which samples were used."""

from pathlib import Path

import torch

import samestep


class Numbered(samestep.Task):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.register_buffer("uses", torch.zeros(100, dtype=torch.int64))

    def loss(self, batch):
        return {"loss": (self.weight - batch).square().mean(), "sums": {"uses": batch.bincount(minlength=100)}}

    def after_update(self, phase, sums, gather):
        self.uses += sums["uses"]

    def evaluate(self, batch):
        return {"total": samestep.Sum(batch.sum())}


def build(data: Path, val_data: Path, words: list[str] = ()):
    train, val = (sorted(int(path.name) for path in folder.iterdir()) for folder in (data, val_data))
    return samestep.Job(Numbered(), train, val, metadata={"words": words})
