"""A user's own parts for graphs: mostly plain PyTorch, and small."""

import torch
from torch import nn
from torch.nn.functional import softplus

import samestep
from samestep.recipes.graph.parts import Evaluator, Part


class Pairs(torch.utils.data.Dataset):
    def __init__(self, training: bool, size: int = 24, jitter: float = 0.0, counted: bool = False):
        generator = torch.Generator().manual_seed(int(training))
        self.x = torch.randn(size if training else 7, 4, generator=generator)
        self.jitter, self.counted = jitter if training else 0.0, counted

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index]
        sample = {"x": x + self.jitter * torch.randn(4), "y": x.flip(0).tanh(), "name": f"sample {index}"}
        return sample | ({"counters": {"odd": index % 2, "files": f"file {index // 3}"}} if self.counted else {})


def mlp(width: int = 6, outputs: int = 4, norm: bool = False, dropout: float = 0.0):
    middle = nn.BatchNorm1d(width) if norm else nn.Identity()
    return nn.Sequential(nn.Linear(4, width), middle, nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, outputs))


class Headed(nn.Module):
    def __init__(self, body: nn.Module):
        super().__init__()
        self.body, self.head = body, nn.Linear(4, 4)

    def forward(self, x, times=1.0):
        return self.head(self.body(x)) * times

    def both(self, x):
        return self.body(x), self(x)


class Centred(Part):
    """Subtracts a running mean that no gradient moves."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        self.add_sums(total=x.sum(0), count=len(x))
        self.log_value("size", x.abs().mean())
        return x - self.mean

    def after_update(self, sums, gather):
        self.mean.lerp_(sums["total"] / sums["count"], 0.5)
        self.log_value("seen", sums["count"])
        self.log_histogram("mean", self.mean)


def centred_mlp():
    return nn.Sequential(Centred(), mlp(norm=True, dropout=0.2))


def fooling(fake, network):
    return softplus(-network(fake)).mean()


class Telling(nn.Module):
    def __init__(self, critic: nn.Module, penalty: float = 0.0):
        super().__init__()
        self.critic, self.penalty = critic, penalty

    def forward(self, real, fake):
        real = real.detach().requires_grad_(self.penalty > 0)
        logits = self.critic(real)
        loss = softplus(-logits).mean() + softplus(self.critic(fake)).mean()
        if self.penalty:
            (slope,) = torch.autograd.grad(logits.sum(), real, create_graph=True)
            loss = loss + self.penalty * slope.square().mean()
        return {"loss": loss, "real": logits.mean()}


class Worst(Evaluator):
    def __init__(self):
        super().__init__()
        self.unsaved = nn.Linear(1, 1)

    def forward(self, fake, y):
        return {"errors": samestep.Collect((fake - y).abs().amax(1))}

    def summarize(self, totals):
        return {"worst": totals["errors"].max()}


def as_picture(x):
    return x.reshape(-1, 1, 2, 2).sigmoid()
