"""How well frozen features tell classes apart. Both probes have a closed form, so they have no seed or rate."""

import math
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional

import samestep
from samestep.recipes.graph.parts import Evaluator

_TEMPERATURE = 0.07
_RIDGE = 0.1
_QUERIES_AT_ONCE = 1024


class Probe(Evaluator):
    """The accuracy of a nearest-neighbour vote (`knn`) and of a linear fit (`linear`), from references to queries."""

    def __init__(self, neighbours: PositiveInt = 20) -> None:
        super().__init__()
        self.neighbours = neighbours

    def forward(self, embedding: Tensor, label: Tensor, is_reference: Tensor) -> dict[str, samestep.Collect]:
        records = {"embeddings": embedding.flatten(1).float(), "labels": label, "is_reference": is_reference.bool()}
        return {name: samestep.Collect(values) for name, values in records.items()}

    def summarize(self, totals: dict[str, Any]) -> dict[str, float]:
        vectors, labels, known = totals["embeddings"].double(), totals["labels"], totals["is_reference"]
        if known.all() or not known.any() or not vectors.isfinite().all():
            return {"knn": math.nan, "linear": math.nan}
        # Standardised, so that an untrained network is not held back by the mere offset and scale of its features.
        deviation, mean = torch.std_mean(vectors[known], 0, correction=0)
        vectors = (vectors - mean) / deviation.where(deviation > 0, 1)
        arguments = vectors[known], labels[known], vectors[~known]
        guesses = {"knn": _neighbours_vote(*arguments, self.neighbours), "linear": _ridge_guess(*arguments)}
        return {name: float((guess == labels[~known]).double().mean()) for name, guess in guesses.items()}


def _neighbours_vote(references: Tensor, labels: Tensor, queries: Tensor, neighbours: int) -> Tensor:
    """Weighted by cosine similarity, as in Wu et al. (2018)."""
    references, guesses = functional.normalize(references), []
    for part in functional.normalize(queries).split(_QUERIES_AT_ONCE):
        similarities, nearest = (part @ references.T).topk(min(neighbours, len(references)))
        votes = part.new_zeros(len(part), int(labels.max()) + 1)
        guesses.append(votes.scatter_add_(1, labels[nearest], (similarities / _TEMPERATURE).exp()).argmax(1))
    return torch.cat(guesses)


def _ridge_guess(references: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    """Least squares on one-hot labels. The references' mean is 0, so each class's share is its intercept."""
    count, width = references.shape
    shares = labels.bincount() / count
    class_sums = references.new_zeros(len(shares), width).index_add_(0, labels, references)
    weights = torch.linalg.solve(references.T @ references / count + _RIDGE * torch.eye(width), class_sums.T / count)
    return torch.cat([(part @ weights + shares).argmax(1) for part in queries.split(_QUERIES_AT_ONCE)])
