"""The layers of a cell, in each of the three forms: upstream with and without activated batch norm, and official."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LEAKY_SLOPE = 0.01


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    if all(map(_surely_equal, x.shape[-2:], size)):
        return x
    return F.interpolate(x, tuple(size), mode="bilinear", align_corners=True)


def resize_strided(x: Tensor, size: Sequence[int], stride: int) -> Tensor:
    """Every `stride`th pixel of `resize`. If those include the corners, no others are computed."""
    if stride == 1:
        return resize(x, size)
    if any((side - 1) % stride for side in size):
        return resize(x, size)[..., ::stride, ::stride]
    return resize(x, [(side - 1) // stride + 1 for side in size])


def _surely_equal(side: int | torch.SymInt, other: int | torch.SymInt) -> bool:
    """In a graph that is exported for any size, sides are formulas, and those of the example must not decide."""
    return (
        str(side) == str(other) if isinstance(side, torch.SymInt) or isinstance(other, torch.SymInt) else side == other
    )


def scaled_size(x: Tensor, move: int) -> tuple[int, int]:
    """Its size one level down (1) or up (-1). An odd side stays aligned with its corners: 97, 49, and back to 97."""
    sides = x.shape[-2:]
    height, width = ((side + 1) // 2 if move == 1 else 2 * side - side % 2 for side in sides) if move else sides
    return height, width


def conv(
    inputs: int, outputs: int, kernel: int, *, stride: int = 1, dilation: int = 1, groups: int = 1, bias: bool = False
) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, dilation * (kernel // 2), dilation, groups, bias)
    nn.init.kaiming_normal_(layer.weight)
    return layer


def chain(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


class Zero(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x)


class Subsample(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x[..., ::2, ::2]


class Halve(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return resize(x, scaled_size(x, 1))


@dataclass(frozen=True)
class Layers:
    """Makes the layers of one form. Activated norms are called `abn` and the others `bn`, for patterns to match."""

    official: bool
    abn: bool
    affine: bool
    """For the norms inside a cell that may go without."""
    eps: float
    momentum: float

    def norm(self, channels: int, affine: bool = True) -> nn.BatchNorm2d:
        return nn.BatchNorm2d(channels, self.eps, self.momentum, affine)

    def with_relu(self, layer: nn.Conv2d) -> nn.Sequential:
        return chain(conv=layer, bn=self.norm(layer.out_channels), act=nn.ReLU(inplace=True))

    def activated(self, layer: nn.Conv2d) -> nn.Sequential:
        return chain(conv=layer, **self._abn(layer.out_channels)) if self.abn else self.with_relu(layer)

    def projection(self, inputs: int, outputs: int) -> nn.Sequential:
        if self.abn:
            return self.activated(conv(inputs, outputs, 1))
        return chain(act=nn.ReLU(), conv=conv(inputs, outputs, 1), bn=self.norm(outputs, self.affine))

    def operation(self, name: str, channels: int, stride: int) -> nn.Module:
        match name:
            case "zero":
                return Zero() if stride == 1 else nn.Sequential(Subsample(), Zero())
            case "identity":
                return nn.Identity() if stride == 1 else Subsample()
            case "max_pool":
                return nn.MaxPool2d(3, stride, 1)
            case "avg_pool":
                return nn.AvgPool2d(3, stride, 1, count_include_pad=False)
            case "sep3" | "sep5":
                return nn.Sequential(*(self._separable(channels, int(name[-1]), s, 1) for s in (stride, 1)))
            case _:
                return self._dilated(channels, int(name[-1]), stride)

    def _abn(self, channels: int, affine: bool = True) -> dict[str, nn.Module]:
        return {"abn": self.norm(channels, affine), "act": nn.LeakyReLU(LEAKY_SLOPE, inplace=True)}

    def _split_conv(self, channels: int, kernel: int, stride: int, dilation: int) -> dict[str, nn.Module]:
        depthwise = conv(channels, channels, kernel, stride=stride, dilation=dilation, groups=channels)
        return {"depthwise": depthwise, "pointwise": conv(channels, channels, 1)}

    def _separable(self, channels: int, kernel: int, stride: int, dilation: int) -> nn.Sequential:
        convs = self._split_conv(channels, kernel, stride, dilation)
        return chain(act=nn.ReLU(), **convs, bn=self.norm(channels, self.affine))

    def _dilated(self, channels: int, kernel: int, stride: int) -> nn.Sequential:
        if self.official:
            halve = {"halve": Halve()} if stride == 2 else {}
            dense = conv(channels, channels, kernel, dilation=2 // stride)
            return chain(act=nn.ReLU(), **halve, conv=dense, bn=self.norm(channels, self.affine))
        if self.abn:
            return chain(**self._split_conv(channels, kernel, stride, 2), **self._abn(channels, self.affine))
        return self._separable(channels, kernel, stride, 2)
