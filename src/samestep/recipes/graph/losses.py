"""The losses that belong to no family."""

from typing import Literal

from torch import Tensor
from torch.nn import functional

import samestep

_DISTANCES = {"l1": functional.l1_loss, "l2": functional.mse_loss}
_IGNORED = -100  # PyTorch's label for padding


def direct(value: Tensor) -> Tensor:
    """The mean of a state tensor, such as a loss that a network has computed itself. A negative weight maximises it."""
    return value.mean() if value.is_floating_point() else value.float().mean()


def pix(output: Tensor, target: Tensor, criterion: Literal["l1", "l2"] = "l1") -> Tensor:
    """The mean absolute or squared difference between two tensors of one shape."""
    if output.shape != target.shape:  # PyTorch would broadcast them, and train on nonsense
        raise samestep.InputError(f"its inputs have the shapes {tuple(output.shape)} and {tuple(target.shape)}.")
    return _DISTANCES[criterion](output, target)


def cross_entropy(logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> dict[str, Tensor]:
    """The cross-entropy of N×C×… logits against class numbers, without those of -100. It also logs `accuracy`."""
    count = (labels != _IGNORED).sum()
    total = functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=label_smoothing)
    loss, accuracy = (value / count.clamp(min=1) for value in (total, (logits.argmax(1) == labels).sum()))
    return {"loss": loss, "accuracy": accuracy, "weight": count}
