"""Labelled files as square uint8 images. They become floats only as a batch, on the model's device."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision import transforms

import samestep
from samestep.recipes.common.folders import PackedPaths
from samestep.recipes.common.images import cached_rgb, open_rgb

Step = Callable[[Image.Image], Image.Image]
Policy = Literal["randaugment", "trivialaugment"]

_ASPECTS = [3 / 4, 4 / 3]


@samestep.cached
def center_crop(path: str, size: int, resize: int) -> np.ndarray:
    """The central square of `size`, once the shorter side is `resize`. Nothing outside it is resized."""
    image = open_rgb(path, at_least=resize)
    edges = []
    for side in image.size:
        resized = side * resize // min(image.size)
        start = round((resized - size) / 2)
        edges.append((start * side / resized, (start + size) * side / resized))
    (left, right), (top, bottom) = edges
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR, (left, top, right, bottom)))


def random_crop(path: str, size: int, min_area: float) -> np.ndarray:
    """A part of the image with at least `min_area` of it and a random aspect ratio, resized to a square."""
    image = Image.fromarray(cached_rgb(path, math.ceil(size / math.sqrt(min_area * _ASPECTS[0]))))
    top, left, height, width = transforms.RandomResizedCrop.get_params(image, [min_area, 1.0], _ASPECTS)
    return np.array(image.resize((size, size), Image.Resampling.BILINEAR, (left, top, left + width, top + height)))


def augmentations(flip: bool, color_jitter: float, policy: Policy | None) -> list[Step]:
    steps = [transforms.RandomHorizontalFlip()] if flip else []
    if color_jitter:
        steps.append(transforms.ColorJitter(color_jitter, color_jitter, color_jitter))
    if policy is not None:
        kind = transforms.RandAugment if policy == "randaugment" else transforms.TrivialAugmentWide
        steps.append(kind(interpolation=transforms.InterpolationMode.BILINEAR))
    return steps


class Images:
    """Gives an H×W×3 uint8 image and its label. Stacked, such images are already laid out channels-last."""

    def __init__(
        self, samples: Sequence[tuple[str, int]], crop: Callable[[str], np.ndarray], augment: Sequence[Step] = ()
    ) -> None:
        self._files = PackedPaths(file for file, _ in samples)
        self._labels = np.array([label for _, label in samples])
        self._crop, self._augment = crop, augment

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        pixels = self._crop(self._files[index])
        if self._augment:
            image = Image.fromarray(pixels)
            for step in self._augment:
                image = step(image)
            pixels = np.array(image)
        return torch.from_numpy(pixels), int(self._labels[index])
