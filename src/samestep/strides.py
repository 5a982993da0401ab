"""How a tensor lies in memory."""

import torch
from torch import Tensor


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The layout that autograd gives a gradient: the parameter's own, unless that has gaps or overlaps."""
    return torch.empty_like(tensor, device="meta").stride()


def is_dense(tensor: Tensor) -> bool:
    return tensor.stride() == dense_strides(tensor)
