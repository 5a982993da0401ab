"""`samestep predict` for a diffusion: new images, or restorations of small and damaged ones."""

from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

import samestep
from samestep.recipes.common.images import list_images, open_rgb
from samestep.recipes.graph.diffusion.data import to_bytes, to_signed
from samestep.recipes.graph.diffusion.process import Denoiser, Method, Process, Sampling, Start, conditioned
from samestep.recipes.graph.photos import as_answer
from samestep.serving import Answer, Predictor

Strength = Annotated[float, Field(ge=0, le=1)]

_PIXELS_A_PASS = 256 * 256
_NO_INPUT = "this model draws images from noise alone, so give it no input"


class Samples(Predictor):
    """Draws `count` images from an unconditional diffusion. It takes no input."""

    writes_files = True

    def __init__(
        self,
        network: nn.Module,
        process: Process,
        size: PositiveInt,
        count: PositiveInt = 16,
        seed: NonNegativeInt = 0,
        steps: PositiveInt = 50,
        method: Method = "ancestral",
        start: Start = "random",
    ) -> None:
        self._network, self._size, self._seed = network, size, seed
        self._sampling = Sampling(process, steps, method, start)
        self._numbers = {Path(f"sample-{number:04d}"): number for number in range(count)}
        self.batch_size = max(_PIXELS_A_PASS // size**2, 1)

    def find(self, folder: Path) -> Sequence[Path]:
        raise samestep.InputError(f"{folder}: {_NO_INPUT}.")

    def without_input(self) -> Sequence[Path]:
        return list(self._numbers)

    def read(self, path: Path) -> int:
        if path not in self._numbers:
            raise samestep.SampleError(path, _NO_INPUT)
        return self._numbers[path]

    def answer(self, samples: Sequence[int]) -> Sequence[Answer]:
        seeds = [(self._seed, number) for number in samples]
        noise = _noise_source(seeds, self._size, self._size, _device_of(self._network))
        return [_as_answer(image) for image in self._sampling(self._network, noise)]


class Restorations(Predictor):
    """Enlarges and restores images with a conditional diffusion, in overlapping tiles of the training `size`."""

    writes_files = True

    def __init__(
        self,
        network: nn.Module,
        process: Process,
        size: PositiveInt,
        scale: PositiveInt = 2,
        corruption: tuple[Strength, Strength] = (0.0, 0.0),
        seed: NonNegativeInt = 0,
        steps: PositiveInt = 50,
        method: Method = "ancestral",
        start: Start = "random",
    ) -> None:
        if size % scale:
            raise samestep.InputError(f"{size} is no multiple of the scale, {scale}.", key="size")
        self._network, self._size, self._scale, self._seed = network, size, scale, seed
        self._corruption = torch.tensor([corruption], device=_device_of(network))
        self._sampling = Sampling(process, steps, method, start)

    def find(self, folder: Path) -> Sequence[Path]:
        return list_images(folder)

    def read(self, path: Path) -> Tensor:
        return to_signed(open_rgb(path))

    def answer(self, samples: Sequence[Tensor]) -> Sequence[Answer]:
        return [_as_answer(self._restore(small.to(self._corruption.device))) for small in samples]

    def _restore(self, small: Tensor) -> Tensor:
        height, width = small.shape[1:]
        side, scale = self._size // self._scale, self._scale
        small = functional.pad(small[None], (0, max(side - width, 0), 0, max(side - height, 0)), "replicate")
        noise = _noise_source([(self._seed, 0)], small.shape[2] * scale, small.shape[3] * scale, small.device)
        return self._sampling(self._tiled(small), noise)[0, :, : height * scale, : width * scale]

    def _tiled(self, small: Tensor) -> Denoiser:
        """The tiles are blended at every step, so that neighbours settle on the same picture and leave no seam."""
        size, scale, side = self._size, self._scale, self._size // self._scale
        corners = list(product(*(_starts(length, side) for length in small.shape[2:])))
        ramp = torch.arange(1.0, size + 1, device=small.device)
        window = torch.minimum(ramp, ramp.flip(0)).outer(torch.minimum(ramp, ramp.flip(0)))
        at_once = max(_PIXELS_A_PASS // size**2, 1)

        def denoise(noisy: Tensor, time: Tensor) -> Tensor:
            total, weight = None, torch.zeros_like(noisy[0, 0])
            for group in (corners[first : first + at_once] for first in range(0, len(corners), at_once)):
                conditions = torch.cat([_square(small, top, left, side) for top, left in group])
                tiles = torch.cat([_square(noisy, top * scale, left * scale, size) for top, left in group])
                network = conditioned(self._network, conditions, self._corruption.expand(len(group), -1))
                predictions = network(tiles, time.expand(len(group))) * window
                if total is None:
                    total = noisy.new_zeros(1, predictions.shape[1], *noisy.shape[2:])
                for (top, left), prediction in zip(group, predictions, strict=True):
                    _square(total, top * scale, left * scale, size).add_(prediction)
                    _square(weight, top * scale, left * scale, size).add_(window)
            assert total is not None
            return total / weight

        return denoise


def _starts(length: int, side: int) -> list[int]:
    """Of tiles that cover `length` and overlap by at least a quarter."""
    return [*range(0, length - side, max(side * 3 // 4, 1)), length - side]


def _square(images: Tensor, top: int, left: int, side: int) -> Tensor:
    return images[..., top : top + side, left : left + side]


def _device_of(network: nn.Module) -> torch.device:
    return next(network.parameters()).device


def _noise_source(seeds: list[tuple[int, int]], height: int, width: int, device: torch.device) -> Callable[[], Tensor]:
    """A generator for each image, so that none depends on which others are drawn with it."""
    generators = [np.random.default_rng(seed) for seed in seeds]
    shape = (3, height, width)
    return lambda: torch.from_numpy(np.stack([g.standard_normal(shape, np.float32) for g in generators])).to(device)


def _as_answer(image: Tensor) -> Answer:
    return as_answer(to_bytes(image).permute(1, 2, 0).cpu().numpy())
