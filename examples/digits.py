"""Handwritten digits, which come with scikit-learn. `make demo` trains this."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset, random_split

import samestep


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class Classify(samestep.Task):
    def __init__(self, width: int) -> None:
        super().__init__()
        features = [block(1, width), block(width, width), nn.MaxPool2d(2), block(width, 2 * width)]
        self.net = nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * width, 10))

    def loss(self, batch):
        images, labels = batch
        return F.cross_entropy(self.net(images), labels)

    def evaluate(self, batch):
        images, labels = batch
        return {"accuracy": self.net(images).argmax(1) == labels}


def build(width: int = 32) -> samestep.Job:
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    train, val = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.8, 0.2])
    return samestep.Job(Classify(width), train=train, val=val)
