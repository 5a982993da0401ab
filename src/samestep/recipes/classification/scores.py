"""The usual scores of classes, labels and numbers, over a whole data set. A mean over classes counts each alike."""

from collections.abc import Sequence

import torch
from torch import Tensor


def _ranking_scores(scores: Tensor, truth: Tensor) -> tuple[float, float]:
    """The area under the ROC curve and the average precision of one label. Equal scores make one step."""
    scores, order = scores.sort(descending=True)
    ends = scores.unique_consecutive(return_counts=True)[1].cumsum(0)
    hits = truth[order].cumsum(0)[ends - 1].double()
    recall, false_alarms = (torch.cat([hits.new_zeros(1), part / part[-1]]) for part in (hits, ends - hits))
    return float(torch.trapezoid(recall, false_alarms)), float((recall.diff() * hits / ends).sum())


def _mean(values: Sequence[float] | Tensor) -> float:
    """Of those that are defined."""
    return float(torch.as_tensor(values, dtype=torch.float64).nanmean())


def of_classes(predicted: Tensor, truth: Tensor, probabilities: Tensor | None) -> dict[str, float]:
    size = int(max(predicted.max(), truth.max())) + 1
    right, seen, said = (
        part.bincount(minlength=size).double() for part in (truth[predicted == truth], truth, predicted)
    )
    found = {"balanced_accuracy": _mean(right / seen), "f1": _mean(2 * right / (seen + said))}
    if probabilities is not None:
        found["auroc"] = _mean([_ranking_scores(probabilities[:, n], truth == n)[0] for n in truth.unique().tolist()])
    return found


def of_labels(probabilities: Tensor, truth: Tensor, names: Sequence[str]) -> dict[str, float]:
    """A label that no image has is left out of `map` and `auroc`."""
    said = probabilities > 0.5
    ranked = {
        name: _ranking_scores(probabilities[:, n], truth[:, n]) for n, name in enumerate(names) if truth[:, n].any()
    }
    return {
        "map": _mean([precision for _, precision in ranked.values()]),
        "auroc": _mean([area for area, _ in ranked.values()]),
        "f1": _mean(2 * (said & truth).sum(0).double() / (said.sum(0) + truth.sum(0))),
        "accuracy": float((said == truth).double().mean()),
        **{f"ap/{name}": precision for name, (_, precision) in ranked.items()},
    }


def of_numbers(predicted: Tensor, truth: Tensor, names: Sequence[str]) -> dict[str, float]:
    errors = predicted.double() - truth
    squared, spread = errors.square().mean(0), truth.var(0, correction=0)
    each = {
        "mae": errors.abs().mean(0),
        "rmse": squared.sqrt(),
        "r2": 1 - squared / spread.where(spread > 0, torch.nan),
    }
    found = {score: _mean(values) for score, values in each.items()}
    for score in ("mae", "r2") if len(names) > 1 else ():
        found |= {f"{score}/{name}": value for name, value in zip(names, each[score].tolist(), strict=True)}
    return found
