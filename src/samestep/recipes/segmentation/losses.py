"""Losses over logits of N×C×H×W and labels of N×H×W. Each is 0 where no pixel is labelled."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.recipes.segmentation.masks import IGNORE


class _CrossEntropy(torch.autograd.Function):
    """PyTorch's own gradient first fills a tensor of the logits' size with zeros, and then reads it all again."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        log_probabilities = logits.log_softmax(1)
        ctx.save_for_backward(log_probabilities, labels)
        return F.nll_loss(log_probabilities, labels, ignore_index=IGNORE, reduction="none")

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        log_probabilities, labels = ctx.saved_tensors
        ignored = labels == IGNORE
        labels, upstream = (part.masked_fill(ignored, 0)[:, None] for part in (labels, upstream))
        return log_probabilities.exp().mul_(upstream).scatter_add_(1, labels, -upstream), None


def pixel_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """The cross-entropy of each pixel, and 0 for an ignored one."""
    return _CrossEntropy.apply(logits, labels)


def mean_over(losses: Tensor, weights: Tensor) -> Tensor:
    """`weights` may be a mask."""
    total = weights.count_nonzero() if weights.dtype == torch.bool else weights.sum()
    return (losses * weights).sum() / total.where(total > 0, 1)


def balanced(chosen: Tensor, labels: Tensor, power: float) -> Tensor:
    """A weight for each chosen pixel: the number of chosen pixels in its class, to the power of `-power`."""
    labels = labels.where(chosen, IGNORE)
    # `bincount` would wait for the device. Counting row by row keeps a GPU's threads from crowding on one number.
    rows = labels.flatten(0, -2)
    counts = rows.new_zeros(len(rows), IGNORE + 1).scatter_add_(1, rows, rows.new_ones(()).expand_as(rows)).sum(0)
    weights = counts.clamp(min=1) ** -float(power)
    return weights[labels] * chosen


def hard_pixels(losses: Tensor, labels: Tensor, threshold: float, min_kept: int) -> Tensor:
    """Online hard example mining: the labelled pixels whose true class has a probability of at most `threshold`.

    The limit rises to the probability at position `min_kept`, in ascending order, if that is higher.
    """
    probabilities = losses.detach().neg().exp_()
    limit = _select(probabilities.flatten(), min(min_kept, probabilities.numel() - 1)).clamp(min=threshold)
    # Written so that a NaN is kept, and makes the loss NaN.
    return ~(probabilities > limit) & (labels != IGNORE)


def _select(values: Tensor, position: int) -> Tensor:
    """The value that a sort would put at `position`. `kthvalue` is slow for one long row on either device."""
    if values.is_cpu:
        return torch.as_tensor(np.partition(values.numpy(), position)[position])
    return values.topk(position + 1, largest=False, sorted=False).values.max()


def dice_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """One minus the mean soft Dice score of the classes that occur. It weighs a rare class like a common one."""
    classes = torch.arange(logits.shape[1], device=labels.device)
    truth = (labels[:, None] == classes[:, None, None]).to(logits.dtype)
    probabilities = logits.softmax(1) * (labels != IGNORE)[:, None]
    overlap, predicted, actual = (part.sum((0, 2, 3)) for part in (probabilities * truth, probabilities, truth))
    return mean_over(1 - 2 * overlap / (predicted + actual).clamp(min=1), actual > 0)
