"""A network with enough convolutions to be made channels-last, and things that could show it."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

import samestep
from samestep.data.order import DataOrder

DATA = torch.randn(16, 4, 6, 6, generator=torch.Generator().manual_seed(0))
SETTINGS = {"steps": 4, "batch_size": 4, "micro_batch_size": 2, "workers": 0, "threads": 1, "device": "cpu"}
SETTINGS |= {"optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.9}, "log": {"every": 1}}
BITWISE = SETTINGS | {"bitwise": True, "ema": {"decay": 0.5}}


class Deep(samestep.Task):
    def __init__(self, penalty=lambda task, y: 0, layer=None, hook=lambda task: None):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(*[nn.Conv2d(4, 4, 3, padding=1) for _ in range(6)], layer or nn.Identity())
        self.penalty, self.hook = penalty, hook

    def before_step(self):
        self.hook(self)

    def loss(self, x):
        y = self.net(x)
        return {"loss": (y - x).square().mean() + self.penalty(self, y), "last": self.net[0].weight.stride(1) == 1}


class ViewOnOneProcess(Deep):
    """Only the last micro-batch of the second step takes the branch."""

    def loss(self, x):
        if self.step == 1 and torch.equal(x, DATA[DataOrder(16, [2, 2], seed=0).micro_batch(1, 1)]):
            self.net(x).view(len(x), -1)
        return super().loss(x)


def flat(task, y):
    return y.view(len(y), -1)[:, :9].mean()


def circular(task):
    task.net[2].padding_mode = "circular" if task.step else "zeros"


TASKS = {
    "plain": Deep,
    "dropout": lambda: Deep(layer=nn.Dropout(0.3)),
    "dropout_in_place": lambda: Deep(layer=nn.Dropout(0.3, inplace=True)),
    "channel_dropout": lambda: Deep(layer=nn.Dropout2d(0.3)),
    "functional_dropout": lambda: Deep(lambda task, y: F.dropout(y, 0.3).mean()),
    "noise": lambda: Deep(lambda task, y: (y * torch.randn_like(y)).mean()),
    "view": lambda: Deep(flat),
    "vector": lambda: Deep(lambda task, y: parameters_to_vector(task.parameters()).norm()),
    "strided": lambda: Deep(lambda task, y: y.as_strided((9,), (1,)).sum()),
    "late_view": lambda: Deep(lambda task, y: flat(task, y) if task.step == 1 else 0),
    "view_after_the_resume": lambda: Deep(lambda task, y: flat(task, y) if task.step == 3 else 0),
    "view_on_one_process": ViewOnOneProcess,
    "view_in_a_hook": lambda: Deep(hook=lambda task: task.net[0].weight.data.view(-1)[:9].mul_(0.5)),
    "changed_padding": lambda: Deep(hook=circular),
}


def build(name):
    return samestep.Job(TASKS[name](), DATA)
