"""Giving a task's layers faster forward passes, for as long as it is trained."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from samestep.cpu_kernels import activations, convolutions, dropout, linear

_FASTER: dict[nn.Module, Callable[[Any, Tensor], Tensor]] = {}


class FasterLayers:
    def __init__(
        self, task: nn.Module | None = None, *, keeps_dropout_masks: bool = False, uses_onednn: bool = False
    ) -> None:
        found: dict[nn.Module, Callable[[Any, Tensor], Tensor]] = {}
        if task is not None:
            found = convolutions.faster_forwards(task, uses_onednn=uses_onednn) | activations.faster_forwards(task)
            found |= dropout.row_order_forwards(task) if keeps_dropout_masks else {}
            found |= linear.faster_forwards(task) if uses_onednn else {}
        self._found = [(layer, forward, _Patch(tuned_forward, layer)) for layer, forward in found.items()]

    def install(self) -> None:
        for layer, forward, patch in self._found:
            _FASTER[layer] = forward
            if not has_own_forward(layer):
                layer.forward = patch

    def remove(self) -> None:
        for layer, _, patch in self._found:
            _FASTER.pop(layer, None)
            if layer.forward is patch:
                del layer.forward


@contextlib.contextmanager
def faster_layers(task: nn.Module, **options: bool) -> Iterator[None]:
    layers = FasterLayers(task, **options)
    layers.install()
    try:
        yield
    finally:
        layers.remove()


def has_own_forward(layer: nn.Module) -> bool:
    return getattr(layer.forward, "__func__", layer) is not getattr(type(layer), "forward", None)


class _Patch(functools.partial[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the layer gets its class's method."""
        return getattr, (self.args[0], "forward")


def tuned_forward(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The forward pass of the layer's class, or a faster one if there is one for this call."""
    x = args[0] if len(args) == 1 and not kwargs else None
    if (
        not torch.compiler.is_compiling()
        and layer in _FASTER
        and type(x) is Tensor
        and not torch._C._are_functorch_transforms_active()
        and _suits(layer, x)
    ):
        return _FASTER[layer](layer, x)
    return type(layer).forward(layer, *args, **kwargs)


def _suits(layer: nn.Module, x: Tensor) -> bool:
    if _FASTER[layer] is linear.forward:
        return _is_ordinary() and bool(torch.backends.mkldnn.enabled) and not torch.overrides.has_torch_function((x,))
    if x.dim() != 4 or type(layer) is nn.Dropout:  # a recomputed mask must be the same
        return x.dim() == 4
    return x.numel() > 0 and x.dtype in (torch.float32, torch.float64) and torch.is_grad_enabled() and _is_ordinary()


def _is_ordinary() -> bool:
    return not (torch.is_autocast_enabled("cpu") or forward_ad._current_level >= 0 or torch.jit.is_tracing())
