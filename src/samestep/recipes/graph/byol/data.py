"""BYOL's pairs of augmented views, and the plain images of its probe. All are RGB in [0, 1]."""

import logging
import math
import random
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from PIL import Image, ImageFilter
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torchvision.transforms import functional

from samestep.kit import normal_name
from samestep.recipes.graph.hold_out import Share
from samestep.recipes.graph.parts import Dataset
from samestep.recipes.graph.photos import Photos, find_photos, read_pixels

logger = logging.getLogger(__name__)

Chance = Annotated[float, Field(ge=0, le=1)]
Jitter = tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat, Annotated[float, Field(ge=0, le=0.5)]]

_MOST_ASPECT = 4 / 3
_JITTERS = (functional.adjust_brightness, functional.adjust_contrast, functional.adjust_saturation)
_CENTRE_SHARE = 0.875
_LEAST_QUERY_AREA = 0.25


def _as_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy((np.asarray(image) / np.float32(255)).transpose(2, 0, 1))


def _open_for_crops(path: Path, size: int, min_area: float) -> Image.Image:
    """No larger than the smallest crop needs."""
    return Image.fromarray(read_pixels(str(path), 1, math.ceil(size / math.sqrt(min_area))))


def _random_crop(image: Image.Image, size: int, min_area: float) -> Image.Image:
    side = math.sqrt(random.uniform(min_area, 1) * image.width * image.height)
    stretch = _MOST_ASPECT ** random.uniform(-0.5, 0.5)
    side = min(side, image.width / stretch, image.height * stretch)
    width, height = min(side * stretch, image.width), min(side / stretch, image.height)
    left, top = random.uniform(0, image.width - width), random.uniform(0, image.height - height)
    return image.resize((size, size), Image.Resampling.BILINEAR, (left, top, left + width, top + height))


def centre_crop(path: Path, size: int) -> Tensor:
    side = round(size / _CENTRE_SHARE)
    pixels = read_pixels(str(path), side, side)
    top, left = ((length - size) // 2 for length in pixels.shape[:2])
    return _as_tensor(Image.fromarray(pixels[top : top + size, left : left + size]))


class Augmentation:
    def __init__(
        self,
        size: int,
        min_area: float = 0.08,
        flip: bool = True,
        jitter: Jitter = (0.4, 0.4, 0.2, 0.1),
        jitter_chance: float = 0.8,
        grey_chance: float = 0.2,
        blur_chance: float = 0.1,
    ) -> None:
        self._size, self._min_area, self._jitter = size, min_area, jitter
        self._changes = [
            (0.5 * flip, functional.hflip),
            (jitter_chance, self._jitter_colours),
            (grey_chance, self._grey),
            (blur_chance, self._blur),
        ]

    def __call__(self, image: Image.Image) -> Tensor:
        image = _random_crop(image, self._size, self._min_area)
        for chance, change in self._changes:
            if random.random() < chance:
                image = change(image)
        return _as_tensor(image)

    def _jitter_colours(self, image: Image.Image) -> Image.Image:
        *amounts, hue = self._jitter
        for change, amount in random.sample(list(zip(_JITTERS, amounts, strict=True)), len(amounts)):
            image = change(image, random.uniform(max(1 - amount, 0), 1 + amount)) if amount else image
        return functional.adjust_hue(image, random.uniform(-hue, hue)) if hue else image

    def _grey(self, image: Image.Image) -> Image.Image:
        return image.convert("L").convert("RGB")

    def _blur(self, image: Image.Image) -> Image.Image:
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2.0) * self._size / 224))


class TwoViews(Dataset):
    """Two augmented views of each image in a folder, `view_a` and `view_b`: crop, flip, colour jitter, grey, blur."""

    gives = ("view_a", "view_b")

    def __init__(
        self,
        data: Path,
        training: bool = True,
        hold_out: bool = False,
        size: PositiveInt = 224,
        min_area: Annotated[float, Field(gt=0, le=1)] = 0.08,
        flip: bool = True,
        jitter: Jitter = (0.4, 0.4, 0.2, 0.1),
        jitter_chance: Chance = 0.8,
        grey_chance: Chance = 0.2,
        blur_chance: Chance = 0.1,
        val_share: Share = 0.1,
    ) -> None:
        self._files = find_photos(data, training, hold_out, val_share).files
        self._size, self._min_area = size, min_area
        self._view_of = Augmentation(size, min_area, flip, jitter, jitter_chance, grey_chance, blur_chance)

    def __len__(self) -> int:
        return len(self._files)

    def file_of(self, index: int) -> str:
        return str(self._files[index])

    def __getitem__(self, index: int) -> dict[str, Any]:
        image = _open_for_crops(self._files[index], self._size, self._min_area)
        return {name: self._view_of(image) for name in self.gives}


class ProbeImages(Dataset):
    """Training images as references and validation images as queries: `image`, `label` and `is_reference`."""

    gives = ("image", "label", "is_reference")

    def __init__(
        self,
        data: Path,
        train_data: Path | None = None,
        hold_out: bool = False,
        size: PositiveInt = 224,
        limit: PositiveInt = 10_000,
        val_share: Share = 0.1,
    ) -> None:
        val = find_photos(data, False, hold_out, val_share)
        references = _by_folder(find_photos(train_data or data, True, hold_out, val_share))[:limit]
        labels = {name: label for label, name in enumerate(sorted({name for _, name in references}))}
        queries = [(file, name) for file, name in _by_folder(val) if name in labels]
        self._size, self._has_classes = size, len(labels) > 1 and bool(queries)
        if self._has_classes:
            if left_out := len(val.files) - len(queries):
                logger.warning("The probe leaves out %d validation image(s) of no class that it knows.", left_out)
            sides = [[(file, labels[name]) for file, name in side[:limit]] for side in (references, queries)]
        else:
            logger.info("The images are in no class folders, so the probe matches a crop of each with the whole.")
            sides = [[(file, label) for label, file in enumerate(val.files[:limit])]] * 2
        # In turns, so that a trial on the first few samples meets both kinds.
        turns = zip_longest(*sides)
        self._samples: list[tuple[Path, int, bool]] = [
            (sample[0], sample[1], side == 0) for turn in turns for side, sample in enumerate(turn) if sample
        ]

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        file, label, is_reference = self._samples[index]
        if is_reference or self._has_classes:
            image = centre_crop(file, self._size)
        else:
            whole = _open_for_crops(file, self._size, _LEAST_QUERY_AREA)
            image = _as_tensor(_random_crop(whole, self._size, _LEAST_QUERY_AREA))
        return {"image": image, "label": label, "is_reference": is_reference}


def _by_folder(photos: Photos) -> list[tuple[Path, str]]:
    """The files that lie in a class folder, each with its name."""
    depth = len(photos.root.parts)
    return [(file, normal_name(file.parts[depth])) for file in photos.files if len(file.parts) > depth + 1]
