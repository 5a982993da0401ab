"""Dropout draws its mask in the order of its input's memory. This keeps the mask that the task would have as built."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def row_order_forwards(task: nn.Module) -> dict[nn.Module, Callable[[Any, Tensor], Tensor]]:
    return {layer: _drop_in_row_order for layer in task.modules() if type(layer) is nn.Dropout}


def _drop_in_row_order(layer: nn.Dropout, x: Tensor) -> Tensor:
    if not (layer.training and layer.p) or x.is_contiguous() or not x.is_contiguous(memory_format=torch.channels_last):
        return nn.Dropout.forward(layer, x)
    dropped = F.dropout(x.contiguous(), layer.p)
    return x.copy_(dropped) if layer.inplace else dropped.contiguous(memory_format=torch.channels_last)
