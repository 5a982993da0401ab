"""Tasks that give an image any number of labels, or numbers, in place of one class."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

import samestep
from samestep.kit import abridge
from samestep.recipes.classification import scores
from samestep.recipes.classification.task import Batch, Classifier, Results, rounded


class Labeller(Classifier):
    """Each label is a question of its own, and is given if its probability is over a half."""

    target = "labels"

    def _score(self, outputs: Tensor, truth: Tensor) -> dict[str, Tensor]:
        wanted = truth.to(torch.promote_types(outputs.dtype, torch.float32))
        wanted = wanted * (1 - self.label_smoothing) + self.label_smoothing / 2
        accuracy = ((outputs > 0) == truth).float().mean()
        return {"loss": binary_cross_entropy_with_logits(outputs, wanted), "accuracy": accuracy}

    def evaluate(self, batch: Batch) -> dict[str, Any]:
        outputs = _at_least_float32(self(batch[0]))
        losses = binary_cross_entropy_with_logits(outputs, batch[1].to(outputs.dtype), reduction="none").mean(1)
        return {"loss": losses} | Results.collect(batch, losses, self._answers(outputs))

    def summarize(self, totals: dict[str, Any]) -> dict[str, Any]:
        results = self._take_results(totals)
        return totals | scores.of_labels(results.answers, results.truth, self.classes)

    def _answers(self, outputs: Tensor) -> Tensor:
        return _at_least_float32(outputs).sigmoid()

    def record(self, answer: Tensor, threshold: float = 0.5) -> dict[str, Any]:
        each = {f"probability/{name}": rounded(p) for name, p in zip(self.classes, answer.tolist(), strict=True)}
        return {"labels": "|".join(self._names(answer > threshold))} | each

    def _names(self, chosen: Tensor) -> list[str]:
        return [self.classes[number] for number in chosen.nonzero().flatten().tolist()]

    def is_wrong(self, results: Results) -> Tensor:
        return ((results.answers > 0.5) != results.truth).any(1)

    def in_words(self, truth: Tensor) -> str:
        return abridge(self._names(truth)) or "(none)"

    def answer_in_words(self, results: Results, number: int) -> str:
        return self.in_words(results.answers[number] > 0.5)

    def as_row(self, results: Results, number: int) -> dict[str, Any]:
        return {"truth": "|".join(self._names(results.truth[number]))} | self.record(results.answers[number])


class Regressor(Classifier):
    """The network learns each number less its mean in training, over its standard deviation there."""

    target = "number"
    mean: Sequence[float]
    std: Sequence[float]

    def scaled_by(self, mean: Sequence[float], std: Sequence[float]) -> "Regressor":
        self.mean, self.std = mean, std
        return self

    def _errors(self, outputs: Tensor, truth: Tensor) -> Tensor:
        outputs = _at_least_float32(outputs)
        return outputs - ((truth - _beside(truth, self.mean)) / _beside(truth, self.std)).to(outputs.dtype)

    def _score(self, outputs: Tensor, truth: Tensor) -> dict[str, Tensor]:
        errors = self._errors(outputs, truth)
        return {"loss": errors.square().mean(), "mae": (errors.detach().abs() * _beside(errors, self.std)).mean()}

    def evaluate(self, batch: Batch) -> dict[str, Any]:
        outputs = self(batch[0])
        losses = self._errors(outputs, batch[1]).square().mean(1)
        return {"loss": losses} | Results.collect(batch, losses, self._answers(outputs))

    def summarize(self, totals: dict[str, Any]) -> dict[str, Any]:
        results = self._take_results(totals)
        return totals | scores.of_numbers(results.answers, results.truth, self.classes)

    def _answers(self, outputs: Tensor) -> Tensor:
        outputs = outputs.double()
        return outputs * outputs.new_tensor(self.std) + outputs.new_tensor(self.mean)

    @torch.no_grad()
    def scale_head(self) -> None:
        """For export: the bare network then gives the numbers in their own units."""
        for head in self.head if isinstance(self.head, nn.ModuleList) else [self.head]:
            last: Any = [layer for layer in head.modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1]
            if last.bias is None:
                raise samestep.InputError("This network's head has no bias, so it cannot be given the numbers' mean.")
            last.weight.movedim(0, -1).mul_(last.bias.new_tensor(self.std))
            last.bias.copy_(self._answers(last.bias))

    def record(self, answer: Tensor) -> dict[str, Any]:
        return {
            f"value/{name}": float(f"{value:.9g}") for name, value in zip(self.classes, answer.tolist(), strict=True)
        }

    def is_wrong(self, results: Results) -> Tensor:
        return results.losses != 0

    def in_words(self, truth: Tensor) -> str:
        return abridge(f"{value:.5g}" for value in truth.tolist())

    def answer_in_words(self, results: Results, number: int) -> str:
        return self.in_words(results.answers[number])

    def as_row(self, results: Results, number: int) -> dict[str, Any]:
        truth = zip(self.classes, results.truth[number].tolist(), strict=True)
        return {f"truth/{name}": value for name, value in truth} | self.record(results.answers[number])


def _beside(like: Tensor, numbers: Sequence[float]) -> Tensor:
    """`new_tensor` would wait for a GPU."""
    return torch.tensor(numbers, dtype=like.dtype).to(like.device, non_blocking=True)


def _at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
