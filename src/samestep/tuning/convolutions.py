"""Other ways to train the channels-last convolutions that PyTorch is slow at on the CPU. Shapes alone choose them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from samestep.tuning.weight_gradients import Convolution, by_taps, by_winograd

# With less, moving the data about costs what the products save.
_CHANNELS_FOR_TAPS, _CHANNELS_FOR_WINOGRAD, _SIDE_FOR_WINOGRAD = 128, 32, 12


@contextlib.contextmanager
def faster_convolutions(task: nn.Module) -> Iterator[None]:
    changed = {layer: forward for layer in task.modules() if (forward := _faster_forward(layer)) is not None}
    for layer, forward in changed.items():
        layer.forward = functools.partial(_when_training, forward, layer)  # unlike a closure, it follows a deep copy
    try:
        yield
    finally:
        for layer in changed:
            vars(layer).pop("forward", None)


def _faster_forward(layer: Any) -> Callable[[Any, Tensor], Tensor] | None:
    if type(layer) not in (nn.Conv2d, nn.ConvTranspose2d) or "forward" in vars(layer) or layer.kernel_size == (1, 1):
        return None
    weight = layer._parameters.get("weight")
    is_plain = type(weight) is nn.Parameter and layer.padding_mode == "zeros" and isinstance(layer.padding, tuple)
    if not (is_plain and weight.is_cpu and weight.stride(1) == 1):
        return None
    if layer.groups == 1:
        fewest = _CHANNELS_FOR_WINOGRAD if _suits_winograd(layer) else _CHANNELS_FOR_TAPS
        is_slow = min(weight.shape[:2]) >= fewest and torch.backends.cpu.get_cpu_capability() == "AVX2"
        return _with_own_weight_gradient if is_slow else None
    (side, other_side), (dilation, other_dilation) = layer.kernel_size, layer.dilation
    keeps_size = (
        side == other_side and side % 2 and layer.stride == (1, 1) and layer.padding == (side // 2 * dilation,) * 2
    )
    is_depthwise = layer.groups == layer.in_channels and not layer.transposed
    return _on_interleaved_grids if is_depthwise and keeps_size and dilation == other_dilation > 1 else None


def _suits_winograd(layer: Convolution) -> bool:
    return (
        not layer.transposed
        and layer.kernel_size == (3, 3)
        and layer.stride == layer.padding == layer.dilation == (1, 1)
    )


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


def _with_own_weight_gradient(layer: Convolution, x: Tensor) -> Tensor:
    tiled = _suits_winograd(layer) and min(x.shape[2:]) >= _SIDE_FOR_WINOGRAD
    if layer.weight.requires_grad and (tiled or min(layer.weight.shape[:2]) >= _CHANNELS_FOR_TAPS):
        return _OwnWeightGradient.apply(x, layer.weight, layer.bias, layer, tiled)
    return type(layer).forward(layer, x)  # type: ignore[arg-type]


class _OwnWeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: Any, tiled: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.layer, ctx.tiled = layer, tiled
        ctx.geometry = (layer.stride, layer.padding, layer.dilation, layer.transposed, layer.output_padding, 1)
        return torch.convolution(x, weight, bias, *ctx.geometry)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        """Made of differentiable operators, so that a gradient penalty works."""
        (x, weight), (for_x, _, for_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
        dy = dy.contiguous(memory_format=torch.channels_last)
        dx = (
            torch.ops.aten.convolution_backward(dy, x, weight, None, *ctx.geometry, [True, False, False])[0]
            if for_x
            else None
        )
        dy, x = dy.permute(0, 2, 3, 1), x.permute(0, 2, 3, 1)
        coarse, fine = (x, dy) if ctx.layer.transposed else (dy, x)
        dw = by_winograd(dy, x) if ctx.tiled else by_taps(coarse, fine, ctx.layer)
        return dx, dw, dy.sum((0, 1, 2)) if for_bias else None, None, None


def _on_interleaved_grids(layer: nn.Conv2d, x: Tensor) -> Tensor:
    """A depthwise convolution with dilation d has no fast backward kernel, but is an undilated one on d×d grids."""
    d, (images, _, height, width) = layer.dilation[0], x.shape
    x = x.permute(0, 2, 3, 1)
    if height % d or width % d:
        x = nn.functional.pad(x, (0, 0, 0, -width % d, 0, -height % d))
    grids = x.unflatten(2, (-1, d)).unflatten(1, (-1, d)).permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
    y = nn.functional.conv2d(grids.permute(0, 3, 1, 2), layer.weight, layer.bias, 1, "same", 1, layer.groups)
    y = y.permute(0, 2, 3, 1).unflatten(0, (images, d, d)).permute(0, 3, 1, 4, 2, 5).reshape(*x.shape[:3], -1)
    y = y[:, :height, :width] if height % d or width % d else y
    return y.permute(0, 3, 1, 2).contiguous(memory_format=torch.channels_last)
