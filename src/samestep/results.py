"""What a task returns from its loss, and from evaluation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samestep.errors import InputError


class LossResult:
    """What a loss returned, checked and taken apart."""

    __slots__ = ("gather", "loss", "outputs", "scalars", "sums", "weight")
    RESERVED = frozenset(("step", "split", "lr", "grad_norm", "loss_scale", "samples_seen"))

    def __init__(self, returned: Any, phase: str) -> None:
        parts = dict(returned.items()) if isinstance(returned, Mapping) else {"loss": returned}
        loss = parts.pop("loss", None)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise InputError(
                f"The loss of phase '{phase}' must be a tensor with one element, or a dict with one under 'loss'; "
                f"found {found}. Return the mean over the batch."
            )
        self.loss: Tensor = loss.reshape(()) if loss.dim() else loss
        self.weight: Tensor | float | None = parts.pop("weight", None)
        self.outputs: dict[str, Any] | None = parts.pop("outputs", None)
        self.sums: dict[str, Any] | None = parts.pop("sums", None)
        self.gather: dict[str, Any] | None = parts.pop("gather", None)
        self.scalars: dict[str, Any] = {}
        if returned is not loss:
            self._check(parts, phase)

    def _check(self, rest: dict[str, Any], phase: str) -> None:
        for name in ("outputs", "sums", "gather"):
            if not isinstance(getattr(self, name), Mapping | None):
                raise InputError(f"Phase '{phase}' must return '{name}' as a dict from names to tensors.")
        if self.weight is not None and not is_scalar(self.weight):
            raise InputError(f"Phase '{phase}' must return one number as 'weight', such as its count of tokens.")
        # Anything else, such as the logits in a Hugging Face output, is not for the log.
        self.scalars = {
            name: value.reshape(()) if isinstance(value, Tensor) else value
            for name, value in rest.items()
            if is_scalar(value)
        }
        if taken := self.RESERVED.intersection(self.scalars):
            raise InputError(f"Phase '{phase}' returns '{min(taken)}', a name that the log uses itself. Rename it.")


def is_scalar(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()


@dataclass(frozen=True, eq=False)
class Mean:
    """A weighted mean over the validation set. `value` and `weight` are scalars, or hold one number a sample."""

    value: Tensor | float
    weight: Tensor | float = 1.0


@dataclass(frozen=True, eq=False)
class Sum:
    """A tensor or number added up over the validation set, such as a confusion matrix."""

    value: Tensor | float


@dataclass(frozen=True, eq=False)
class Collect:
    """Records joined in the data set's order: a list, or a tensor whose first dimension counts them."""

    records: Tensor | Sequence[Any]


class SumOfLosses(Tensor):
    """Several phases' losses for a validation batch. Over the whole set, each of the `parts` has its own weights."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    parts: list[Tensor | Mean]
