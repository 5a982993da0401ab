"""ESRGAN's discriminator, under BasicSR's names."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

import samestep

_WIDTHS = (1, 2, 4, 8, 8)
_STRIDE = 2 ** len(_WIDTHS)
_GROUPS = 8


class VggDiscriminator(nn.Module):
    """ESRGAN's VGG-style discriminator: one logit for each image of about `size` pixels a side."""

    def __init__(
        self,
        width: PositiveInt = 64,
        size: Annotated[int, Field(ge=_STRIDE)] = 128,
        norm: Literal["batch", "group"] = "batch",
        extra_stage: bool = False,
    ) -> None:
        super().__init__()
        if norm == "group" and width % _GROUPS:
            raise samestep.InputError(f"group norm needs a multiple of {_GROUPS}, not {width}.", key="width")
        widths = (*_WIDTHS, _WIDTHS[-1]) if extra_stage else _WIDTHS
        self._stride = 2 ** len(widths)
        self.conv0_0 = nn.Conv2d(3, width, 3, padding=1)
        self._layers = [f"{stage}_{half}" for stage in range(len(widths)) for half in (0, 1)][1:]
        before = width
        for layer in self._layers:
            after, halves = width * widths[int(layer[0])], layer.endswith("1")
            self.add_module(f"conv{layer}", nn.Conv2d(before, after, 3 + halves, 1 + halves, padding=1, bias=False))
            self.add_module(f"bn{layer}", nn.BatchNorm2d(after) if norm == "batch" else nn.GroupNorm(_GROUPS, after))
            before = after
        self._grid = max(size // self._stride, 1)
        self.linear1 = nn.Linear(before * self._grid**2, 100)
        self.linear2 = nn.Linear(100, 1)

    def forward(self, images: Tensor) -> Tensor:
        if min(images.shape[-2:]) < self._stride:
            height, width = images.shape[-2:]
            raise samestep.InputError(
                f"The discriminator needs {self._stride} pixels a side, and got {width}×{height}."
            )
        x = F.leaky_relu(self.conv0_0(images), 0.2, inplace=True)
        for layer in self._layers:
            x = F.leaky_relu(getattr(self, f"bn{layer}")(getattr(self, f"conv{layer}")(x)), 0.2, inplace=True)
        if x.shape[-2:] != (self._grid, self._grid):  # such as the whole images of a validation set
            x = F.adaptive_avg_pool2d(x, self._grid)
        return self.linear2(F.leaky_relu(self.linear1(x.flatten(1)), 0.2))
