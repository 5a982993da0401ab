"""From a source to the samples of a batch. Images stay uint8 and channels-last until they reach the task."""

import math
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFilter

from samestep.recipes.segmentation.masks import IGNORE
from samestep.recipes.segmentation.sources import Source

Size = tuple[int, int]
"""Height and width."""


def resized_window(
    image: Image.Image, labels: np.ndarray, size: Size, corner: Size, window: Size
) -> tuple[Image.Image, np.ndarray]:
    """The part at `corner` of both as resized to `size`. Only that part is computed."""
    (top, left), (height, width) = corner, window
    down, across = image.height / size[0], image.width / size[1]
    right, bottom = min((left + width) * across, image.width), min((top + height) * down, image.height)
    part = image.resize((width, height), Image.Resampling.LANCZOS, (left * across, top * down, right, bottom))
    rows = ((np.arange(top, top + height) + 0.5) * down).astype(np.intp)
    columns = ((np.arange(left, left + width) + 0.5) * across).astype(np.intp)
    return part, labels.take(rows, 0).take(columns, 1)


def _scaled(image: Image.Image, factor: float) -> Size:
    return max(round(image.height * factor), 1), max(round(image.width * factor), 1)


def _corner_round_rare_class(labels: np.ndarray, size: Size, window: Size) -> Size | None:
    """A window that has a pixel of one class in its middle half. The smaller a class's area, the likelier it is."""
    coarse = labels[:: (gap := max(min(labels.shape) // 128, 1)), ::gap]
    areas = np.bincount(coarse.ravel(), minlength=IGNORE)[:IGNORE] / coarse.size
    if not areas.any():
        return None
    # The chance peaks at an area of 1%, so that a few stray pixels draw few crops.
    (label,) = random.choices(range(IGNORE), (np.sqrt(areas) / (areas + 0.01)).tolist())
    pixels = np.argwhere(coarse == label)
    place = pixels[random.randrange(len(pixels))] / coarse.shape * size
    top, left = (
        min(max(round(at - random.uniform(0.25, 0.75) * part), 0), whole - part)
        for at, part, whole in zip(place.tolist(), window, size, strict=True)
    )
    return top, left


@dataclass(frozen=True)
class Augmentation:
    crop: Size
    scale_range: tuple[float, float]
    base_size: int | None
    """With it, the scale is uniform and applies to this short side. Without, log-uniform and to the image's own."""
    flip: bool
    blur: float
    jitter: float
    rare_crops: float = 0.0

    def __call__(self, image: Image.Image, labels: np.ndarray) -> dict[str, Any]:
        mirrored = self.flip and random.random() < 0.5
        size = _scaled(image, self._draw_scale(min(image.size)))
        height, width = min(size[0], self.crop[0]), min(size[1], self.crop[1])
        corner = random.randint(0, size[0] - height), random.randint(0, size[1] - width)
        if self.rare_crops and random.random() < self.rare_crops:
            corner = _corner_round_rare_class(labels, size, (height, width)) or corner
        image, labels = resized_window(image, labels, size, corner, (height, width))
        if mirrored:
            image, labels = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), labels[:, ::-1]
        if random.random() < self.blur:
            image = image.filter(ImageFilter.GaussianBlur(random.random()))
        if self.jitter:
            for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
                image = enhancer(image).enhance(random.uniform(1 - self.jitter, 1 + self.jitter))
        pixels, padded = np.zeros((*self.crop, 3), np.uint8), np.full(self.crop, IGNORE, np.uint8)
        pixels[:height, :width], padded[:height, :width] = np.asarray(image), labels
        return {"image": pixels, "label": padded, "extent": np.array([height, width])}

    def _draw_scale(self, short_side: int) -> float:
        low, high = self.scale_range
        if self.base_size is None:
            return math.exp(random.uniform(math.log(low), math.log(high)))
        return random.uniform(low, high) * self.base_size / short_side


@dataclass(frozen=True)
class TrainingSet:
    source: Source
    augmentation: Augmentation

    def __len__(self) -> int:
        return len(self.source.files)

    def file_of(self, index: int) -> str:
        return self.source.files[index]

    def __getitem__(self, index: int) -> dict[str, Any]:
        pixels, labels = self.source.read(index)
        return self.augmentation(Image.fromarray(pixels), labels)


@dataclass(frozen=True)
class ValidationSet:
    source: Source
    centre_crop: Size | None = None
    """Left out, images stay whole."""

    def __len__(self) -> int:
        return len(self.source.files)

    def __getitem__(self, index: int) -> dict[str, Any]:
        pixels, labels = self.source.read(index)
        if (crop := self.centre_crop) is not None:
            image = Image.fromarray(pixels)
            size = _scaled(image, max(crop[0] / image.height, crop[1] / image.width))
            corner = (size[0] - crop[0]) // 2, (size[1] - crop[1]) // 2
            image, labels = resized_window(image, labels, size, corner, crop)
            pixels = np.array(image)
        return {"image": pixels, "label": labels, "index": np.array(index), "file": self.source.files[index]}


def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """Images become N×3×H×W. Where sizes differ, images and labels are lists instead."""
    batch: dict[str, Any] = {}
    for key in samples[0]:
        arrays = [sample[key] for sample in samples]
        if key == "file":
            batch[key] = arrays
            continue
        alike = all(array.shape == arrays[0].shape for array in arrays)
        tensors = [torch.from_numpy(array) for array in ([np.stack(arrays)] if alike else arrays)]
        tensors = [tensor.movedim(-1, -3) for tensor in tensors] if key == "image" else tensors
        batch[key] = tensors[0] if alike else tensors
    return batch
