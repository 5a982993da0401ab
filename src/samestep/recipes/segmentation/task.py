"""Training and scoring a segmentation network."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import samestep
from samestep.recipes.common.images import IMAGENET_MEAN, IMAGENET_STD
from samestep.recipes.segmentation import losses, scoring
from samestep.recipes.segmentation.masks import IGNORE
from samestep.recipes.segmentation.network import AutoDeepLab
from samestep.recipes.segmentation.overlays import overlay


@dataclass(frozen=True)
class Objective:
    criterion: Literal["ohem", "cross_entropy"] = "ohem"
    ohem_threshold: float = 0.7
    ohem_min_share: float = 1 / 16
    class_balance: float = 0.0
    dice_weight: float = 0.0
    drop_path_keep: float = 1.0


@dataclass(frozen=True)
class Scoring:
    classes: Sequence[str]
    unscored: Collection[int] = ()
    scales: Sequence[float] = (1.0,)
    flip: bool = True
    pictured: Collection[int] = ()
    """The validation samples whose overlays are logged."""


class Segment(samestep.Task):
    def __init__(self, net: AutoDeepLab, objective: Objective, scoring: Scoring, *, freeze_bn: bool = False) -> None:
        super().__init__()
        self.net = net
        self.objective = objective
        self.scoring = scoring
        self._frozen = [module for module in net.modules() if freeze_bn and isinstance(module, nn.BatchNorm2d)]
        for norm in self._frozen:
            norm.requires_grad_(False)
        self.train()

    def train(self, mode: bool = True) -> "Segment":
        super().train(mode)
        for norm in self._frozen:
            norm.eval()
        return self

    def normalize(self, images: Tensor, extents: Tensor | None = None) -> Tensor:
        """From uint8. Whatever lies beyond an image's extent (height, width) is padding, and becomes 0."""
        like = next(self.net.parameters())
        statistics = torch.tensor([IMAGENET_MEAN, IMAGENET_STD], dtype=like.dtype).mul_(255)
        mean, std = statistics.to(like.device, non_blocking=True)
        pixels = (images.movedim(1, -1).to(like.dtype, memory_format=torch.contiguous_format) - mean).div_(std)
        if extents is not None:
            rows, columns = (torch.arange(side, device=like.device) for side in images.shape[-2:])
            outside = (rows >= extents[:, :1])[:, :, None] | (columns >= extents[:, 1:])[:, None, :]
            pixels.masked_fill_(outside[..., None], 0)
        return pixels.movedim(-1, 1)

    def loss(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        objective, labels = self.objective, batch["label"].long()
        drop_rate = (1 - objective.drop_path_keep) * min(1, self.step / max(self.total_steps, 1))
        logits = self.net(self.normalize(batch["image"], batch.get("extent")), drop_rate)
        logits = scoring.at_least_float32(logits)
        each = losses.pixel_losses(logits, labels)
        result = {}
        if objective.criterion == "ohem":
            min_kept = int(labels.numel() * objective.ohem_min_share)
            chosen = losses.hard_pixels(each, labels, objective.ohem_threshold, min_kept)
        else:
            chosen = labels != IGNORE
            result["weight"] = chosen.count_nonzero()
        weights = losses.balanced(chosen, labels, objective.class_balance) if objective.class_balance else chosen
        result["loss"] = losses.mean_over(each, weights)
        if objective.dice_weight:
            result["dice"] = losses.dice_loss(logits, labels)
            result["loss"] = result["loss"] + objective.dice_weight * result["dice"]
        return result

    def probabilities(self, images: Tensor) -> Tensor:
        """For uint8 images of N×3×H×W."""
        return scoring.mean_probabilities(self.net, self.normalize(images), self.scoring.scales, self.scoring.flip)

    @torch.no_grad()
    def predict(self, batch: dict[str, Any] | Tensor) -> Tensor | list[Tensor]:
        """Each pixel's class, for a batch or for its images alone."""
        images = batch if isinstance(batch, Tensor) else batch["image"]
        classes = [self.probabilities(part).max(1).indices for part in _alike(images)]
        return classes[0] if isinstance(images, Tensor) else [part[0] for part in classes]

    def evaluate(self, batch: dict[str, Any]) -> dict[str, Any]:
        confusions, summed_losses, indices = [], [], iter(batch["index"].tolist())
        for images, labels in zip(_alike(batch["image"]), _alike(batch["label"]), strict=True):
            probabilities, labels = self.probabilities(images), labels.long()
            predicted = probabilities.max(1).indices
            confusions.append(scoring.confusion_matrix(predicted, labels, len(self.scoring.classes)))
            true = -F.nll_loss(probabilities, labels, ignore_index=IGNORE, reduction="none")
            summed_losses.append(-true.masked_fill_(labels == IGNORE, 1).clamp_(min=1e-30).log_().double().sum())
            for *parts, index in zip(images, predicted, labels, indices, strict=False):
                if index in self.scoring.pictured:
                    self.log_image(f"overlay-{index}", overlay(*parts))
        confusion = torch.stack(confusions).sum(0)
        loss = samestep.Mean(torch.stack(summed_losses).sum() / confusion.sum(), confusion.sum())
        return {"confusion": samestep.Sum(confusion), "loss": loss}

    def summarize(self, totals: dict[str, Any]) -> dict[str, float]:
        found = scoring.scores(totals["confusion"], self.scoring.classes, self.scoring.unscored)
        return {"miou": found.pop("miou"), "loss": totals["loss"], **found}


def _alike(values: Tensor | list[Tensor]) -> Iterator[Tensor]:
    """A batch whole, or one sample at a time where the sizes differ."""
    return iter([values]) if isinstance(values, Tensor) else (value[None] for value in values)
