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
from samestep.recipes.classification import scores
from samestep.recipes.classification.networks import Network
from samestep.recipes.common.review import Notes

Batch = tuple[Any, ...]
"""Images and their truth, and perhaps the index and the file of each."""

_MOST_SHOWN = 16
_MOST_CLASSES_FOR_AUROC = 100  # it needs every probability of every image, on every process


@dataclass(frozen=True)
class Results:
    """Of each image in an evaluation."""

    indices: Sequence[int]
    files: Sequence[str]
    truth: Tensor
    losses: Tensor
    answers: Tensor

    @staticmethod
    def collect(batch: Batch, losses: Tensor, answers: Tensor) -> dict[str, samestep.Collect]:
        origins = batch[2] if len(batch) > 2 else [(0, "")] * len(losses)
        return dict(zip(_COLLECTED, map(samestep.Collect, (origins, batch[1], losses, answers)), strict=True))

    @classmethod
    def take_from(cls, totals: dict[str, Any]) -> "Results":
        origins, *tensors = map(totals.pop, _COLLECTED)
        indices, files = zip(*origins, strict=True)
        return cls(indices, files, *tensors)


_COLLECTED = ("origins", "truth", "losses", "answers")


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
    height, width = images.shape[-2:]
    down, across = (round(side * math.sqrt(1 - own)) for side in (height, width))
    top, left = random.randint(0, height - down), random.randint(0, width - across)
    patch = (..., slice(top, top + down), slice(left, left + across))
    mixed = images.clone()
    mixed[patch] = images[patch].roll(1, 0)
    return mixed, 1 - (down / height) * (across / width)


def _store_head_once(task: "Classifier", state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for key in [key for key in state if key.startswith(f"{prefix}head.")]:
        del state[key]


def _expect_head_once(task: "Classifier", keys: Any) -> None:
    keys.missing_keys[:] = [key for key in keys.missing_keys if not key.startswith("head.")]


class Classifier(samestep.Task):
    """Takes N×H×W×3 uint8 images."""

    target = "class"
    offset: Tensor
    scale: Tensor

    def __init__(
        self,
        network: Network,
        classes: Sequence[str],
        label_smoothing: float = 0.0,
        mixing: Mixing | None = None,
        fixed_statistics: bool = False,
        notes: Notes | None = None,
        all_scores: bool = False,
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
        self.notes, self.all_scores = notes, all_scores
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
        images, truth = batch[:2]
        mixed, own = self.mixing(self.normalize(images))
        if self.notes is not None and self.notes.wants_batch:
            shown = (mixed[:_MOST_SHOWN] * self.scale + self.offset).round().clamp(0, 255).byte().movedim(1, -1)
            self.notes.wants_batch, self.notes.batch = False, (shown.cpu(), truth[:_MOST_SHOWN].cpu())
        outputs = self.net(mixed)
        found = self._score(outputs, truth)
        if own < 1:
            others = self._score(outputs, truth.roll(1, 0))
            found = {name: own * value + (1 - own) * others[name] for name, value in found.items()}
        return found

    def _score(self, outputs: Tensor, truth: Tensor) -> dict[str, Tensor]:
        loss = cross_entropy(outputs, truth, label_smoothing=self.label_smoothing)
        return {"loss": loss, "top1": (outputs.argmax(1) == truth).float().mean()}

    def evaluate(self, batch: Batch) -> dict[str, Any]:
        images, labels = batch[:2]
        logits = self(images)
        ranking = logits.topk(min(5, logits.shape[1])).indices
        hits, losses = ranking == labels[:, None], cross_entropy(logits, labels, reduction="none")
        counts = [part.bincount(minlength=len(self.classes)) for part in (labels[hits[:, 0]], labels)]
        found = {"loss": losses, "top1": hits[:, 0], "top5": hits.any(1), "counts": samestep.Sum(torch.stack(counts))}
        if self.notes is None:
            return found
        # The likeliest class and its probability, and then those of all classes if AUROC is to be had.
        probabilities, best = self._answers(logits), ranking[:, :1]
        answers = [best.float(), probabilities.gather(1, best), *[probabilities] * self._gives_auroc]
        return found | Results.collect(batch, losses, torch.cat(answers, 1))

    @property
    def _gives_auroc(self) -> bool:
        return self.all_scores and len(self.classes) <= _MOST_CLASSES_FOR_AUROC

    def summarize(self, totals: dict[str, Any]) -> dict[str, Any]:
        by_class = zip(self.classes, *totals.pop("counts").tolist(), strict=True)
        if self.notes is not None:
            results = self._take_results(totals)
            if self.all_scores:
                probabilities = results.answers[:, 2:] if self._gives_auroc else None
                totals |= scores.of_classes(results.answers[:, 0].long(), results.truth, probabilities)
        return totals | {f"top1/{name}": right / seen for name, right, seen in by_class if seen}

    def _take_results(self, totals: dict[str, Any]) -> Results:
        results = Results.take_from(totals)
        if self.notes is not None:
            self.notes.results = results
        return results

    def predict(self, batch: Batch | Tensor) -> Tensor:
        """Probabilities or numbers, for a batch or for its images alone."""
        return self._answers(self(batch if isinstance(batch, Tensor) else batch[0]))

    def _answers(self, outputs: Tensor) -> Tensor:
        return outputs.float().softmax(1)

    def is_wrong(self, results: Results) -> Tensor:
        return results.answers[:, 0] != results.truth

    def in_words(self, truth: Tensor) -> str:
        return self.classes[int(truth)]

    def answer_in_words(self, results: Results, number: int) -> str:
        label, probability = results.answers[number, :2]
        return f"{self.in_words(label)} ({probability:.0%})"

    def as_row(self, results: Results, number: int) -> dict[str, Any]:
        label, probability = results.answers[number, :2]
        truth = self.in_words(results.truth[number])
        return {"truth": truth, "class": self.in_words(label), "probability": rounded(float(probability))}


def rounded(probability: float) -> float:
    return float(f"{probability:.6g}")
