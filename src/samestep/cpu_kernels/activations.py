"""In-place activations whose gradient needs their input. Autograd copies it first, so out of place is a pass less."""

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
    """Only right after a batch norm and in a sequence's own pass: other code could hold the input and see it change."""
    return {
        sequence: _run_sequence
        for sequence in task.modules()
        if isinstance(sequence, nn.Sequential) and type(sequence).forward is nn.Sequential.forward
        if any(_copies_input(*pair) for pair in pairwise(sequence))
    }


def _copies_input(before: nn.Module | None, layer: Any) -> bool:
    return type(before) is nn.BatchNorm2d and type(layer) in _OUT_OF_PLACE and layer.inplace


def _run_sequence(sequence: nn.Sequential, x: Tensor) -> Tensor:
    before = None
    for layer in sequence:
        if _copies_input(before, layer) and x.requires_grad and not _is_watched(before, layer):
            x = _OUT_OF_PLACE[type(layer)](x)
        else:
            x = layer(x)
        before = layer
    return x


def _is_watched(norm: Any, layer: nn.Module) -> bool:
    hooks = (layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks)
    return any((*hooks, norm._forward_hooks, "forward" in vars(layer), nn.modules.module._has_any_global_hook()))
