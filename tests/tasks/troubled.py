"""A task with a late phase, a frozen part and an unused one. TROUBLE in the environment names what goes wrong."""

import os

import torch
from torch import nn

import samestep


def trouble(name):
    return os.environ.get("TROUBLE") == name


class Troubled(samestep.Task):
    def __init__(self, late):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 4))
        self.net.unused = nn.Identity()
        self.net.unused.scale = nn.Parameter(torch.ones(5))
        self.teacher, self.head = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1)
        self.late, self.calls = late, 0

    def phases(self):
        return [
            samestep.Phase("early", self.net, self.imitate),
            samestep.Phase("late", self.head, self.score, after=self.late, every=7),
        ]

    def before_step(self):
        self.calls += 1
        if trouble("bit") and self.step == 5 and os.environ["RANK"] == "1":
            weight = self.net[3].weight.data
            getattr(weight, "_local_tensor", weight).view(torch.int32)[1, 3] ^= 1 << 12

    def imitate(self, batch):
        if trouble("breakpoint") and self.step == 1 and self.training:
            breakpoint()
        return (self.net(batch) - self.teacher(batch)).square().mean() * (self.calls if trouble("state") else 1)

    def score(self, batch):
        if trouble("late") and self.training:
            raise KeyError("a fault in the late phase")
        return self.head(batch).square().mean() * (torch.nan if trouble("nan") else 1)

    def evaluate(self, batch):
        if trouble("evaluate"):
            raise KeyError("a fault in evaluate")
        return {"loss": (self.net(batch) - self.teacher(batch)).square().mean(1), "rows": samestep.Collect(batch)}

    def summarize(self, totals):
        return {"loss": totals["loss"], "last": totals["rows"][39 if trouble("few") else -1].sum()}

    def get_extra_state(self):
        return {"version": 1}

    def set_extra_state(self, state):
        if trouble("resume") and getattr(build, "calls", 0) > 1:
            raise KeyError("a fault in the resume")


def build(late: int = 50_000):
    build.calls = getattr(build, "calls", 0) + 1
    return samestep.Job(Troubled(late), torch.randn(96, 4), torch.randn(40, 4))
