"""Giving a task's layers faster forward passes, for as long as it is trained."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from samestep.tuning import activations, convolutions


@contextlib.contextmanager
def faster_layers(task: nn.Module) -> Iterator[None]:
    found = convolutions.faster_forwards(task) | activations.faster_forwards(task)
    changed = {layer: forward for layer, forward in found.items() if "forward" not in vars(layer)}
    for layer, forward in changed.items():
        layer.forward = functools.partial(_when_training, forward, layer)  # unlike a closure, it follows a deep copy
    try:
        yield
    finally:
        for layer in changed:
            vars(layer).pop("forward", None)


def _when_training(forward: Callable[[Any, Tensor], Tensor], layer: Any, *args: Any, **kwargs: Any) -> Tensor:
    x = args[0] if len(args) == 1 and not kwargs else None
    if (
        type(x) is Tensor
        and x.dim() == 4
        and x.numel()
        and torch.is_grad_enabled()
        and not (
            torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()
        )
        and x.dtype in (torch.float32, torch.float64)
    ):
        return forward(layer, x)
    return type(layer).forward(layer, *args, **kwargs)
