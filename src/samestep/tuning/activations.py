"""In-place activations whose gradient needs their input. Autograd copies it first, so out of place is a pass less."""

import functools
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

_OUT_OF_PLACE: dict[type, Callable[[Tensor], Tensor]] = {
    nn.ReLU6: F.relu6,
    nn.SiLU: F.silu,
    nn.Hardswish: F.hardswish,
    nn.Mish: F.mish,
}


def faster_forwards(task: nn.Module) -> dict[nn.Module, Callable[[Any, Tensor], Tensor]]:
    """Only right after a batch norm in a sequence, where no other code holds the input and could see it change."""
    uses = Counter(module for _, module in task.named_modules(remove_duplicate=False))
    return {
        layer: functools.partial(_out_of_place, norm)
        for sequence in uses
        if isinstance(sequence, nn.Sequential) and type(sequence).forward is nn.Sequential.forward
        for norm, layer in pairwise(sequence)
        if type(norm) is nn.BatchNorm2d and type(layer) in _OUT_OF_PLACE and layer.inplace and uses[layer] == 1
    }


def _out_of_place(norm: nn.Module, layer: Any, x: Tensor) -> Tensor:
    is_watched = norm._forward_hooks or layer._forward_pre_hooks or layer._forward_hooks
    return type(layer).forward(layer, x) if is_watched or not x.requires_grad else _OUT_OF_PLACE[type(layer)](x)
