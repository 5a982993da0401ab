"""Adaptive accumulation: gradients are added up over steps until their direction has begun to settle."""

from typing import Any

import torch
from torch import Tensor, nn

from samestep.optim.settings import AccumulationSettings

Gradients = list[tuple[nn.Parameter, Tensor]]


class Accumulator:
    """Every process has the same gradients, and so comes to the same decision."""

    def __init__(self, parameters: dict[str, nn.Parameter], settings: AccumulationSettings) -> None:
        self._parameters = parameters
        self._names = {parameter: name for name, parameter in parameters.items()}
        self._settings = settings
        self._sums: dict[str, Tensor] = {}
        self._angles: dict[str, float | None] = {}
        """The latest of each watched tensor that has not yet shown a fall."""
        self._counts = {"pending": 0, "updates": 0, "batches": 0}

    def add(self, gradients: Gradients) -> Gradients:
        """The mean gradients if it is time to update, and else none. The caller has seeded PyTorch."""
        named = {self._names[parameter]: gradient for parameter, gradient in gradients}
        if not self._counts["pending"]:
            weights = [name for name, gradient in named.items() if gradient.dim() > 1] or list(named)
            self._angles = {weights[n]: None for n in torch.randperm(len(weights))[: self._settings.tensors].tolist()}
        for name, gradient in named.items():
            before = self._sums.get(name)
            after = torch.empty_like(self._parameters[name]).copy_(gradient if before is None else before + gradient)
            self._sums[name] = after
            if before is not None and name in self._angles:
                angle, earlier = _angle(before, after), self._angles[name]
                self._angles[name] = angle
                if earlier is not None and angle < earlier:
                    del self._angles[name]
        self._counts["pending"] = batches = self._counts["pending"] + 1
        if self._angles and batches < self._settings.max_batches:
            return []
        sums, self._sums, self._angles = self._sums, {}, {}
        self._counts = {
            "pending": 0,
            "updates": self._counts["updates"] + 1,
            "batches": self._counts["batches"] + batches,
        }
        return [(parameter, sums[name].div_(batches)) for name, parameter in self._parameters.items() if name in sums]

    def logged_values(self) -> dict[str, float]:
        updates = self._counts["updates"]
        return {"updates": updates} | ({"batches_per_update": self._counts["batches"] / updates} if updates else {})

    def state_dict(self) -> dict[str, Any]:
        return {"gradients": self._sums, "angles": self._angles, "counts": self._counts}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        self._sums = {
            name: torch.empty_like(self._parameters[name]).copy_(gradient)
            for name, gradient in stored["gradients"].items()
            if name in self._parameters
        }
        self._angles, self._counts = stored["angles"], stored["counts"]


def _angle(before: Tensor, after: Tensor) -> float:
    """From the chord, which stays exact for the small angles at which the cosine is 1."""
    before, after = (nn.functional.normalize(tensor.flatten(), dim=0, eps=1e-30) for tensor in (before, after))
    return 2 * float(torch.asin((torch.linalg.vector_norm(after - before) / 2).clamp(max=1)))
