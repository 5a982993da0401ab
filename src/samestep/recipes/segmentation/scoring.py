"""Prediction at several scales, and the scores that follow from a confusion matrix."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from samestep.recipes.segmentation.layers import resize
from samestep.recipes.segmentation.masks import IGNORE


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def mean_probabilities(
    network: Callable[[Tensor], Tensor], images: Tensor, scales: Sequence[float], flip: bool
) -> Tensor:
    """Class probabilities at the images' own size, averaged over the scales and mirror images."""
    height, width = images.shape[-2:]
    total = None
    for scale in scales:
        scaled = resize(images, (max(int(height * scale), 1), max(int(width * scale), 1)))
        for mirrored in (False, True) if flip else (False,):
            logits = network(scaled.flip(-1)).flip(-1) if mirrored else network(scaled)
            probabilities = resize(at_least_float32(logits), (height, width)).softmax(1)
            total = probabilities if total is None else total.add_(probabilities)
    assert total is not None
    return total.div_(len(scales) * (1 + flip))


def confusion_matrix(predicted: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """Counts of labelled pixels, with the true class as the row."""
    cells = torch.where(labels == IGNORE, num_classes**2, labels * num_classes + predicted)
    return cells.flatten().bincount(minlength=num_classes**2 + 1)[:-1].view(num_classes, num_classes)


def scores(confusion: Tensor, classes: Sequence[str], unscored: Collection[int] = ()) -> dict[str, float]:
    """A class that is neither labelled nor predicted anywhere has no IoU, and is left out of the mean."""
    confusion = confusion.double()
    correct = confusion.diagonal()
    unions = confusion.sum(0) + confusion.sum(1) - correct
    ious = {
        f"iou/{name}": float(correct[label] / unions[label])
        for label, name in enumerate(classes)
        if unions[label] > 0 and label not in unscored
    }
    miou = sum(ious.values()) / len(ious) if ious else float("nan")
    return {"miou": miou, "pixel_accuracy": float(correct.sum() / confusion.sum()), **ious}
