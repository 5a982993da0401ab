"""A token model in float64, with blocks to shard, tied and scalar weights, and a loss weighted by tokens."""

import torch
from torch import nn
from torch.nn import functional as F

import samestep


class Blocks(samestep.Task):
    def __init__(self, routing, width):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, width), nn.Linear(width, 11)
        self.head.weight = self.embedding.weight
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.utils.parametrizations.spectral_norm(nn.Linear(width, width)),
                nn.BatchNorm1d(width),
                nn.Tanh(),
                nn.Dropout(0.1),
            )
            for _ in range(2)
        )
        self.temperature, self.gain = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.ones(1))
        self.routing = routing

    def loss(self, batch):
        tokens, targets = batch
        hidden = self.embedding(tokens.flatten())
        for block in [self.blocks[int(tokens[0, 0]) % 2]] if self.routing else self.blocks:
            hidden = hidden + block(hidden) * self.gain
        losses = F.cross_entropy(self.head(hidden) / self.temperature, targets.flatten(), reduction="sum")
        valid = (targets >= 0).sum()
        return {"loss": losses / valid, "weight": valid}


def data(length):
    generator = torch.Generator().manual_seed(length)
    tokens = torch.randint(11, (length, 4), generator=generator)
    ignored = (torch.rand(length, 4, generator=generator) < 0.3) | (torch.rand(length, 1, generator=generator) < 0.4)
    return torch.utils.data.TensorDataset(tokens, tokens.roll(1, 1).masked_fill(ignored, -100))


def build(routing: bool = False, double: bool = True, width: int = 5):
    return samestep.Job(Blocks(routing, width).to(torch.float64 if double else torch.float32), data(50), data(13))


class Normalised(samestep.Task):
    """Nothing random, so that it can be compared with one larger micro-batch."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv1d(1, 3, 1),
            nn.BatchNorm1d(3),
            nn.Tanh(),
            nn.Flatten(),
            nn.BatchNorm1d(12, momentum=None),
            nn.Linear(12, 4),
        )

    def loss(self, batch):
        tokens, targets = batch
        valid = targets >= 0
        errors = (self.net(tokens[:, None].double()) - targets).square() * valid
        return {"loss": errors.sum() / (valid.sum() + 1e-30), "weight": valid.sum() + 1e-30}


def normalised():
    return samestep.Job(Normalised().double(), data(50), data(13))
