"""A small regression with dropout, for optimisers and schedules of every kind."""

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
