"""Pairs of a large and a small image, from a folder of images of any size."""

import io
import math
import random
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from PIL import Image, ImageFilter
from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveInt

import samestep
from samestep.kit import normal_name
from samestep.recipes.common.images import cached_rgb, list_images
from samestep.recipes.graph.hold_out import Share
from samestep.recipes.graph.parts import Dataset
from samestep.recipes.graph.photos import find_photos
from samestep.recipes.graph.super_resolution.bicubic import Pixels, resize


def _rising(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] > ends[1]:
        raise ValueError("a range is [lowest, highest]")
    return ends


_Quality = Annotated[int, Field(ge=1, le=100)]
_Strengths = Annotated[tuple[NonNegativeFloat, NonNegativeFloat], AfterValidator(_rising)]
_Qualities = Annotated[tuple[_Quality, _Quality], AfterValidator(_rising)]


class ImagePairs(Dataset):
    """`hq` and its bicubic reduction `lq`, in [0, 1]: random crops in training, and whole images in validation.

    If the folder holds `hq/` and `lq/`, the small images are read instead of made.
    """

    gives = ("hq", "lq")

    def __init__(
        self,
        data: Path,
        training: bool,
        hold_out: bool = False,
        val_share: Share = 0.05,
        scale: PositiveInt = 4,
        crop: PositiveInt = 128,
        repeat: PositiveInt = 100,
        flip: bool = True,
        min_zoom: Annotated[float, Field(gt=0, le=1)] = 1.0,
        blur: _Strengths | None = None,
        noise: _Strengths | None = None,
        jpeg: _Qualities | None = None,
        multiple: PositiveInt = 1,
    ) -> None:
        if crop % scale:
            raise samestep.InputError(f"{crop} is no multiple of the scale, {scale}.", key="crop")
        self.training, self.scale, self.crop, self.flip, self.min_zoom = training, scale, crop, flip, min_zoom
        self.multiple = math.lcm(scale, multiple)
        self.repeat = repeat if training else 1
        self.blur, self.noise, self.jpeg = blur, noise, jpeg
        photos = find_photos(data, training, hold_out, val_share)
        self.large = photos.files
        self.small: list[Path] | None = None
        if (photos.root / "hq").is_dir() and (photos.root / "lq").is_dir():
            if training and min_zoom < 1:
                text = f"the ready-made pairs in {photos.root} cannot be zoomed. Set it to 1."
                raise samestep.InputError(text, key="min_zoom")
            is_shared = hold_out and find_photos(data, not training, False, val_share).root == photos.root
            self.large = find_photos(photos.root / "hq", training, is_shared, val_share).files
            self.small = _partners(self.large, photos.root, scale)

    def __len__(self) -> int:
        return len(self.large) * self.repeat

    def file_of(self, index: int) -> str:
        return str(self.large[index % len(self.large)])

    def __getitem__(self, index: int) -> dict[str, Any]:
        number = range(len(self))[index] % len(self.large)
        if self.small is None:
            hq = self._cut(cached_rgb(str(self.large[number])))
            lq = resize(self._blurred(hq, 1 / self.scale), hq.shape[0] // self.scale, hq.shape[1] // self.scale)
        else:
            hq, lq = self._cut_pair(self.large[number], self.small[number])
            lq = self._blurred(lq, 1)
        pair = {"hq": hq, "lq": self._corrupted(lq)}
        if self.training and self.flip:
            turns, direction = random.randrange(4), random.choice((1, -1))
            pair = {name: np.rot90(image, turns)[::direction] for name, image in pair.items()}
        return {name: torch.from_numpy(image.transpose(2, 0, 1).copy()) / 255 for name, image in pair.items()}

    def _cut(self, image: Pixels) -> Pixels:
        if not self.training:
            image = _at_least(image, unit := self.multiple)
            return image[: image.shape[0] // unit * unit, : image.shape[1] // unit * unit]
        image = _at_least(image, self.crop)
        side = min(round(self.crop / random.uniform(self.min_zoom, 1)), *image.shape[:2])
        top, left = (random.randint(0, length - side) for length in image.shape[:2])
        window = image[top : top + side, left : left + side]
        if side == self.crop:
            return window
        return np.asarray(Image.fromarray(window).resize((self.crop, self.crop), Image.Resampling.LANCZOS))

    def _cut_pair(self, large: Path, small: Path) -> tuple[Pixels, Pixels]:
        hq, lq, scale = cached_rgb(str(large)), cached_rgb(str(small)), self.scale
        height, width = hq.shape[0] // scale, hq.shape[1] // scale
        if lq.shape[:2] != (height, width):
            raise samestep.SampleError(
                small, f"it has {lq.shape[1]}×{lq.shape[0]} pixels, but 1/{scale} of {large} is {width}×{height}"
            )
        hq = hq[: height * scale, : width * scale]
        if not self.training:
            return hq, lq
        side = self.crop // scale
        hq, lq = _at_least(hq, self.crop), _at_least(lq, side)
        top, left = (random.randint(0, length - side) for length in lq.shape[:2])
        return hq[top * scale :, left * scale :][: self.crop, : self.crop], lq[top:, left:][:side, :side]

    def _blurred(self, image: Pixels, pixel_size: float) -> Pixels:
        """The strength is in pixels of `lq`, whichever of the two images is blurred."""
        if self.blur is None:
            return image
        sigma = random.uniform(*self.blur) / pixel_size
        return np.asarray(Image.fromarray(image).filter(ImageFilter.GaussianBlur(sigma)))

    def _corrupted(self, image: Pixels) -> Pixels:
        if self.noise is not None:
            image = np.random.normal(image, random.uniform(*self.noise)).round().clip(0, 255).astype(np.uint8)
        if self.jpeg is not None:
            file = io.BytesIO()
            Image.fromarray(image).save(file, "JPEG", quality=random.randint(*self.jpeg))
            image = np.asarray(Image.open(file))
        return image


def _at_least(image: Pixels, side: int) -> Pixels:
    """Mirrored at its edges if it is too small. Enlarging it would teach the network to blur."""
    missing = [(0, max(side - length, 0)) for length in image.shape[:2]]
    return image if min(image.shape[:2]) >= side else np.pad(image, [*missing, (0, 0)], "symmetric")


def _partners(large: list[Path], data: Path, scale: int) -> list[Path]:
    """By name, with any extension. DIV2K and the public test sets add the scale: `0001.png` and `0001x4.png`."""

    def name(file: Path, folder: str) -> str:
        return normal_name(file.relative_to(data / folder).with_suffix("").as_posix())

    small = {name(file, "lq"): file for file in list_images(data / "lq")}
    found = []
    for file in large:
        if (partner := small.get(name(file, "hq")) or small.get(f"{name(file, 'hq')}x{scale}")) is None:
            raise samestep.InputError(f"{file} has no image of the same name in {data / 'lq'}.", key="data")
        found.append(partner)
    return found
