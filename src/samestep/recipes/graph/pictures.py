"""Ways to look at a state name that belong to no family."""

from typing import Literal

import torch
from torch import Tensor

import samestep
from samestep.recipes.common.images import IMAGENET_MEAN, IMAGENET_STD
from samestep.recipes.graph.parts import Part


class Image(Part):
    """A grid of N×H×W, N×C×H×W or N×T×C×H×W images. `range` is what black and white are; 3 channels are kept."""

    def __init__(
        self, range: tuple[float, float] | Literal["imagenet", "auto"] = (0.0, 1.0), frames: list[int] | None = None
    ) -> None:
        super().__init__()
        if isinstance(range, tuple) and range[0] == range[1]:
            raise samestep.InputError("black and white must differ.", key="range")
        self._range, self._frames = range, frames

    def forward(self, images: Tensor) -> Tensor:
        if images.dim() == 5:
            images = (images if self._frames is None else images[:, self._frames]).flatten(0, 1)
        if images.dim() not in (3, 4):
            raise samestep.InputError(f"a tensor of shape {tuple(images.shape)} is no batch of images.")
        images = images.unsqueeze(1) if images.dim() == 3 else images[:, : 3 if images.shape[1] >= 3 else 1]
        images = images / 255 if images.dtype == torch.uint8 and self._range == (0, 1) else images.float()
        if self._range == "imagenet":
            mean, std = (images.new_tensor(values).reshape(3, 1, 1) for values in (IMAGENET_MEAN, IMAGENET_STD))
            return images * std + mean
        low, high = images.nan_to_num(0, 0, 0).aminmax() if self._range == "auto" else self._range
        return (images - low) / (high - low)  # type: ignore[operator]


class Histogram(Part):
    """A line in `histograms.jsonl`."""

    def forward(self, values: Tensor) -> None:
        self.log_histogram("", values)
