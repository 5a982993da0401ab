"""Tasks whose data has a sample that is far too large, and one that gives NaN in the layer `root`."""

import io
import os
import tarfile
from pathlib import Path

import faults
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import samestep

LENGTH, SCALED, SPOILT = 96, 17, 61


def sample(index):
    """Its last number is a switch, which `Root` takes the root of."""
    inputs = torch.randn(7, generator=torch.Generator().manual_seed(index))
    inputs[:6] *= 1000 if index == SCALED else float(os.environ.get("DATA_SCALE", 1))
    inputs[6] = float(os.environ.get("SWITCH", -1)) if index == SPOILT else 1
    return inputs


class Points(torch.utils.data.Dataset):
    def __init__(self):
        self.files = [f"/data/{index}.bin" for index in range(LENGTH)]

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        if index in faults.numbers("UNREADABLE"):
            raise FileNotFoundError(2, "No such file", self.files[index])
        return sample(index) + F.pad(0.01 * torch.randn(6), (0, 1))


class Batched(Points):
    def __getitems__(self, indices):
        return torch.stack([self[index] for index in indices])


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(sample, range(LENGTH))


class Root(nn.Module):
    def forward(self, hidden, switch):
        return ((hidden.square() + 1) * switch).sqrt()


class Net(nn.Module):
    def __init__(self, outputs, dropout=0.2, norm=False):
        super().__init__()
        self.first, self.root, self.last = nn.Linear(6, 8), Root(), nn.Linear(8, outputs)
        self.dropout, self.norm = nn.Dropout(dropout), nn.BatchNorm1d(8) if norm else nn.Identity()

    def forward(self, inputs):
        return self.last(self.dropout(self.root(self.norm(self.first(inputs[:, :6])), inputs[:, 6:])))


class Regression(samestep.Task):
    def __init__(self, **options):
        super().__init__()
        self.net = Net(1, **options)

    def loss(self, batch):
        faults.happen("loss", self.step)
        return self.net(batch).square().mean()


class Gan(samestep.Task):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 6))
        self.net = Net(1)

    def phases(self):
        return [samestep.Phase("generator", self.generator, self.fool), samestep.Phase("critic", self.net, self.tell)]

    def fool(self, batch):
        fake = F.pad(self.generator(torch.randn(len(batch), 4)), (0, 1), value=1)
        return {"loss": (self.net(fake) - 1).square().mean(), "outputs": {"fake": fake}}

    def tell(self, batch, outputs):
        return ((self.net(batch) - 1).square() + self.net(outputs["fake"]).square()).mean()


class Contrast(samestep.Task):
    def __init__(self):
        super().__init__()
        self.net, self.other = Net(4), nn.Linear(6, 4)

    def phases(self):
        return [samestep.Phase("contrast", self, self.contrast, encode=self.encode)]

    def encode(self, batch):
        return {"left": self.net(batch), "right": self.other(batch[:, :6].tanh())}

    def contrast(self, encoded):
        logits, targets = encoded["left"] @ encoded["right"].T, torch.arange(len(encoded["left"]))
        return F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)


def write_shards(folder):
    for first in range(0, LENGTH, 32):
        with tarfile.open(Path(folder, f"part-{first // 32}.tar"), "w") as archive:
            for index in range(first, first + 32):
                member, content = tarfile.TarInfo(f"{index:04d}.bin"), sample(index).numpy().tobytes()
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def decode(record):
    return torch.from_numpy(np.frombuffer(record["bin"], np.float32).copy())


def build(kind: str = "plain", data: str = "", dropout: float = 0.2, norm: bool = False, source: str = "Points"):
    task = Regression(dropout=dropout, norm=norm) if kind == "plain" else {"gan": Gan, "whole": Contrast}[kind]()
    train = samestep.Shards(f"{data}/part-*.tar", transform=decode) if data else globals()[source]()
    collate = (lambda batch: torch.stack(list(batch))) if source == "Batched" else None
    return samestep.Job(task, train, [sample(index) for index in range(100, 120)], collate)
