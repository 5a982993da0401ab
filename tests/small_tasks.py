"""Tasks that train in the test's own process, in a few milliseconds."""

import torch
from torch import nn

import samestep
from harness import Run
from tasks import ordinary


class Plain(ordinary.Case):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))


def trainer(task, folder, train=True, **config):
    job = samestep.Job(task, ordinary.data() if train else None, ordinary.data())
    return samestep.Trainer(job, {"steps": 20, "batch_size": 8, "workers": 0, **config}, out=folder)


DATA = torch.randn(64, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


class Fit(samestep.Task):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).double()

    def loss(self, batch):
        return (self.net(batch) - batch).square().mean()


def train(tmp_path, task, job=None, **config):
    base = {"batch_size": 4, "workers": 0, "log": {"every": 1}, "optimizer": {"name": "sgd", "lr": 0.1}}
    samestep.Trainer(samestep.Job(task, DATA, **job or {}), base | config, tmp_path).fit()
    return Run(tmp_path)
