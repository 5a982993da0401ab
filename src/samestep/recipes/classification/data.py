"""Labelled files as square uint8 images. They become floats only as a batch, on the model's device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision import transforms

from samestep.recipes.common.images import open_rgb

Box = tuple[float, float, float, float]
Policy = Literal["randaugment", "trivialaugment"]

_ASPECTS = [3 / 4, 4 / 3]


@dataclass(frozen=True)
class CenterCrop:
    """Resize the shorter side to `resize`, and keep the central square of `size`."""

    size: int
    resize: int

    @property
    def needed_side(self) -> int:
        return self.resize

    def box(self, image: Image.Image) -> Box:
        """The crop in the original's coordinates, so that nothing outside it is resized."""
        shorter = min(image.size)
        edges = []
        for side in image.size:
            resized = side * self.resize // shorter
            start = round((resized - self.size) / 2)
            edges.append((start * side / resized, (start + self.size) * side / resized))
        (left, right), (top, bottom) = edges
        return left, top, right, bottom


@dataclass(frozen=True)
class RandomCrop:
    """A part of the image with at least `min_area` of it, and a random aspect ratio."""

    size: int
    min_area: float

    @property
    def needed_side(self) -> int:
        return math.ceil(self.size / math.sqrt(self.min_area * _ASPECTS[0]))

    def box(self, image: Image.Image) -> Box:
        top, left, height, width = transforms.RandomResizedCrop.get_params(image, [self.min_area, 1.0], _ASPECTS)
        return left, top, left + width, top + height


def augmentations(flip: bool, color_jitter: float, policy: Policy | None) -> list[Callable[[Image.Image], Image.Image]]:
    steps = [transforms.RandomHorizontalFlip()] if flip else []
    if color_jitter:
        steps.append(transforms.ColorJitter(color_jitter, color_jitter, color_jitter))
    if policy is not None:
        kind = transforms.RandAugment if policy == "randaugment" else transforms.TrivialAugmentWide
        steps.append(kind(interpolation=transforms.InterpolationMode.BILINEAR))
    return steps


@dataclass(frozen=True, repr=False)
class Images:
    """Gives an H×W×3 uint8 image and its label. Stacked, such images are already laid out channels-last."""

    samples: Sequence[tuple[str, int]]
    crop: CenterCrop | RandomCrop
    augment: Sequence[Callable[[Image.Image], Image.Image]] = ()

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.samples[index]
        image = open_rgb(path, at_least=self.crop.needed_side)
        image = image.resize((self.crop.size, self.crop.size), Image.Resampling.BILINEAR, self.crop.box(image))
        for step in self.augment:
            image = step(image)
        return torch.from_numpy(np.array(image)), label
