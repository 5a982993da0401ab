"""A small regression with dropout, for optimisers and schedules of every kind."""

import collections
import importlib

import torch
from torch import nn

import samestep


class Regress(samestep.Task):
    def __init__(self, dropout=0.0, dtype=torch.float32):
        super().__init__()
        layers = [nn.Linear(6, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 2)]
        self.net = nn.Sequential(*layers).to(dtype)

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])


def samples(count, dtype=torch.float32):
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(count), dtype=dtype)
    return torch.utils.data.TensorDataset(inputs, torch.stack([inputs[:, 0] * inputs[:, 1], inputs[:, 2].sin()], 1))


def split(module):
    return [[p for p in module.parameters() if (p.dim() == 2) == is_matrix] for is_matrix in (True, False)]


def muon(module):
    matrices, rest = split(module)
    return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(rest, lr=0.01)]


def from_package(package, name, *arguments, **options):
    def make(module):
        return getattr(importlib.import_module(package), name)(module.parameters(), *arguments, **options)

    return make


class Moments:
    def __init__(self, like):
        self.mean, self.history = torch.zeros_like(like), collections.deque(maxlen=2)


class Tally:
    def __init__(self):
        self._count = 0

    def add(self):
        self._count += 1
        return self._count

    def state_dict(self):
        return {"count": self._count}

    def load_state_dict(self, state):
        self._count = state["count"]


class Odd(torch.optim.Optimizer):
    """Keeps its state in every way that PyTorch's own `state_dict` and `load_state_dict` lose or spoil."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr, "calls": 0})
        self.inner = torch.optim.Adam(self.param_groups[0]["params"], lr=0.01)
        self.tally, self.generator, self.by_id, self.flat = Tally(), torch.Generator().manual_seed(1), {}, None

    def step(self):
        (group,), count = self.param_groups, self.tally.add()
        group["calls"] += 1
        group["lr"] *= 0.9
        self.inner.step()
        if self.flat is None:
            self.flat = torch.zeros(len(group["params"]))
        for number, p in enumerate(group["params"]):
            if not (state := self.state[p]):
                codes = torch.zeros(p.shape, dtype=torch.int8)
                state.update(
                    moments=Moments(p), nested=[[codes], ("text", p.shape)], slot=self.flat[number : number + 1]
                )
            moments, ((codes,), (text, shape)) = state["moments"], state["nested"]
            assert codes.dtype == torch.int8 and text == "text" and type(shape) is torch.Size
            codes += p.grad.sign().to(torch.int8)
            moments.history.append(p.grad)  # not a copy
            moments.mean.lerp_(moments.history[0], 0.5)
            state["slot"] += 0.01
            self.by_id[id(p)] = self.by_id.get(id(p), 1.0) * 0.9
            noise = torch.rand(shape, generator=self.generator) * self.by_id[id(p)] * self.flat.sum()
            p.data -= group["lr"] * (moments.mean + 0.01 * codes + noise) / (group["calls"] + count)


OPTIMIZERS = {
    "muon": muon,
    "soap": from_package("pytorch_optimizer", "SOAP", lr=0.01, precondition_frequency=2),
    "shampoo": from_package("pytorch_optimizer", "Shampoo", lr=0.01, momentum=0.9, matrix_eps=1e-2),
    "scalable_shampoo": from_package("pytorch_optimizer", "ScalableShampoo", lr=0.01, start_preconditioning_step=2),
    "lion": from_package("pytorch_optimizer", "Lion", lr=0.01),
    "prodigy": from_package("pytorch_optimizer", "Prodigy", d0=1e-3),
    "schedule_free": from_package("schedulefree", "AdamWScheduleFree", lr=0.01, warmup_steps=2),
    "8bit": from_package("bitsandbytes.optim", "AdamW8bit", lr=0.01, min_8bit_size=64),
    "sam": from_package("pytorch_optimizer", "SAM", torch.optim.AdamW, lr=0.01),
    "lbfgs": from_package("torch.optim", "LBFGS", lr=0.5, max_iter=3, history_size=4),
    "adagrad": from_package("torch.optim", "Adagrad", lr=0.05),
    "odd": lambda module: Odd(module.parameters()),
}
WITH_CLOSURE = ("sam", "lbfgs")


class Several(samestep.Task):
    """One network and phase for each optimiser, so that one run tries them all."""

    def __init__(self, names, dropout, dtype):
        super().__init__()
        self.nets = nn.ModuleDict({name: Regress(dropout, dtype) for name in names})

    def phases(self):
        return [samestep.Phase(name, net, net.loss, optimizer=OPTIMIZERS[name]) for name, net in self.nets.items()]


def several(names: list[str], dropout: float = 0.2, dtype: str = "float32"):
    dtype = getattr(torch, dtype)
    return samestep.Job(Several(names, dropout, dtype), samples(40, dtype), samples(9, dtype))


def build(optimizer: str | None = None):
    return samestep.Job(Regress(0.2), samples(40), samples(9), optimizer=OPTIMIZERS.get(optimizer))
