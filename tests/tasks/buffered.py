"""Modules with the buffers and caches that real models keep. A sample is a sequence of 3 to 10 vectors."""

import math

import torch
from torch import nn
from torch.ao import quantization

import samestep


class Filled(nn.Module):
    """A table that is filled as far as a plain attribute says."""

    def __init__(self, rows=16, persistent=False):
        super().__init__()
        self.filled = 0
        self.register_buffer("table", torch.zeros(rows, 4), persistent=persistent)

    def forward(self, x):
        if (length := x.shape[1]) > self.filled:
            self.table[:length], self.filled = torch.arange(length * 4.0).view(-1, 4).cos(), length
        return x * self.table[:length].clone()


class Grown(nn.Module):
    """A table that is made anew for a longer sequence."""

    def __init__(self, first=None, persistent=False):
        super().__init__()
        self.register_buffer("table", first, persistent=persistent)

    def forward(self, x):
        if self.table is None or len(self.table) < x.shape[1]:
            self.table = torch.arange(x.shape[1] * 4.0).view(-1, 4).cos()
        return x * self.table[: x.shape[1]]


class Registered(nn.Module):
    """As the older Llama code has it: the buffer is registered in a pass, with its length beside it."""

    length = 0

    def forward(self, x):
        if x.shape[1] != self.length:
            self.length = x.shape[1]
            self.register_buffer("table", torch.arange(self.length * 4.0).view(-1, 4).cos(), persistent=False)
        return x * self.table


class KeyedOutside(nn.Module):
    """The length is kept by the module around the one that has the table."""

    def __init__(self):
        super().__init__()
        self.inner, self.filled = nn.Module(), 0
        self.inner.register_buffer("table", torch.zeros(16, 4), persistent=False)

    def forward(self, x):
        if (length := x.shape[1]) > self.filled:
            self.inner.table[:length], self.filled = torch.arange(length * 4.0).view(-1, 4).cos(), length
        return x * self.inner.table[:length].clone()


class FilledWhereNan(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.full((16, 4), math.nan))

    def forward(self, x):
        rows = self.table[: x.shape[1]]
        rows.copy_(torch.where(rows.isnan(), torch.arange(rows.numel()).view(-1, 4).cos(), rows))
        return x * rows.clone()


class Constant(nn.Module):
    def __init__(self, value, use):
        super().__init__()
        self.use = use
        self.register_buffer("value", value)

    def forward(self, x):
        return self.use(x, self.value)


def through_graph(x, graph):
    return (graph @ x.reshape(-1, 4).T).T.reshape(x.shape)


def masked(x, mask):
    return x * mask.isfinite()


class Count(nn.Module):
    """A large statistic, which every micro-batch moves a part of."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(40_000))

    def forward(self, x):
        self.seen[x.shape[1]] += x.detach().abs().mean()
        return x * (1 + self.seen.sum()).reciprocal()


def quantised():
    net = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 4), quantization.DeQuantStub())
    net.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(net)


RING = torch.eye(4).roll(1, 0)
WITH_A_PLAIN_EQUAL = {
    "filled": Filled,
    "filled_large": lambda: Filled(rows=10_000),
    "filled_persistent": lambda: Filled(persistent=True),
    "grown": lambda: Grown(torch.zeros(0, 4)),
    "grown_from_none": Grown,
    "grown_persistent": lambda: Grown(persistent=True),
    "registered": Registered,
    "keyed_outside": KeyedOutside,
    "filled_where_nan": FilledWhereNan,
    "nan": lambda: Constant(torch.tensor([1, math.nan, -math.inf, 0]), masked),
    "expanded": lambda: Constant(torch.tensor(2.0).expand(4), torch.mul),
    "complex": lambda: Constant(torch.tensor([1j, 1, 2, 1 + 1j]), lambda x, value: (x * value).imag),
    "coo": lambda: Constant(RING.to_sparse(), through_graph),
    "csr": lambda: Constant(RING.to_sparse_csr(), through_graph),
}
LAYERS = WITH_A_PLAIN_EQUAL | {"large_statistic": Count, "quantised": quantised}


class Task(samestep.Task):
    def __init__(self, layer):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 4), layer, nn.Linear(4, 4))

    def loss(self, x):
        return (self.net(x) - x).square().mean()


SETTINGS = {"steps": 5, "batch_size": 4, "micro_batch_size": 1, "workers": 0, "threads": 1, "device": "cpu"}
SETTINGS |= {"optimizer": {"name": "sgd", "lr": 0.1}, "log": {"every": 1}}
BITWISE = SETTINGS | {"bitwise": True, "ema": {"decay": 0.5}, "eval": {"every": 2, "batch_size": 1}}


def build(name):
    torch.manual_seed(0)
    data = [torch.randn(3 + n % 8, 4) for n in range(20)]
    return samestep.Job(Task(LAYERS[name]()), data, [torch.randn(n, 4) for n in (12, 4, 14)])
