"""The classifier's loss, metrics and predictions."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import samestep
from samestep.recipes.classification.networks import Network

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Mixing:
    """The parameters of the Beta distributions of mixup and CutMix. With both on, a coin chooses for each batch."""

    mixup: float = 0.0
    cutmix: float = 0.0

    def __call__(self, images: Tensor) -> tuple[Tensor, float]:
        """Each image mixed with the one before it, and the share that is still its own."""
        if self.cutmix and (not self.mixup or random.random() < 0.5):
            return _cut(images, random.betavariate(self.cutmix, self.cutmix))
        if not self.mixup:
            return images, 1.0
        own = random.betavariate(self.mixup, self.mixup)
        return images.lerp(images.roll(1, 0), 1 - own), own


def _cut(images: Tensor, own: float) -> tuple[Tensor, float]:
    size = images.shape[-1]
    side = round(size * math.sqrt(1 - own))
    top, left = (random.randint(0, size - side) for _ in range(2))
    patch = (..., slice(top, top + side), slice(left, left + side))
    mixed = images.clone()
    mixed[patch] = images[patch].roll(1, 0)
    return mixed, 1 - (side / size) ** 2


def _store_head_once(task: "Classifier", state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for key in [key for key in state if key.startswith(f"{prefix}head.")]:
        del state[key]


def _expect_head_once(task: "Classifier", keys: Any) -> None:
    keys.missing_keys[:] = [key for key in keys.missing_keys if not key.startswith("head.")]


class Classifier(samestep.Task):
    """Takes N×H×W×3 uint8 images."""

    offset: Tensor
    scale: Tensor

    def __init__(
        self,
        network: Network,
        classes: Sequence[str],
        label_smoothing: float = 0.0,
        mixing: Mixing | None = None,
        fixed_statistics: bool = False,
    ) -> None:
        super().__init__()
        self.net = network.module
        self.head = network.head  # a second name, so that one pattern in optimizer.groups fits every network
        self.register_state_dict_post_hook(_store_head_once)
        self.register_load_state_dict_post_hook(_expect_head_once)
        self.classes = classes
        self.label_smoothing = label_smoothing
        self.mixing = mixing or Mixing()
        self.fixed_statistics = fixed_statistics
        self.register_buffer("offset", 255 * torch.tensor(network.mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("scale", 255 * torch.tensor(network.std).view(-1, 1, 1), persistent=False)
        self.eval()  # the trainer switches on what it trains, so frozen batch norms keep their statistics

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.fixed_statistics:
            for module in self.modules():
                if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
                    module.eval()
        return self

    def normalize(self, images: Tensor) -> Tensor:
        return images.permute(0, 3, 1, 2).to(self.scale.dtype).sub_(self.offset).div_(self.scale)

    def forward(self, images: Tensor) -> Tensor:
        return self.net(self.normalize(images))

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        images, labels = batch
        mixed, own = self.mixing(self.normalize(images))
        logits = self.net(mixed)
        loss, top1 = self._score(logits, labels)
        if own < 1:
            other_loss, other_top1 = self._score(logits, labels.roll(1))
            loss, top1 = own * loss + (1 - own) * other_loss, own * top1 + (1 - own) * other_top1
        return {"loss": loss, "top1": top1}

    def _score(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        loss = cross_entropy(logits, labels, label_smoothing=self.label_smoothing)
        return loss, (logits.argmax(1) == labels).float().mean()

    def evaluate(self, batch: Batch) -> dict[str, Any]:
        images, labels = batch
        logits = self(images)
        hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
        counts = [part.bincount(minlength=len(self.classes)) for part in (labels[hits[:, 0]], labels)]
        return {
            "loss": cross_entropy(logits, labels, reduction="none"),
            "top1": hits[:, 0],
            "top5": hits.any(1),
            "counts": samestep.Sum(torch.stack(counts)),
        }

    def summarize(self, totals: dict[str, Any]) -> dict[str, Any]:
        by_class = zip(self.classes, *totals.pop("counts").tolist(), strict=True)
        return totals | {f"top1/{name}": right / seen for name, right, seen in by_class if seen}

    def predict(self, batch: Batch | Tensor) -> Tensor:
        """Class probabilities, for a batch or for its images alone."""
        return self(batch if isinstance(batch, Tensor) else batch[0]).float().softmax(1)
