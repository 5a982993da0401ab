"""Wide linear layers and products through oneDNN, on the processors where `mm` does not use the widest vectors."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# Below these, arranging the operands costs much of what the wider vectors gain.
_FEWEST_FEATURES, _FEWEST_ROWS, _FEWEST_PRODUCTS = 192, 64, 1 << 24


def outruns_mm() -> bool:
    """`mm` is MKL's, which keeps to AVX2 on AMD's processors. oneDNN takes AVX-512 wherever there is some."""
    info = Path("/proc/cpuinfo")
    is_amd = info.exists() and "AuthenticAMD" in info.read_text()
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkl.is_available()


def is_available() -> bool:
    return bool(torch.backends.mkldnn.is_available()) and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def mm(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, for float32 matrices."""
    return _Product.apply(left, right.T, None)


def faster_forwards(task: nn.Module) -> dict[nn.Module, Callable[[Any, Tensor], Tensor]]:
    if not is_available():
        return {}
    # GPT-2's linear layer holds its weight the other way round.
    kinds = (nn.Linear, getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None))
    return {
        layer: forward
        for layer in task.modules()
        if next(kind for kind in type(layer).__mro__ if not kind.__name__.startswith("FSDP")) in kinds
        if (weight := layer._parameters.get("weight")) is not None and min(weight.shape) >= _FEWEST_FEATURES
    }


def forward(layer: Any, x: Tensor) -> Tensor:
    """Chosen at each call, since the layer may have been changed or pruned."""
    weight, bias = layer._parameters.get("weight"), layer._parameters.get("bias")
    is_plain = "bias" in layer._parameters and all(
        type(tensor) in (Tensor, nn.Parameter) and _is_plain(tensor)
        for tensor in (x, weight, *[bias] * (bias is not None))
    )
    if is_plain and weight.dim() == 2 and x.dim() >= 2:
        weight, rows = weight if isinstance(layer, nn.Linear) else weight.T, x.shape[:-1].numel()
        fits = x.shape[-1] == weight.shape[1] and (bias is None or bias.shape == weight.shape[:1])
        if fits and rows >= _FEWEST_ROWS and rows * weight.numel() >= _FEWEST_PRODUCTS:
            return _Product.apply(x, weight, bias)
    return type(layer).forward(layer, x)


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and tensor.layout == torch.strided and not tensor.is_nested


class _Product(torch.autograd.Function):
    """`F.linear`. Its backward pass is made of itself, so that a gradient penalty works."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        for_x, for_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        ctx.is_turned = not weight.is_contiguous()
        weight = weight if weight.T.is_contiguous() else weight.contiguous()
        bias = None if bias is None else bias.contiguous()
        y = torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
        return y.detach()  # no view, or the caller could not write to it

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        is_batched = torch._C._functorch.is_legacy_batchedtensor(dy) or torch._C._are_functorch_transforms_active()
        product: Any = nn.functional.linear if is_batched else _Product.apply
        dx, dw, rows = product(dy, weight.T, None) if for_x else None, None, dy.reshape(-1, dy.shape[-1])
        if for_weight:  # in the weight's own layout
            columns = x.reshape(-1, x.shape[-1]).T
            dw = product(columns, rows.T, None).T if ctx.is_turned else product(rows.T, columns, None)
        return dx, dw, rows.sum(0) if for_bias else None
