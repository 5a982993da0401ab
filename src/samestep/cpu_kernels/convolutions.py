"""Other ways to train the channels-last convolutions that PyTorch is slow at on the CPU. Shapes alone choose them."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samestep.cpu_kernels import linear
from samestep.cpu_kernels.weight_gradients import Convolution, Geometry, by_taps, by_winograd


class _Limits(NamedTuple):
    """Beyond them, moving the data about costs what the products save."""

    fewest_channels_for_winograd: float
    shortest_side_for_winograd: float
    fewest_channels_for_taps: int
    most_pixels_for_unstrided_taps: float
    fewest_channels_on_wider_side: int = 0  # but for transposed layers, which PyTorch is slower at
    uses_onednn: bool = False


# Measured on AMD Zen and Intel Ice Lake. On other CPUs, the gradients are left to PyTorch.
_LIMITS = {"AVX2": _Limits(32, 12, 128, math.inf), "AVX512": _Limits(128, 7, 128, 1024)}
# Where `mm` has half of oneDNN's rate, only oneDNN's own products beat its convolution. Measured on AMD's family 26.
_ONEDNN_LIMITS = _Limits(
    fewest_channels_for_winograd=math.inf,
    shortest_side_for_winograd=math.inf,
    fewest_channels_for_taps=256,
    most_pixels_for_unstrided_taps=1024,
    fewest_channels_on_wider_side=512,
    uses_onednn=True,
)


def faster_forwards(task: nn.Module, *, uses_onednn: bool) -> dict[nn.Module, Callable[[Any, Tensor], Tensor]]:
    uses_onednn = uses_onednn and linear.is_available()
    limits = _ONEDNN_LIMITS if uses_onednn else _LIMITS.get(torch.backends.cpu.get_cpu_capability())
    forward = functools.partial(_forward, limits)
    return {layer: forward for layer in task.modules() if _faster_forward(limits, layer) is not None}


def _forward(limits: _Limits | None, layer: Any, x: Tensor) -> Tensor:
    """Chosen at each call, since the layer may have been changed or pruned."""
    return (_faster_forward(limits, layer) or type(layer).forward)(layer, x)


def _faster_forward(limits: _Limits | None, layer: Any) -> Callable[[Any, Tensor], Tensor] | None:
    if type(layer) not in (nn.Conv2d, nn.ConvTranspose2d) or layer.kernel_size == (1, 1):
        return None
    weight = layer._parameters.get("weight")
    is_plain = type(weight) is nn.Parameter and layer.padding_mode == "zeros" and isinstance(layer.padding, tuple)
    is_plain = is_plain and weight.shape[2:] == layer.kernel_size and "_conv_forward" not in layer.__dict__
    if not (is_plain and weight.is_cpu and weight.stride(1) == 1):
        return None
    if layer.groups == 1:
        return functools.partial(_with_own_weight_gradient, limits) if limits and _is_wide(limits, layer) else None
    (side, other_side), (dilation, other_dilation) = layer.kernel_size, layer.dilation
    keeps_size = (
        side == other_side and side % 2 and layer.stride == (1, 1) and layer.padding == (side // 2 * dilation,) * 2
    )
    is_depthwise = layer.groups == layer.in_channels and not layer.transposed
    return _on_interleaved_grids if is_depthwise and keeps_size and dilation == other_dilation > 1 else None


def _is_wide(limits: _Limits, layer: Convolution) -> bool:
    narrower, wider = sorted(layer.weight.shape[:2])
    if _suits_winograd(layer) and narrower >= limits.fewest_channels_for_winograd:
        return True
    return narrower >= limits.fewest_channels_for_taps and (
        layer.transposed or wider >= limits.fewest_channels_on_wider_side
    )


def _suits_winograd(layer: Convolution) -> bool:
    return (
        not layer.transposed
        and layer.kernel_size == (3, 3)
        and layer.stride == layer.padding == layer.dilation == (1, 1)
    )


def _with_own_weight_gradient(limits: _Limits, layer: Convolution, x: Tensor) -> Tensor:
    tiled = _suits_winograd(layer) and min(x.shape[2:]) >= limits.shortest_side_for_winograd
    suits_taps = min(layer.weight.shape[:2]) >= limits.fewest_channels_for_taps and (
        layer.stride != (1, 1) or x.numel() // x.shape[1] <= limits.most_pixels_for_unstrided_taps
    )
    if limits.uses_onednn and not (x.dtype == torch.float32 and torch.backends.mkldnn.enabled):
        suits_taps = False
    if layer.weight.requires_grad and (tiled or suits_taps):
        return _OwnWeightGradient.apply(x, layer.weight, layer.bias, layer, tiled, limits.uses_onednn)
    return type(layer).forward(layer, x)  # type: ignore[arg-type]


class _OwnWeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: Any, tiled: bool, uses_onednn: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.layer, ctx.tiled = Geometry.of(layer), tiled  # it may be changed and called again before backward
        ctx.uses_onednn = uses_onednn
        ctx.geometry = (layer.stride, layer.padding, layer.dilation, layer.transposed, layer.output_padding, 1)
        return torch.convolution(x, weight, bias, *ctx.geometry)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        """Made of differentiable operators, so that a gradient penalty works."""
        (x, weight), (for_x, _, for_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
        if torch._C._functorch.is_legacy_batchedtensor(dy) or torch._C._are_functorch_transforms_active():
            # A vectorised Jacobian. Its fallback for this operator needs all three results.
            dx, dw, db = torch.ops.aten.convolution_backward(dy, x, weight, [dy.shape[1]], *ctx.geometry, [True] * 3)
            return dx, dw, db if for_bias else None, None, None, None
        dy = dy.contiguous(memory_format=torch.channels_last)
        dx = (
            torch.ops.aten.convolution_backward(dy, x, weight, None, *ctx.geometry, [True, False, False])[0]
            if for_x
            else None
        )
        dy, x = dy.permute(0, 2, 3, 1), x.permute(0, 2, 3, 1)
        coarse, fine = (x, dy) if ctx.layer.transposed else (dy, x)
        dw = by_winograd(dy, x) if ctx.tiled else by_taps(coarse, fine, ctx.layer, uses_onednn=ctx.uses_onednn)
        return dx, dw, dy.sum((0, 1, 2)) if for_bias else None, None, None, None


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
