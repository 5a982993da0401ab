"""Ordinary PyTorch code that has broken other trainers: one small task for each case."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import samestep


class Case(samestep.Task):
    def loss(self, batch):
        inputs, tokens, targets = batch
        return F.mse_loss(self(inputs, tokens), targets)

    def forward(self, inputs, tokens):
        return self.net(inputs)


class Tied(Case):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(4, 4), nn.Linear(4, 4)
        self.head.weight = self.embedding.weight

    def forward(self, inputs, tokens):
        return self.head(self.embedding(tokens % 4) + inputs)


class NonContiguous(Case):
    def __init__(self):
        super().__init__()
        self.transposed = nn.Parameter(torch.randn(6, 4).t())
        self.register_buffer("expanded", torch.ones(1).expand(4), persistent=False)

    def forward(self, inputs, tokens):
        return (inputs @ self.transposed)[:, 1:5] * self.expanded


class Gaps(NonContiguous):
    def __init__(self):
        super().__init__()
        self.transposed = nn.Parameter(torch.randn(4, 12)[:, ::2])


class Lazy(Case):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.LazyLinear(6), nn.LazyBatchNorm1d(), nn.LazyLinear(4))


class Sparse(Case):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(40, 4, sparse=True)
        self.register_buffer("graph", torch.eye(4).to_sparse())

    def forward(self, inputs, tokens):
        return torch.sparse.mm(self.graph, self.embedding(tokens).t()).t()


class Normed(Case):
    def __init__(self):
        super().__init__()
        old, new = nn.utils, nn.utils.parametrizations
        wrappers = (old.weight_norm, old.spectral_norm, new.weight_norm, new.spectral_norm)
        self.net = nn.Sequential(*(wrap(nn.Linear(4, 4)) for wrap in wrappers))


class Rare(Case):
    def __init__(self):
        super().__init__()
        self.net, self.rare, self.never = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, inputs, tokens):
        return self.net(self.rare(inputs) if (tokens % 13 == 0).any() else inputs)


class Unfrozen(Case):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), nn.Linear(4, 4))
        self.net[0].requires_grad_(False).eval()

    def before_step(self):
        if self.step == 2:
            self.net[0].requires_grad_(True).train()


class Recomputed(Case):
    def __init__(self):
        super().__init__()
        self.first, self.net = nn.Linear(4, 4), nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 4))

    def forward(self, inputs, tokens):
        return checkpoint(self.net, self.first(inputs), use_reentrant=self.training)


class Reassigned(Case):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 4)
        self.register_buffer("centre", torch.zeros(4), persistent=False)
        self.register_buffer("cache", torch.zeros(1), persistent=False)
        self.register_buffer("last_token", torch.tensor(0))

    def forward(self, inputs, tokens):
        self.centre = 0.5 * self.centre + 0.5 * inputs.mean(0)
        self.cache = torch.zeros(len(inputs) + 1)
        self.last_token = tokens[-1]
        return self.net(inputs - self.centre)


class MixedTypes(Case):
    def __init__(self):
        super().__init__()
        self.single, self.wide, self.narrow = nn.Linear(4, 4), nn.Linear(4, 4).double(), nn.Linear(4, 4).bfloat16()
        self.phase = nn.Parameter(torch.randn(4, dtype=torch.complex64))

    def forward(self, inputs, tokens):
        return (self.narrow(self.wide(self.single(inputs).double()).bfloat16()).float() * self.phase).real


class Codebook(Case):
    """State that no gradient moves."""

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 4)
        self.register_buffer("counts", torch.zeros(40, dtype=torch.int64))
        self.register_buffer("queue", torch.zeros(10, 4))

    def loss(self, batch):
        inputs, tokens, targets = batch
        outputs = self.net(inputs + self.queue[0])
        self.log_histogram("tokens", tokens)
        if 7 in tokens:
            self.log_image("seven", outputs[None])
        sums = {"counts": tokens.bincount(minlength=40)}
        return {"loss": F.mse_loss(outputs, targets), "sums": sums, "gather": {"keys": outputs, "ids": tokens.tolist()}}

    def after_update(self, phase, sums, gather):
        assert sums["counts"].equal(torch.tensor(gather["ids"]).bincount(minlength=40))
        self.counts += sums["counts"]
        self.queue.copy_(gather["keys"])


CASES = {
    case.__name__: case
    for case in (
        Tied,
        NonContiguous,
        Gaps,
        Lazy,
        Sparse,
        Normed,
        Rare,
        Unfrozen,
        Recomputed,
        Reassigned,
        MixedTypes,
        Codebook,
    )
}


def data():
    generator = torch.Generator().manual_seed(0)
    return torch.utils.data.TensorDataset(
        torch.randn(40, 4, generator=generator), torch.arange(40), torch.randn(40, 4, generator=generator)
    )


def build(case: str):
    return samestep.Job(CASES[case](), train=data(), val=data())


@dataclass(frozen=True)
class Sample:
    features: torch.Tensor
    name: str
    note: None = None


def prepared(folder: Path):
    """Takes longer than the run's timeout to prepare its data, and must not do so twice at once."""
    if not (folder / "ready").exists():
        (folder / "preparing").mkdir(parents=True)
        time.sleep(float(os.environ["PREPARE_SECONDS"]))
        torch.rand(100)  # only the first process draws these
        (folder / "ready").touch()
    return build("Tied")
