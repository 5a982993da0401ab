"""The encoders that turn an actor's history, or a lane piece's points, into one vector."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from samestep.recipes.forecasting.versions import Version


class Dense(nn.Module):
    """Linear, LayerNorm, ReLU."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)
        self.norm = nn.LayerNorm(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.linear(x)).relu_()


def dense_stack(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(Dense(inputs, outputs) for inputs, outputs in pairwise(widths)))


class ConvNorm(nn.Module):
    """A convolution over time and a one-group norm, on (actors, steps, channels).

    It is computed as a matrix product. Convolution kernels are planned anew for each shape, and the number of actors
    changes with every batch.
    """

    def __init__(self, inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
        self.norm = nn.GroupNorm(1, outputs)

    def forward(self, x: Tensor) -> Tensor:
        kernel, stride, steps = self.conv.kernel_size[0], self.conv.stride[0], x.shape[1]
        if kernel == 1:
            windows = x[:, ::stride]
        else:
            padded = F.pad(x, (0, 0, kernel // 2, kernel // 2))
            windows = torch.cat([padded[:, tap : tap + steps : stride] for tap in range(kernel)], 2)
        y = F.linear(windows, self.conv.weight.transpose(1, 2).flatten(1))
        shape = y.shape[1:]
        return F.layer_norm(y, shape, self.norm.weight.expand(shape), self.norm.bias.expand(shape), self.norm.eps)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.first = ConvNorm(inputs, outputs, stride=stride)
        self.second = ConvNorm(outputs, outputs)
        self.shortcut = ConvNorm(inputs, outputs, 1, stride) if inputs != outputs or stride != 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()


def _doubled(x: Tensor) -> Tensor:
    """Linear upsampling in time, corners not aligned. PyTorch's own has no deterministic backward on CUDA."""
    source = (torch.arange(2 * x.shape[1], device=x.device, dtype=x.dtype) / 2 - 0.25).clamp(0, x.shape[1] - 1)
    weights = (1 - (source[:, None] - torch.arange(x.shape[1], device=x.device)).abs()).clamp(min=0)
    return torch.bmm(weights.expand(len(x), -1, -1), x)


class ActorEncoder(nn.Module):
    """A feature pyramid over time."""

    def __init__(self, version: Version, width: int) -> None:
        super().__init__()
        widths = [width // 4 * 2**stage for stage in range(version.actor_stages)]
        self.stages = nn.ModuleList(
            nn.Sequential(Residual(inputs, outputs, 2 if stage else 1), Residual(outputs, outputs))
            for stage, (inputs, outputs) in enumerate(pairwise([version.actor_channels, *widths]))
        )
        self.laterals = nn.ModuleList(ConvNorm(inputs, width) for inputs in widths)
        self.output = Residual(width, width)

    def forward(self, x: Tensor) -> Tensor:
        levels = []
        for stage, lateral in zip(self.stages, self.laterals, strict=True):
            x = stage(x)
            levels.append(lateral(x))
        x = levels.pop()
        for finer in reversed(levels):
            x = finer + _doubled(x)
        return self.output(x)[:, -1]


class PointBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.local = dense_stack(width, width, width)
        self.joint = Dense(2 * width, width)
        self.output = Dense(width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        points = self.local(x)
        # The pooled half is the same for every point, so it is projected once.
        own, pooled = self.joint.linear.weight.chunk(2, 1)
        joint = F.linear(points, own) + F.linear(points.max(1, keepdim=True).values, pooled, self.joint.linear.bias)
        return self.norm(x + self.output(self.joint.norm(joint).relu_()))


class LaneEncoder(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.input = Dense(channels, width)
        self.blocks = nn.Sequential(PointBlock(width), PointBlock(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.blocks(self.input(x)).max(1).values
