"""Labelled files as uint8 images of one size. They become floats only as a batch, on the model's device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate
from torchvision import transforms

import samestep
from samestep.recipes.common.folders import PackedPaths
from samestep.recipes.common.images import cached_rgb, open_rgb

Step = Callable[[Image.Image], Image.Image]
Policy = Literal["randaugment", "trivialaugment"]
Fit = Literal["crop", "squash", "pad"]
Size = int | Sequence[int]
"""A square's side, or a height and a width."""

_ASPECTS = [3 / 4, 4 / 3]


def sides(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


@samestep.cached
def center_crop(path: str, size: Size, resize: Size) -> np.ndarray:
    """The central part of `size`, once the image just covers `resize`. Nothing outside it is resized."""
    image = open_rgb(path, at_least=max(sides(resize)))
    height, width = sides(resize)
    new, old = (width, image.width) if width * image.height > height * image.width else (height, image.height)
    edges = []
    for side, wanted in zip(image.size, reversed(sides(size)), strict=True):
        resized = side * new // old
        start = round((resized - wanted) / 2)
        edges.append((start * side / resized, (start + wanted) * side / resized))
    (left, right), (top, bottom) = edges
    return np.asarray(image.resize(sides(size)[::-1], Image.Resampling.BILINEAR, (left, top, right, bottom)))


@samestep.cached
def _whole(path: str, size: tuple[int, int], fill: tuple[int, ...] | None) -> np.ndarray:
    return _fitted(open_rgb(path, at_least=max(size)), size, fill)


def _fitted(image: Image.Image, size: tuple[int, int], fill: tuple[int, ...] | None) -> np.ndarray:
    """Squashed to `size`; or given a `fill`, in its own shape in the middle of that colour."""
    height, width = size
    if fill is None:
        return np.array(image.resize((width, height), Image.Resampling.BILINEAR))
    scale = min(width / image.width, height / image.height)
    inner = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    canvas = Image.new("RGB", (width, height), fill)
    canvas.paste(image.resize(inner, Image.Resampling.BILINEAR), ((width - inner[0]) // 2, (height - inner[1]) // 2))
    return np.array(canvas)


@dataclass(frozen=True)
class Geometry:
    """From a file to an image of one size, in the same way for training, validation and prediction."""

    size: Size
    resize: Size
    fit: Fit
    mean: Sequence[float]
    """The colour of padding, which normalisation turns into 0."""

    @classmethod
    def make(cls, size: Size, fit: Fit, share: float, mean: Sequence[float]) -> "Geometry":
        """`share` is what a centre crop keeps."""
        resize = [round(side / share) if fit == "crop" else side for side in sides(size)]
        return cls(size, resize[0] if isinstance(size, int) else resize, fit, mean)

    @classmethod
    def from_description(cls, given: dict[str, Any]) -> "Geometry":
        return cls(given["crop"], given["resize"], given.get("fit", "crop"), given["mean"])

    def description(self) -> dict[str, Any]:
        """Stored runs have no `fit`, and must find the same description when they resume."""
        own = {"resize": self.resize, "crop": self.size, "interpolation": "bilinear", "mean": list(self.mean)}
        return own if self.fit == "crop" else own | {"fit": self.fit}

    @property
    def _fill(self) -> tuple[int, ...] | None:
        return tuple(round(255 * value) for value in self.mean) if self.fit == "pad" else None

    def central(self, path: str) -> np.ndarray:
        if self.fit == "crop":
            return center_crop(path, self.size, self.resize)
        return _whole(path, sides(self.size), self._fill)

    def random(self, path: str, min_area: float) -> np.ndarray:
        """A part with at least `min_area` of the image. It has about the result's shape to crop, else the image's."""
        height, width = sides(self.size)
        image = Image.fromarray(cached_rgb(path, math.ceil(max(height, width) / math.sqrt(min_area * _ASPECTS[0]))))
        shape = width / height if self.fit == "crop" else image.width / image.height
        aspects = [shape * aspect for aspect in _ASPECTS]
        top, left, down, across = transforms.RandomResizedCrop.get_params(image, [min_area, 1.0], aspects)
        box = (left, top, left + max(across, 1), top + max(down, 1))
        if self.fit == "crop":
            return np.array(image.resize((width, height), Image.Resampling.BILINEAR, box))
        return _fitted(image.crop(box), (height, width), self._fill)


def augmentations(flip: bool, color_jitter: float, policy: Policy | None) -> list[Step]:
    steps = [transforms.RandomHorizontalFlip()] if flip else []
    if color_jitter:
        steps.append(transforms.ColorJitter(color_jitter, color_jitter, color_jitter))
    if policy is not None:
        kind = transforms.RandAugment if policy == "randaugment" else transforms.TrivialAugmentWide
        steps.append(kind(interpolation=transforms.InterpolationMode.BILINEAR))
    return steps


class Sample(tuple[Tensor, Any]):
    """An image and its label, as from any data set, that also knows where it came from."""

    origin: tuple[int, str]


def collate(samples: list[Any]) -> tuple[Any, ...]:
    """Images, labels, and each sample's index and file."""
    images, labels = default_collate([tuple(sample) for sample in samples])
    return images, labels, [getattr(sample, "origin", (0, "")) for sample in samples]


class Images:
    """Gives an H×W×3 uint8 image and its label. Stacked, such images are already laid out channels-last."""

    def __init__(
        self, samples: Sequence[tuple[str, Any]], crop: Callable[[str], np.ndarray], augment: Sequence[Step] = ()
    ) -> None:
        self.files = PackedPaths(file for file, _ in samples)
        self.labels = np.array([label for _, label in samples])
        self._crop, self._augment = crop, augment

    def __len__(self) -> int:
        return len(self.files)

    def file_of(self, index: int) -> str:
        return self.files[index]

    def __getitem__(self, index: int) -> Sample:
        file, label = self.files[index], self.labels[index]
        return make_sample(
            self._crop(file), self._augment, torch.tensor(label) if label.ndim else int(label), (index, file)
        )


def make_sample(pixels: np.ndarray, augment: Sequence[Step], label: Any, origin: tuple[int, str]) -> Sample:
    if augment:
        image = Image.fromarray(pixels)
        for step in augment:
            image = step(image)
        pixels = np.array(image)
    sample = Sample((torch.from_numpy(pixels), label))
    sample.origin = origin
    return sample
