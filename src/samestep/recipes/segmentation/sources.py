"""What every layout comes down to: a list of images, each with a way to get its labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from samestep import InputError, SampleError
from samestep.recipes.common.folders import PackedPaths
from samestep.recipes.common.images import cached_rgb, image_files
from samestep.recipes.segmentation.masks import MaskReader


class Source(Protocol):
    @property
    def files(self) -> PackedPaths: ...

    def read(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """An H×W×3 image and H×W labels, both uint8."""

    def labels(self, index: int) -> np.ndarray: ...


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
    files: PackedPaths
    masks: PackedPaths
    reader: MaskReader

    def labels(self, index: int) -> np.ndarray:
        return self.reader.read(self.masks[index])

    def read(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        file, mask = self.files[index], self.masks[index]
        pixels, values = cached_rgb(file), self.labels(index)
        if pixels.shape[:2] != values.shape:
            raise SampleError(mask, f"the mask is {size_text(values)}, but its image {file} is {size_text(pixels)}")
        return pixels, values


def size_text(array: np.ndarray) -> str:
    return f"{array.shape[1]}×{array.shape[0]}"


def refuse_missing(kind: str, missing: Sequence[tuple[object, object]]) -> None:
    """`missing` holds pairs of a file that is there and the one that should go with it."""
    if missing:
        more = f" {len(missing) - 1} more are missing too." if len(missing) > 1 else ""
        raise InputError(f"{missing[0][0]}: its {kind} is missing; expected {missing[0][1]}.{more}")


def require_images(folder: Path) -> list[str]:
    if not (files := image_files(folder)):
        raise InputError(f"{folder} holds no images.")
    return files
