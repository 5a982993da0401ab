"""The gradient of a convolution's weights as matrix products. Images here are N×H×W×C.

oneDNN's channels-last kernel for it reaches a third to a half of the rate of its other kernels on AVX2. On
AVX-512 it is quick, but its result must be transposed, which for a wide layer takes as long.
"""

import functools
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samestep.cpu_kernels import linear

Convolution = nn.Conv2d | nn.ConvTranspose2d

_POINTS = (0, 1, -1, 0.5, -2)  # with infinity; these round far better than the usual 2 and -2
_TILES_FOR_EACH_THREAD = 96  # so that a piece stays in the cache


class Geometry(NamedTuple):
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: Any
    dilation: tuple[int, ...]
    transposed: bool

    @classmethod
    def of(cls, layer: Convolution) -> "Geometry":
        return cls(layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.transposed)


def _overlap(offset: int, stride: int, fine: int, coarse: int) -> tuple[slice, slice] | None:
    """The coarse positions whose tap at `offset` meets no padding, and the fine positions that it meets."""
    first, last = max(0, -(offset // stride)), min(coarse - 1, (fine - 1 - offset) // stride)
    if last < first:
        return None
    return slice(first, last + 1), slice(first * stride + offset, last * stride + offset + 1, stride)


def by_taps(coarse: Tensor, fine: Tensor, layer: Geometry, *, uses_onednn: bool = False) -> Tensor:
    """One product for each tap. `fine` is a convolution's input, or the gradient of a transposed one's output."""
    geometry = zip((1, 2), layer.kernel_size, layer.stride, map(int, layer.padding), layer.dilation, strict=True)
    rows, columns = (
        [_overlap(tap * dilation - padding, stride, fine.shape[axis], coarse.shape[axis]) for tap in range(taps)]
        for axis, taps, stride, padding, dilation in geometry
    )
    gradient = coarse.new_zeros(coarse.shape[3], len(rows), len(columns), fine.shape[3])
    for (i, row), (j, column) in product(enumerate(rows), enumerate(columns)):
        if row and column:
            left, right = coarse[:, row[0], column[0]].flatten(0, 2), fine[:, row[1], column[1]].flatten(0, 2)
            if uses_onednn:
                gradient[:, i, j] = linear.mm(left.T, right)
            else:
                gradient[:, i, j].addmm_(left.T, right)
    return gradient.permute(0, 3, 1, 2)


@functools.cache
def _transforms(dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Into the products' space from a 4×4 output tile and from a 6×6 input tile, and out of it to 3×3 weights."""

    def powers(count: int) -> Tensor:
        rows = [[point**power for power in range(count)] for point in _POINTS]
        return torch.tensor([*rows, [0] * (count - 1) + [1]], dtype=torch.float64)

    lines = (powers(4), torch.linalg.inv(powers(6)).T.contiguous(), powers(3).T.contiguous())
    return tuple(torch.kron(line, line).to(dtype) for line in lines)  # type: ignore[return-value]


def _pieces(images: int, rows: int, columns: int) -> Iterator[tuple[slice, slice]]:
    """Several images, or some rows of the tiles of one."""
    wanted = _TILES_FOR_EACH_THREAD * torch.get_num_threads()
    together, band = max(wanted // (rows * columns), 1), -(-rows // max(rows * columns // wanted, 1))
    for image, row in product(range(0, images, together), range(0, rows, band)):
        yield slice(image, image + together), slice(row, row + band)


def by_winograd(output_gradient: Tensor, inputs: Tensor) -> Tensor:
    """For a 3×3 kernel with stride and padding 1: Lavin and Gray's F(4×4, 3×3), with a quarter of the products."""
    images, height, width, _ = inputs.shape
    from_output, from_input, to_weights = _transforms(inputs.dtype)
    below, beside = -height % 4, -width % 4
    if below or beside:
        output_gradient = nn.functional.pad(output_gradient, (0, 0, 0, beside, 0, below))
    output_tiles = output_gradient.unfold(1, 4, 4).unfold(2, 4, 4)
    input_tiles = nn.functional.pad(inputs, (0, 0, 1, beside + 1, 1, below + 1)).unfold(1, 6, 4).unfold(2, 6, 4)

    def transformed(matrix: Tensor, tiles: Tensor) -> Tensor:
        return (matrix @ tiles.permute(4, 5, 0, 1, 2, 3).reshape(matrix.shape[1], -1)).view(36, -1, tiles.shape[3])

    total = None
    for piece in _pieces(images, *input_tiles.shape[1:3]):
        left, right = transformed(from_output, output_tiles[piece]).mT, transformed(from_input, input_tiles[piece])
        total = left @ right if total is None else total.baddbmm_(left, right)
    assert total is not None
    gradient = (to_weights @ total.flatten(1)).view(3, 3, *total.shape[1:])
    return gradient.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)
