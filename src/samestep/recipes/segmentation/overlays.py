"""A prediction as a picture."""

import colorsys

import torch
from torch import Tensor

from samestep.recipes.segmentation.masks import IGNORE

_LONGEST_SIDE = 640


def _palette() -> Tensor:
    """Hues a golden angle apart, so that any number of classes get distinct colours. Ignored pixels are black."""
    colours = [
        colorsys.hsv_to_rgb((0.58 + label * 0.618034) % 1, (1.0, 0.55)[label // 5 % 2], (1.0, 0.65)[label // 8 % 2])
        for label in range(IGNORE)
    ]
    return torch.tensor([*colours, (0.0, 0.0, 0.0)]) * 255


PALETTE = _palette()


def tinted(image: Tensor, classes: Tensor, palette: Tensor = PALETTE) -> Tensor:
    """A uint8 image of 3×H×W under the colours of its pixels' classes."""
    return (0.4 * image + 0.6 * palette[classes.long()].movedim(-1, 0)).round().byte()


def overlay(image: Tensor, predicted: Tensor, labels: Tensor) -> Tensor:
    """Side by side: the image, the prediction over it, and the truth over it."""
    stride = -(-max(labels.shape) // _LONGEST_SIDE)
    image, predicted, labels = (part[..., ::stride, ::stride].cpu() for part in (image, predicted, labels))
    return torch.cat([image, tinted(image, predicted), tinted(image, labels)], dim=-1)
