"""What `evaluate` returns for one batch, turned into totals that can be joined in any grouping."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.data.batches import on_cpu
from samestep.engine.side_results import join_records
from samestep.errors import InputError
from samestep.results import Collect, Mean, Sum, SumOfLosses


@dataclass
class MeanTotal:
    weighted_sum: Tensor
    weight: Tensor

    def join(self, later: "MeanTotal") -> "MeanTotal":
        return MeanTotal(self.weighted_sum + later.weighted_sum, self.weight + later.weight)

    def value(self) -> float:
        return float(self.weighted_sum / self.weight)


@dataclass
class SumOfMeansTotal:
    of_sums: MeanTotal
    parts: list[MeanTotal]
    is_weighted: bool

    def join(self, later: "SumOfMeansTotal") -> "SumOfMeansTotal":
        parts = [a.join(b) for a, b in zip(self.parts, later.parts, strict=True)]
        return SumOfMeansTotal(self.of_sums.join(later.of_sums), parts, self.is_weighted or later.is_weighted)

    def value(self) -> float:
        """Without weights the two are equal but for their rounding, which stored runs have of the second."""
        return sum(part.value() for part in self.parts) if self.is_weighted else self.of_sums.value()


@dataclass
class SumTotal:
    total: Tensor

    def join(self, later: "SumTotal") -> "SumTotal":
        if self.total.shape != later.total.shape:
            raise InputError(
                f"A Sum has the shape {tuple(self.total.shape)} in one batch and {tuple(later.total.shape)} in "
                "another. Sum over the batch before returning it, or use Collect."
            )
        return SumTotal(self.total + later.total)

    def value(self) -> Tensor:
        return self.total


@dataclass
class CollectTotal:
    pieces: list[Any]

    def join(self, later: "CollectTotal") -> "CollectTotal":
        return CollectTotal(self.pieces + later.pieces)

    def value(self) -> Any:
        return join_records(self.pieces)


def _numbers(value: Any, name: str) -> Tensor:
    try:
        return value.detach() if isinstance(value, Tensor) else torch.as_tensor(np.asarray(value))
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"evaluate returned a {type(value).__name__} as '{name}', which cannot be averaged. "
            "Return numbers, or wrap it in samestep.Collect."
        ) from None


def _mean(value: Tensor, weight: Tensor, name: str) -> MeanTotal:
    value, weight = value.double(), weight.to(value.device, torch.float64)
    if value.numel() == 1:
        value = value.reshape(())
    elif weight.numel() != 1 and weight.shape != value.shape:
        raise InputError(
            f"The Mean '{name}' has values of shape {tuple(value.shape)} and weights of {tuple(weight.shape)}."
        )
    value, weight = torch.broadcast_tensors(value, weight)
    return MeanTotal(torch.where(weight == 0, 0.0, value * weight).sum(), weight.sum())


def make_total(name: str, result: Any, samples: int) -> Any:
    if isinstance(result, SumOfLosses):
        of_sums, *parts = (make_total(name, part, samples) for part in (result.detach(), *result.parts))
        return SumOfMeansTotal(of_sums, parts, any(isinstance(part, Mean) for part in result.parts))
    if isinstance(result, Collect):
        records = result.records
        if isinstance(records, Mapping | str):
            raise InputError(
                f"The Collect '{name}' takes a tensor or a list. Return one Collect for each of its parts."
            )
        return CollectTotal([on_cpu(records if isinstance(records, Tensor) else list(records))])
    if isinstance(result, Sum):
        value = _numbers(result.value, name)
        wide = torch.complex128 if value.is_complex() else torch.float64 if value.is_floating_point() else torch.int64
        return SumTotal(value.to(wide, copy=True))
    if isinstance(result, Mean):
        return _mean(_numbers(result.value, name), _numbers(result.weight, name), name)
    value = _numbers(result, name)
    if value.dim() > 0 and len(value) != samples:
        raise InputError(
            f"evaluate returned '{name}' with the shape {tuple(value.shape)} for a batch of {samples} samples. "
            "Return one value a sample, or say how to combine it with samestep.Mean, Sum or Collect."
        )
    # A scalar is the batch's mean; several values for one sample are averaged.
    total = value.double().reshape(samples, -1).mean(1).sum() if value.dim() else value.double() * samples
    return MeanTotal(total, torch.tensor(float(samples), dtype=torch.float64))


def join_totals(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    joined = dict(earlier)
    for name, total in later.items():
        if name in joined and type(total) is not type(joined[name]):
            raise InputError(f"evaluate returned '{name}' as different kinds of result for different batches.")
        joined[name] = joined[name].join(total) if name in joined else total
    return joined


def as_numbers(summary: Any) -> dict[str, float | int]:
    if not isinstance(summary, Mapping):
        raise InputError(f"summarize must return a dict of numbers, not {type(summary).__name__}.")
    numbers = {}
    for name, value in summary.items():
        if name in ("step", "split", "samples", "samples_seen"):
            raise InputError(f"The evaluation has a result '{name}', a name that the log uses itself. Rename it.")
        if isinstance(value, Tensor | np.ndarray | np.generic) and np.prod(value.shape) == 1:
            value = value.item()
        if not isinstance(value, int | float):
            raise InputError(
                f"The evaluation result '{name}' is no single number, so it cannot be logged. "
                "Give the task a method summarize(self, totals) that turns it into numbers."
            )
        numbers[str(name)] = int(value) if isinstance(value, int) else value
    return numbers
