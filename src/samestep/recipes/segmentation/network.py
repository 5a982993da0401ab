"""Auto-DeepLab (Liu et al., CVPR 2019): a stem, searched cells, ASPP and a decoder."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from samestep.recipes.segmentation.architecture import TAPPED_CELL, Architecture
from samestep.recipes.segmentation.layers import Layers, chain, conv, resize, resize_strided, scaled_size


@dataclass(frozen=True)
class Widths:
    filters: int = 32
    """Channels of a block at level 0; each further level doubles them."""
    states: int = 5
    """How many of a cell's last states are joined as its output."""
    stem: int = 128
    aspp: int = 256
    skip: int = 48
    decoder: int = 256


@dataclass(frozen=True)
class Head:
    dilations: tuple[int, ...] = (6, 12, 18)
    pooling: bool = True
    """Whether ASPP has its branch of the global mean."""
    aspp_momentum: float | None = None
    dropout: tuple[float, float] = (0.5, 0.1)
    aspp_eps: float | None = None


def drop_path(x: Tensor, keep: float) -> Tensor:
    if keep == 1:
        return x
    return x * x.new_empty(len(x), 1, 1, 1).bernoulli_(keep).div_(keep)


class Cell(nn.Module):
    def __init__(
        self,
        layers: Layers,
        rows: list[tuple[int, str]],
        inputs: tuple[int, int],
        channels: int,
        move: int,
        states: int,
    ) -> None:
        """`move` is the change of level: 1 halves the sides, and -1 doubles them."""
        super().__init__()
        strides = layers.official and move == 1
        self.resizing = 0 if strides else move
        self.num_joined = states
        self.sources = [source for source, _ in rows]
        self.projects_earlier = inputs[0] != channels
        self.is_linear_first = layers.abn
        # Upstream owns this projection even where it never runs, and its parameter counts include it.
        if self.projects_earlier or not layers.official:
            self.project_earlier = layers.projection(inputs[0], channels)
        self.project_last = layers.projection(inputs[1], channels)
        self.operations = nn.ModuleList(
            layers.operation(name, channels, 2 if strides and source < 2 else 1) for source, name in rows
        )

    def forward(self, earlier: Tensor, last: Tensor, keep: float = 1.0) -> Tensor:
        size = scaled_size(last, self.resizing)
        states = [
            self._project(self.project_earlier, earlier, size) if self.projects_earlier else resize(earlier, size),
            self._project(self.project_last, last, size),
        ]
        for row in range(0, len(self.sources), 2):
            first, second = (drop_path(self.operations[r](states[self.sources[r]]), keep) for r in (row, row + 1))
            states.append(first + second)
        return torch.cat([resize(state, states[-1].shape[-2:]) for state in states[-self.num_joined :]], dim=1)

    def _project(self, projection: nn.Sequential, x: Tensor, size: tuple[int, int]) -> Tensor:
        if not self.is_linear_first:
            return projection(resize(x, size))
        # A 1×1 convolution commutes with resizing, and leaves a fraction of the channels to resize.
        convolve, normalize, activate = projection
        return activate(normalize(resize(convolve(x), size)))


class Aspp(nn.Module):
    def __init__(self, layers: Layers, inputs: int, width: int, head: Head) -> None:
        super().__init__()
        layers = replace(layers, momentum=head.aspp_momentum or layers.momentum, eps=head.aspp_eps or layers.eps)
        convs = [conv(inputs, width, 1), *(conv(inputs, width, 3, dilation=d) for d in head.dilations)]
        self.branches = nn.ModuleList(map(layers.activated, convs))
        self.pooled = layers.activated(conv(inputs, width, 1)) if head.pooling else None
        self.merge = layers.activated(conv((len(convs) + head.pooling) * width, width, 1))

    def forward(self, x: Tensor) -> Tensor:
        branches = [branch(x) for branch in self.branches]
        if self.pooled is not None:
            pooled = self.pooled(x.mean((2, 3), keepdim=True)).expand_as(branches[0])
            branches.append(pooled.contiguous(memory_format=torch.channels_last))
        return self.merge(torch.cat(branches, dim=1))


class Decoder(nn.Module):
    def __init__(
        self, layers: Layers, tapped: int, widths: Widths, num_classes: int, dropout: tuple[float, float]
    ) -> None:
        super().__init__()
        self.skip = layers.with_relu(conv(tapped, widths.skip, 1))
        self.head = chain(
            first=layers.with_relu(conv(widths.aspp + widths.skip, widths.decoder, 3)),
            first_dropout=nn.Dropout(dropout[0]),
            second=layers.with_relu(conv(widths.decoder, widths.decoder, 3)),
            second_dropout=nn.Dropout(dropout[1]),
            classify=conv(widths.decoder, num_classes, 1, bias=True),
        )

    def forward(self, context: Tensor, tapped: Tensor) -> Tensor:
        return self.head(torch.cat([resize(context, tapped.shape[-2:]), self.skip(tapped)], dim=1))


class AutoDeepLab(nn.Module):
    def __init__(
        self,
        architecture: Architecture,
        layers: Layers,
        widths: Widths,
        num_classes: int,
        head: Head,
    ) -> None:
        super().__init__()
        half = widths.stem // 2
        self.stem = nn.ModuleList(
            layers.activated(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=not layers.official))
            for inputs, outputs, stride in ((3, half, 2), (half, half, 1), (half, widths.stem, 2))
        )
        self.cells = nn.ModuleList()
        outputs = [half, widths.stem]
        for before, level in zip((0, *architecture.path), architecture.path, strict=False):
            channels, inputs = widths.filters * 2**level, (outputs[-2], outputs[-1])
            self.cells.append(Cell(layers, architecture.inputs, inputs, channels, level - before, widths.states))
            outputs.append(widths.states * channels)
        self.aspp = Aspp(layers, outputs[-1], widths.aspp, head)
        self.decoder = Decoder(layers, outputs[2 + TAPPED_CELL], widths, num_classes, head.dropout)

    def forward(self, images: Tensor, drop_rate: float = 0.0, stride: int = 1) -> Tensor:
        """Logits for every `stride`th pixel of the normalised `images`.

        `drop_rate` is the last cell's; earlier cells drop less.
        """
        earlier = self.stem[1](self.stem[0](images))
        last = self.stem[2](earlier)
        for index, cell in enumerate(self.cells):
            keep = 1 - drop_rate * (index + 1) / len(self.cells) if self.training else 1.0
            earlier, last = last, cell(earlier, last, keep)
            if index == TAPPED_CELL:
                tapped = last
        # Softmax and the losses want whole planes, and the logits are cheap to rearrange while they are small.
        return resize_strided(self.decoder(self.aspp(last), tapped).contiguous(), images.shape[-2:], stride)
