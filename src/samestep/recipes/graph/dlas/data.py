"""Whole pictures resized to a square, as DL-Art-School's image data sets give them."""

import io
import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor
from torchvision.transforms import functional

import samestep
from samestep.recipes.common.images import IMAGENET_MEAN, IMAGENET_STD, cached_rgb, list_images
from samestep.recipes.graph.byol.data import Augmentation
from samestep.recipes.graph.parts import Dataset

Corruption = Literal["none", "gaussian_blur", "jpeg-broad"]
Scaling = Literal["imagenet", "stylegan2_norm"]

_SCALINGS = {"imagenet": (IMAGENET_MEAN, IMAGENET_STD), "stylegan2_norm": ((0.5,) * 3, (0.5,) * 3)}


def area_resize(image: Tensor, height: int, width: int) -> Tensor:
    """Each new pixel is the mean over its exact footprint. PyTorch's `area` agrees only at whole ratios."""
    for dim, new in ((1, height), (2, width)):
        if (old := image.shape[dim]) != new:
            # The running sum, read between pixels, gives the integral up to each new edge.
            pixels = image.movedim(dim, -1).double()
            edges = torch.arange(new + 1, dtype=torch.float64) * old / new
            whole = edges.long().clamp(max=old - 1)
            integrals = pixels.cumsum(-1)[..., whole] - pixels[..., whole] * (whole + 1 - edges)
            image = (integrals.diff() * new / old).movedim(-1, dim)
    return image.float().contiguous()


def _as_image(pixels: Tensor) -> Image.Image:
    return Image.fromarray((pixels.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).numpy())


def _scaled(image: Tensor, scaling: Scaling | None) -> Tensor:
    return image if scaling is None else functional.normalize(image, *_SCALINGS[scaling])


def _listed(folder: Path, tiles: bool) -> list[Path]:
    if not folder.is_dir():
        raise samestep.InputError(f"there is no folder {folder}. Name the folder that holds the images.", key="data")
    files = [file for file in list_images(folder) if "ref.jpg" not in file.name]
    if not files:
        raise samestep.InputError(f"{folder} has no images.", key="data")
    return [file for file in files if not tiles or file.parent != folder] or files


class Images(Dataset):
    """Each picture of some folders, resized whole to `size`, as `hq`; shrunk by `scale` and corrupted, as `lq`."""

    def __init__(
        self,
        data: Path,
        training: bool = True,
        more_data: Sequence[Path] = (),
        repeats: Sequence[NonNegativeInt] = (),
        tiles: bool = False,
        size: PositiveInt | None = None,
        scale: PositiveInt = 1,
        skip_lq: bool = False,
        center_crop: PositiveInt | None = None,
        square: bool = True,
        flip: bool = True,
        corruptions: Sequence[Corruption] = (),
        random_corruptions: Sequence[Corruption] = (),
        num_random: NonNegativeInt = 0,
        blur_scale: NonNegativeFloat = 1,
        corrupt_first: bool = False,
        normalize: Scaling | None = None,
        signed: bool = False,
    ) -> None:
        folders = [data, *more_data]
        if repeats and len(repeats) != len(folders):
            raise samestep.InputError(f"give one for each of the {len(folders)} folders.", key="repeats")
        if size is not None and size < scale:
            raise samestep.InputError(f"{size} pixels cannot be shrunk by {scale}.", key="size")
        counts = zip(folders, repeats or [1] * len(folders), strict=True)
        self.files = [file for folder, count in counts for file in _listed(folder, tiles) * count]
        self._size, self._scale, self._center_crop, self._square = size, scale, center_crop, square
        self._flips, self._normalize, self._signed = flip and training, normalize, signed
        self._corruptions, self._blur_scale, self._corrupt_first = corruptions, blur_scale, corrupt_first
        self._random, self._num_random = random_corruptions, num_random if random_corruptions else 0
        self.gives = ("hq",) if skip_lq else ("hq", "lq", "corruption_entropy")

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict[str, Any]:
        hq = torch.from_numpy(self._cut(cached_rgb(str(self.files[index]))).copy()).permute(2, 0, 1) / 255
        if self._size is not None and hq.shape[1] != self._size:
            hq = area_resize(hq, self._size, self._size)
        if "lq" not in self.gives:
            return {"hq": self._finished(hq)}
        small = (hq.shape[1] // self._scale, hq.shape[2] // self._scale)
        lq, strengths = self._corrupted(hq if self._corrupt_first else area_resize(hq, *small))
        lq = area_resize(lq, *small)
        return {"hq": self._finished(hq), "lq": self._finished(lq), "corruption_entropy": torch.tensor(strengths)}

    def _cut(self, pixels: np.ndarray) -> np.ndarray:
        if self._center_crop is not None:
            pixels = _central(pixels, self._center_crop)
        if self._flips and random.random() < 0.5:
            pixels = pixels[:, ::-1]
        return _central(pixels, min(pixels.shape[:2])) if self._square else pixels

    def _corrupted(self, image: Tensor) -> tuple[Tensor, list[float]]:
        """With the strength of each fixed corruption."""
        drawn = random.choices(self._random, k=self._num_random) if self._num_random else []
        strengths = []
        for name in (*drawn, *self._corruptions):
            strengths.append(strength := 1 - math.cos(math.pi * random.random() / 2))  # mostly mild
            if name == "jpeg-broad":
                _as_image(image).save(file := io.BytesIO(), "JPEG", quality=15 + int(60 * (1 - strength)))
                image = functional.to_tensor(Image.open(file))
            elif name == "gaussian_blur" and (sigma := 1.5 * self._blur_scale * strength) > 1e-3:
                radius = min(round(8 * sigma + 1) // 2, min(image.shape[1:]) - 1)
                image = functional.gaussian_blur(image, [2 * radius + 1] * 2, [sigma] * 2)
        return image, strengths[len(drawn) :]

    def _finished(self, image: Tensor) -> Tensor:
        image = _scaled(image, self._normalize)
        return (image * 2 - 1 if self._signed else image).contiguous()


def _central(pixels: np.ndarray, side: int) -> np.ndarray:
    top, left = (max(length - side, 0) // 2 for length in pixels.shape[:2])
    return pixels[top : top + side, left : left + side]


class Views(Dataset):
    """BYOL's two augmented views, `aug1` and `aug2`, of what `dlas_images` gives with the keys in `images`."""

    def __init__(
        self,
        data: Path,
        training: bool = True,
        images: dict[str, Any] | None = None,
        size: PositiveInt = 224,
        keys: tuple[Literal["hq", "lq"], Literal["hq", "lq"]] = ("hq", "lq"),
        colours: bool = True,
        normalize: Scaling | None = None,
    ) -> None:
        given = dict(images or {})
        self._images = Images(data, training, [Path(folder) for folder in given.pop("more_data", ())], **given)
        self._augment = Augmentation(size) if colours else Augmentation(size, 0.08, True, (0, 0, 0, 0), 0, 0, 0)
        self._keys, self._normalize = [key if key in self._images.gives else "hq" for key in keys], normalize
        self.files, self.gives = self._images.files, (*self._images.gives, "aug1", "aug2")

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = self._images[index]
        first, second = (_scaled(self._augment(_as_image(sample[key])), self._normalize) for key in self._keys)
        return sample | {"aug1": first, "aug2": second}
