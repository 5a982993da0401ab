"""A frozen base with a small adapter. The base comes from the build, from `initialize` and from `init_from`."""

import os

import torch
from torch import nn

import samestep


class Adapted(samestep.Task):
    def __init__(self, dropout=0.2):
        super().__init__()
        self.built, self.initialized, self.loaded, self.thawed, self.teacher, self.tied = (
            nn.Linear(32, 32).requires_grad_(False) for _ in range(6)
        )
        self.tied.weight = self.built.weight
        self.adapter = nn.Sequential(nn.Dropout(dropout), nn.Linear(32, 2), nn.BatchNorm1d(2), nn.Linear(2, 32))
        self.register_buffer("scale", torch.rand(32))
        self.register_buffer("table", torch.rand(600, 32), persistent=False)

    def forward(self, x):
        x = self.loaded(self.initialized(self.built(x * self.scale + self.table[7]).tanh()))
        return self.tied(self.thawed(x + self.adapter(x))) + self.teacher(x)

    def loss(self, batch):
        return (self(batch) - batch).square().mean()

    def predict(self, batch):
        return {"first": self(batch)[:, 0]}

    def before_step(self):
        self.thawed.weight.requires_grad_(self.step in (3, 4))

    def after_update(self, phase, sums, gather):
        if self.step >= 1:
            self.teacher.weight.data.lerp_(self.thawed.weight, 0.1)
        if self.step == 2:
            self.teacher.bias.data = self.teacher.bias + 1


def samples(count):
    return torch.randn(count, 32, generator=torch.Generator().manual_seed(count))


def build(dropout: float = 0.2):
    task = Adapted(dropout)
    task.built.bias += float(os.environ.get("OTHER_BASE", 0))
    return samestep.Job(task, samples(40), samples(9), initialize=task.initialized.reset_parameters)
