"""How a tensor lies in memory."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

Strides = list[tuple[nn.Parameter, tuple[int, ...]]]


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The layout that autograd gives a gradient: the parameter's own, unless that has gaps or overlaps."""
    return torch.empty_like(tensor, device="meta").stride()


def is_dense(tensor: Tensor) -> bool:
    return tensor.stride() == dense_strides(tensor)


def strides_to_keep(parameters: Iterable[nn.Parameter]) -> Strides:
    """Those of the dense parameters that have, or may be given, another layout than row order."""
    return [
        (parameter, parameter.stride())
        for parameter in parameters
        if parameter.layout == torch.strided and (parameter.dim() > 3 or not parameter.is_contiguous())
        if is_dense(parameter)
    ]


def restore_strides(kept: Strides) -> None:
    """`weight.data = mask * weight.data`, or another trainer, can change a layout. Fused optimisers would not notice,
    and would pair each weight with another's state."""
    for parameter, strides in kept:
        if parameter.stride() != strides:
            parameter.data = parameter.data.new_empty_strided(parameter.shape, strides).copy_(parameter.data)
