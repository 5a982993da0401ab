"""What every layout comes down to: a list of images, each with a way to get its labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from samestep import InputError, SampleError
from samestep.recipes.common.images import open_rgb
from samestep.recipes.segmentation.masks import LabelMap, read_mask


class Source(Protocol):
    @property
    def files(self) -> list[Path]: ...

    def read(self, index: int) -> tuple[Image.Image, np.ndarray]:
        """An RGB image, and uint8 labels of the same size."""


class Layout(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def classes(self) -> Sequence[str]: ...

    @property
    def unscored(self) -> Sequence[int]:
        """The classes whose label is ignored."""

    def split(self, name: str, *, training: bool) -> Source: ...


@dataclass(frozen=True)
class MaskFiles:
    files: list[Path]
    masks: list[Path]
    label_map: LabelMap

    def read(self, index: int) -> tuple[Image.Image, np.ndarray]:
        file, mask = self.files[index], self.masks[index]
        image, values = open_rgb(file), read_mask(mask)
        height, width = values.shape
        if image.size != (width, height):
            raise SampleError(
                mask, f"the mask is {width}×{height}, but its image {file} is {image.width}×{image.height}"
            )
        return image, self.label_map.apply(values, mask)


def refuse_missing(kind: str, missing: list[tuple[Path, object]]) -> None:
    """`missing` holds pairs of a file that is there and the one that should go with it."""
    if missing:
        more = f" {len(missing) - 1} more are missing too." if len(missing) > 1 else ""
        raise InputError(f"{missing[0][0]}: its {kind} is missing; expected {missing[0][1]}.{more}")


def require_files(files: list[Path], folder: Path) -> list[Path]:
    if not files:
        raise InputError(f"{folder} holds no images.")
    return files
