"""Enlarging image files tile by tile, so that the network's memory does not grow with the image."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

import samestep
from samestep.recipes.common.images import list_images, open_rgb
from samestep.recipes.graph.photos import as_answer
from samestep.recipes.graph.super_resolution.bicubic import Pixels
from samestep.serving import Answer, Predictor

_FADE = 8
"""Input pixels over which a tile gives way to the next. It hides what a network sees beyond the margin."""


class Upscale(Predictor):
    """Writes each image as `network` enlarges it, in tiles of `tile` input pixels that see `margin` more all round."""

    writes_files = True

    def __init__(
        self, network: nn.Module, tile: Annotated[int, Field(ge=_FADE)] = 256, margin: NonNegativeInt = 24
    ) -> None:
        self.network, self.tile, self.margin = network, tile, margin
        self.device = next(network.parameters(), torch.empty(0)).device

    def find(self, folder: Path) -> Sequence[Path]:
        return list_images(folder)

    def read(self, path: Path) -> Pixels:
        return np.array(open_rgb(path))

    def answer(self, samples: Sequence[Pixels]) -> Sequence[Answer]:
        return [as_answer(self.enlarge(image)) for image in samples]

    def enlarge(self, image: Pixels) -> Pixels:
        def network(tile: Tensor) -> Tensor:
            result = self.network(tile.to(self.device)[None] / 255)
            _check_enlarged(tile, result)
            return result[0].float().cpu()

        def strip(rows: Tensor) -> Tensor:
            return torch.cat(list(self._in_tiles(network, rows, dim=2)), dim=2)

        strips = self._in_tiles(strip, torch.from_numpy(image).permute(2, 0, 1), dim=1)
        return torch.cat([(rows.clamp(0, 1) * 255).round().byte().permute(1, 2, 0) for rows in strips]).numpy()

    def _in_tiles(self, enlarge: Callable[[Tensor], Tensor], image: Tensor, dim: int) -> Iterator[Tensor]:
        """The result along one dimension, in consecutive pieces."""
        length, overhang = image.shape[dim], None
        for start in range(0, length, self.tile):
            stop = min(start + self.tile + _FADE, length)
            first, last = max(start - self.margin, 0), min(stop + self.margin, length)
            result = enlarge(image.narrow(dim, first, last - first))
            scale = result.shape[dim] // (last - first)
            piece = result.narrow(dim, (start - first) * scale, (stop - start) * scale)
            if overhang is not None:
                size = overhang.shape[dim]
                share = ((torch.arange(size) + 0.5) / size).reshape(-1, *[1] * (image.dim() - 1 - dim))
                piece.narrow(dim, 0, size).lerp_(overhang, 1 - share)
            piece, overhang = piece.tensor_split([self.tile * scale], dim)
            yield piece


def _check_enlarged(tile: Tensor, result: object) -> None:
    shape = tuple(result.shape) if isinstance(result, Tensor) else ()
    scale = shape[-1] // tile.shape[2] if shape else 0
    if not scale or shape != (1, 3, scale * tile.shape[1], scale * tile.shape[2]):
        raise samestep.InputError(
            "upscale needs a network that enlarges RGB images by a whole factor. This one turned the shape "
            f"{(1, *tile.shape)} into {shape or f'a {type(result).__name__}'}."
        )
