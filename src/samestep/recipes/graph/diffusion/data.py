"""Square tiles of photos in [-1, 1], alone or with a small, corrupted copy to restore them from."""

import io
import math
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter
from pydantic import PositiveInt
from torch import Tensor

import samestep
from samestep.recipes.graph.hold_out import Share
from samestep.recipes.graph.parts import Dataset
from samestep.recipes.graph.photos import find_photos, read_pixels


def to_signed(pixels: np.ndarray | Image.Image) -> Tensor:
    return torch.from_numpy(np.array(pixels)).permute(2, 0, 1) / 127.5 - 1


def to_bytes(images: Tensor) -> Tensor:
    return ((images.float() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


def corrupt(image: Image.Image, jpeg: float, blur: float) -> Image.Image:
    """Each strength runs from 0 to 1."""
    image.save(stream := io.BytesIO(), "JPEG", quality=round(15 + 60 * (1 - jpeg)))
    return Image.open(stream).filter(ImageFilter.GaussianBlur(1.5 * blur))


class Tiles(Dataset):
    """Tiles of a folder's images as `hq`, in [-1, 1]; with `scale`, also a corrupted `lq` and its `corruption`."""

    def __init__(
        self,
        data: Path,
        training: bool = True,
        hold_out: bool = False,
        size: PositiveInt = 256,
        resize: PositiveInt | None = None,
        scale: PositiveInt | None = None,
        flip: bool = True,
        limit: PositiveInt | None = None,
        val_share: Share = 0.1,
    ) -> None:
        if resize is not None and resize < size:
            raise samestep.InputError(f"a tile of {size} px does not fit an image of {resize} px.", key="resize")
        if scale is not None and size % scale:
            raise samestep.InputError(f"{size} is no multiple of the scale, {scale}.", key="size")
        self._files = find_photos(data, training, hold_out, val_share).files[:limit]
        self._training, self._size, self._resize, self._scale, self._flip = training, size, resize, scale, flip
        self.gives = ("hq",) if scale is None else ("hq", "lq", "corruption")

    def __len__(self) -> int:
        return len(self._files)

    def file_of(self, index: int) -> str:
        return str(self._files[index])

    def __getitem__(self, index: int) -> dict[str, Any]:
        tile = self._cut(read_pixels(str(self._files[index]), self._size, self._resize))
        if self._scale is None:
            return {"hq": to_signed(tile)}
        strengths = [1 - math.cos(math.pi * random.random() / 2) for _ in range(2)]  # mostly mild
        side = self._size // self._scale
        small = corrupt(Image.fromarray(tile).resize((side, side), Image.Resampling.BICUBIC), *strengths)
        return {"hq": to_signed(tile), "lq": to_signed(small), "corruption": torch.tensor(strengths)}

    def _cut(self, pixels: np.ndarray) -> np.ndarray:
        room = [side - self._size for side in pixels.shape[:2]]
        top, left = (random.randint(0, spare) if self._training else spare // 2 for spare in room)
        tile = pixels[top : top + self._size, left : left + self._size]
        return tile[:, ::-1] if self._training and self._flip and random.random() < 0.5 else tile
