"""An image that is too large for one pass, in tiles."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

_MOST_PIXELS, _SIDE = 2**22, 1024
_CONTEXT = 128  # in pixels as the network sees them
_LARGEST_STRIDE = 32


def in_tiles(classify: Callable[[Tensor], Tensor], image: Tensor, side: int | None, least_scale: float) -> Tensor:
    """Each tile is run with a margin round it, whose result is dropped. Without a `side`, most images stay whole."""
    height, width = image.shape[-2:]
    if side is None and height * width <= _MOST_PIXELS:
        return classify(image)
    side = side or _SIDE
    margin = _LARGEST_STRIDE * math.ceil(min(_CONTEXT / least_scale, _SIDE / 2) / _LARGEST_STRIDE)
    labels = torch.empty(height, width, dtype=torch.uint8)
    for top, left in itertools.product(range(0, height, side), range(0, width, side)):
        above, before = min(top, margin), min(left, margin)
        window = classify(image[:, top - above : top + side + margin, left - before : left + side + margin])
        labels[top : top + side, left : left + side] = window[above : above + side, before : before + side]
    return labels
