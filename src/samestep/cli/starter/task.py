"""A task to start from: it learns which of three spirals a point lies on.

samestep train config.yaml --out runs/first --nproc 2
"""

import math
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import samestep


def spirals(count: int) -> TensorDataset:
    """Put your own data set here: anything with __len__ and __getitem__."""
    labels, radius = torch.randint(3, (count,)), torch.rand(count) + 0.1
    angle = 2 * math.pi * labels / 3 + 4 * radius + 0.2 * torch.randn(count)
    return TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], 1), labels)


class Classify(samestep.Task):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 3)
        )

    def loss(self, batch: list[Tensor]) -> Tensor:
        points, labels = batch
        return cross_entropy(self.net(points), labels)

    def evaluate(self, batch: list[Tensor]) -> dict[str, Tensor]:
        """One value for each sample. samestep averages them over the validation set."""
        points, labels = batch
        logits = self.net(points)
        return {"loss": cross_entropy(logits, labels, reduction="none"), "accuracy": logits.argmax(1) == labels}

    def predict(self, batch: list[Tensor]) -> dict[str, Tensor]:
        """For `samestep predict`."""
        probability, spiral = self.net(batch[0]).softmax(1).max(1)
        return {"spiral": spiral, "probability": probability}

    def read_input(self, path: Path) -> tuple[Tensor]:
        """A file for `samestep predict` holds a point, such as `0.3 -0.5`."""
        x, y = map(float, path.read_text().split())
        return (torch.tensor([x, y]),)


def build(width: int = 64) -> samestep.Job:
    """The config's `options` are this function's arguments. The generators are seeded before it is called."""
    return samestep.Job(Classify(width), train=spirals(2048), val=spirals(512))
