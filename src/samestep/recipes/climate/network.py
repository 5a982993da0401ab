"""DeepLabv3+ with a modified Xception backbone and a decoder of transposed convolutions."""

import torch
from torch import Tensor, nn

from samestep.recipes.climate.layout import CLASSES


def _conv(inputs: int, outputs: int, size: int = 1, stride: int = 1, dilation: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, dilation * (size // 2), dilation, groups, bias=False)


def _separable(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    return nn.Sequential(_conv(inputs, inputs, 3, stride, dilation, groups=inputs), _conv(inputs, outputs))


def _up(inputs: int, outputs: int) -> nn.ConvTranspose2d:
    return nn.ConvTranspose2d(inputs, outputs, 3, stride=2, padding=1, output_padding=1, bias=False)


def _activated(layer: nn.Module, channels: int) -> nn.Sequential:
    return nn.Sequential(layer, nn.BatchNorm2d(channels), nn.ReLU(inplace=True))


def _init_kaiming(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)


class WideningBlock(nn.Module):
    """The entry and exit blocks. No batch norm follows the last convolution, and no ReLU follows the sum."""

    def __init__(self, inputs: int, inner: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _activated(_separable(inputs, inner), inner),
            _separable(inner, outputs),
            nn.BatchNorm2d(outputs),
            _separable(outputs, outputs, stride),
        )
        self.shortcut = nn.Sequential(_conv(inputs, outputs, stride=stride), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.shortcut(x))


class MiddleBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _activated(_separable(channels, channels), channels),
            _activated(_separable(channels, channels), channels),
            _separable(channels, channels),
            nn.BatchNorm2d(channels),
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + x).relu_()


class Xception(nn.Module):
    def __init__(self, inputs: int, widths: dict[int, int], middle_blocks: int) -> None:
        super().__init__()
        w = widths
        self.stem = nn.Sequential(
            _activated(_conv(inputs, w[32], 3, stride=2), w[32]), _activated(_conv(w[32], w[64], 3), w[64])
        )
        self.entry = nn.ModuleList(
            WideningBlock(w[a], w[b], w[b], stride=2) for a, b in ((64, 128), (128, 256), (256, 728))
        )
        self.middle = nn.Sequential(*(MiddleBlock(w[728]) for _ in range(middle_blocks)))
        tail = ((1024, 1536), (1536, 1536), (1536, 2048))
        self.exit = nn.Sequential(
            WideningBlock(w[728], w[728], w[1024], stride=1),
            *(_activated(_separable(w[a], w[b], dilation=2), w[b]) for a, b in tail),
        )
        _init_kaiming(self)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The features at stride 16 and at stride 4."""
        x = low_level = self.entry[0](self.stem(x)).relu_()
        for block in self.entry[1:]:
            x = block(x).relu_()
        return self.exit(self.middle(x)), low_level


class PooledBranch(nn.Module):
    """A scale and shift stand in for batch norm, which one value for each channel could not feed."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = _conv(inputs, outputs)
        self.scale = nn.Parameter(torch.ones(outputs))
        self.shift = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        pooled = self.conv(x.mean((2, 3), keepdim=True)).flatten(1)
        pooled = torch.addcmul(self.shift, pooled, self.scale).relu_().to(x.dtype)
        # Laid out as the other branches are, or joining them would undo channels-last.
        return pooled[:, None, None].repeat(1, *x.shape[2:], 1).permute(0, 3, 1, 2)


class Pyramid(nn.Module):
    """Atrous spatial pyramid pooling."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        kernels = ((1, 1), (3, 6), (3, 12), (3, 18))
        self.branches = nn.ModuleList(
            _activated(_conv(inputs, outputs, size, dilation=dilation), outputs) for size, dilation in kernels
        )
        _init_kaiming(self.branches)
        self.pooled = PooledBranch(inputs, outputs)
        self.merge = _activated(_conv(5 * outputs, outputs), outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(torch.cat([*(branch(x) for branch in self.branches), self.pooled(x)], 1))


class Decoder(nn.Module):
    def __init__(self, channels: int, low_level_inputs: int, low_level: int) -> None:
        super().__init__()
        self.low_level = _activated(_conv(low_level_inputs, low_level), low_level)
        self.rise = nn.Sequential(*(_activated(_up(channels, channels), channels) for _ in range(2)))
        self.fuse = nn.Sequential(
            _activated(_conv(channels + low_level, channels, 3), channels),
            _activated(_conv(channels, channels, 3), channels),
            nn.Conv2d(channels, channels, 1),
        )
        self.head = nn.Sequential(_activated(_up(channels, channels), channels), _up(channels, len(CLASSES)))

    def forward(self, x: Tensor, low_level: Tensor) -> Tensor:
        return self.head(self.fuse(torch.cat([self.rise(x), self.low_level(low_level)], 1)))


class DeepCam(nn.Module):
    """From N×C×H×W fields to N×3×H×W logits, where H and W are multiples of 16. The defaults are the published net."""

    def __init__(self, inputs: int = 16, width: float = 1.0, middle_blocks: int = 16) -> None:
        super().__init__()
        # Keyed by the published channel counts. Multiples of 8 suit vector units.
        published = (32, 48, 64, 128, 256, 728, 1024, 1536, 2048)
        w = {count: max(16, 8 * round(count * width / 8)) for count in published}
        self.backbone = Xception(inputs, w, middle_blocks)
        self.pyramid = Pyramid(w[2048], w[256])
        self.decoder = Decoder(w[256], w[128], w[48])

    def forward(self, fields: Tensor) -> Tensor:
        features, low_level = self.backbone(fields)
        return self.decoder(self.pyramid(features), low_level)
