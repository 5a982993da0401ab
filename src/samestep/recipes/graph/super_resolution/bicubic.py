"""Bicubic resizing as MATLAB's `imresize` does it, which is how published scores shrink their images."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""Height × width × channels."""


def resize(image: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """Height first, and 8-bit images are rounded after each pass: only then are the public small images matched."""
    return _resize_rows(_resize_rows(image, height).swapaxes(0, 1), width).swapaxes(0, 1)


def cubic(distance: NDArray[np.float64]) -> NDArray[np.float64]:
    """Keys' kernel with a = −0.5."""
    d = np.abs(distance)
    return np.where(d <= 1, (1.5 * d - 2.5) * d * d + 1, np.where(d < 2, ((-0.5 * d + 2.5) * d - 4) * d + 2, 0))


def _resize_rows(image: NDArray[Any], count: int) -> NDArray[Any]:
    sources, weights = _taps(len(image), count)
    rows = np.einsum("ot,otx->ox", weights, image.reshape(len(image), -1)[sources])
    if image.dtype == np.uint8:
        rows = np.floor(rows + 0.5).clip(0, 255)
    return rows.astype(image.dtype).reshape(count, *image.shape[1:])


@functools.lru_cache(maxsize=64)
def _taps(before: int, after: int) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """For each new pixel, the old ones that it is made of, and their weights."""
    stretch = max(before / after, 1)  # a wider kernel when shrinking, against aliasing
    centres = (np.arange(after)[:, None] + 0.5) * before / after - 0.5
    sources = np.floor(centres - 2 * stretch).astype(np.int64) + 1 + np.arange(int(np.ceil(4 * stretch)))
    weights = cubic((sources - centres) / stretch)
    sources %= 2 * before
    return np.minimum(sources, 2 * before - 1 - sources), weights / weights.sum(1, keepdims=True)
