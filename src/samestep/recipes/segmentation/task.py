"""Training and scoring a segmentation network."""

import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import samestep
from samestep.recipes.common.images import IMAGENET_MEAN, IMAGENET_STD
from samestep.recipes.common.review import Notes
from samestep.recipes.segmentation import losses, scoring
from samestep.recipes.segmentation.masks import IGNORE
from samestep.recipes.segmentation.network import AutoDeepLab
from samestep.recipes.segmentation.overlays import overlay
from samestep.recipes.segmentation.pyramid import Pyramid

_MOST_SHOWN, _SIDE_SHOWN = 8, 320


@dataclass(frozen=True)
class Objective:
    criterion: Literal["ohem", "cross_entropy"] = "ohem"
    ohem_threshold: float = 0.7
    ohem_min_share: float = 1 / 16
    class_balance: float = 0.0
    dice_weight: float = 0.0
    drop_path_keep: float = 1.0
    stride: int = 1


@dataclass(frozen=True)
class Scoring:
    classes: Sequence[str]
    unscored: Collection[int] = ()
    scales: Sequence[float] = (1.0,)
    flip: bool = True
    pictured: Collection[int] = ()
    """The validation samples whose overlays are logged."""


@dataclass(frozen=True)
class ImageResult:
    index: int
    file: str
    scores: dict[str, float]
    stride: int
    predicted: bytes
    """Every `stride`th pixel's class, compressed."""

    @property
    def accuracy(self) -> float:
        return self.scores["pixel_accuracy"]


class Segment(samestep.Task):
    def __init__(
        self,
        net: AutoDeepLab | Pyramid,
        objective: Objective,
        scoring: Scoring,
        *,
        freeze_bn: bool = False,
        notes: Notes | None = None,
    ) -> None:
        super().__init__()
        self.net = net
        self.objective = objective
        self.scoring = scoring
        self.notes = notes
        trained_before = net.backbone if isinstance(net, Pyramid) else net  # a new decoder has no statistics yet
        self._frozen = [
            module for module in trained_before.modules() if freeze_bn and isinstance(module, nn.BatchNorm2d)
        ]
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
        objective = self.objective
        labels = batch["label"][:, :: objective.stride, :: objective.stride].long()
        if self.notes is not None and self.notes.wants_batch:
            self.notes.wants_batch = False
            self.notes.batch = tuple(batch[key][:_MOST_SHOWN].cpu().clone() for key in ("image", "label"))
        drop_rate = (1 - objective.drop_path_keep) * min(1, self.step / max(self.total_steps, 1))
        logits = self.net(self.normalize(batch["image"], batch.get("extent")), drop_rate, objective.stride)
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
        confusions, summed_losses, results, indices = [], [], [], enumerate(batch["index"].tolist())
        for images, labels in zip(_alike(batch["image"]), _alike(batch["label"]), strict=True):
            probabilities, labels = self.probabilities(images), labels.long()
            predicted = probabilities.max(1).indices
            confusions.append(scoring.confusion_matrix(predicted, labels, len(self.scoring.classes)))
            true = -F.nll_loss(probabilities, labels, ignore_index=IGNORE, reduction="none")
            logs = true.masked_fill_(labels == IGNORE, 1).clamp_(min=1e-30).log_().double()
            summed_losses.append(-logs.sum())
            for image, own, truth, log, (place, index) in zip(images, predicted, labels, logs, indices, strict=False):
                if index in self.scoring.pictured:
                    self.log_image(f"overlay-{index}", overlay(image, own, truth))
                if self.notes is not None:
                    results.append(self._result(index, batch["file"][place], own, truth, -log.sum()))
        confusion = torch.stack(confusions).sum(0)
        loss = samestep.Mean(torch.stack(summed_losses).sum() / confusion.sum(), confusion.sum())
        return {"confusion": samestep.Sum(confusion), "loss": loss, "images": samestep.Collect(results)}

    def _result(self, index: int, file: str, predicted: Tensor, labels: Tensor, summed_loss: Tensor) -> ImageResult:
        confusion = scoring.confusion_matrix(predicted, labels, len(self.scoring.classes)).cpu()
        found = scoring.scores(confusion, self.scoring.classes, self.scoring.unscored)
        stride = -(-max(labels.shape) // _SIDE_SHOWN)
        small = zlib.compress(predicted[::stride, ::stride].byte().cpu().numpy().tobytes(), 1)
        return ImageResult(
            index, file, {"loss": float(summed_loss.detach().cpu() / confusion.sum())} | found, stride, small
        )

    def summarize(self, totals: dict[str, Any]) -> dict[str, float]:
        if self.notes is not None and totals.get("images"):
            self.notes.results = totals["confusion"].cpu(), totals["images"]
        found = scoring.scores(totals["confusion"], self.scoring.classes, self.scoring.unscored)
        return {"miou": found.pop("miou"), "loss": totals["loss"], **found}


def _alike(values: Tensor | list[Tensor]) -> Iterator[Tensor]:
    """A batch whole, or one sample at a time where the sizes differ."""
    return iter([values]) if isinstance(values, Tensor) else (value[None] for value in values)
