"""Batch norm whose statistics span a group of processes, on any device. PyTorch's own takes only GPU tensors."""

import contextlib
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from samestep.parallel.world import World


class SharedStatistics(TorchFunctionMode):
    """Takes over the call to `batch_norm` inside a layer, so that subclasses keep whatever else they do."""

    def __init__(self, world: World, group_size: int) -> None:
        super().__init__()
        self._world = world
        self._group, self._group_size = world.subgroup(group_size), group_size
        self._is_enabled = False
        self.gradient_factor: Tensor | float = 1.0
        """What this process will multiply the gradients of its present micro-batch by, after backward."""

    @contextlib.contextmanager
    def enabled(self) -> Iterator[None]:
        """Only in a step's passes, which all processes make together."""
        self._is_enabled = True
        try:
            yield
        finally:
            self._is_enabled = False

    def install(self, layer: nn.Module) -> None:
        def forward(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            with self:
                return type(layer).forward(layer, *args, **kwargs)

        layer.forward = MethodType(torch.compiler.disable(forward), layer)  # unlike a closure, it follows a deep copy

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._batch_norm if function is F.batch_norm else function)(*args, **(kwargs or {}))

    def add_up(self, tensor: Tensor) -> Tensor:
        self._world.all_reduce(tensor, self._group)
        return tensor

    def gather(self, row: Tensor) -> Tensor:
        self._world.all_gather(rows := row.new_empty(self._group_size, len(row)), row, self._group)
        return rows

    def add_up_gradient(self, gradient: Tensor) -> Tensor:
        """Gradients cross between micro-batches here, so each must carry its weight across."""
        factor = self.gradient_factor
        if isinstance(factor, Tensor):
            is_zero = factor == 0
            return (self.add_up((gradient * factor).masked_fill_(is_zero, 0)) / factor).masked_fill_(is_zero, 0)
        if factor == 0:
            return self.add_up(torch.zeros_like(gradient)).zero_()
        return self.add_up(gradient) if factor == 1 else self.add_up(gradient * factor) / factor

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not training or not self._is_enabled:
            return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
        if input.is_cuda:
            return _OnGpu.apply(input, weight, bias, running_mean, running_var, momentum, eps, self)
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        own_variance, own_mean = (s.double() for s in torch.var_mean(wide, [0, *range(2, wide.dim())], correction=0))
        moments = torch.stack([torch.ones_like(own_mean), own_mean, own_variance + own_mean.square()])
        count, total, squares = _AddUp.apply(moments * (input.numel() // input.shape[1]), self)
        mean = total / count
        variance = (squares / count - mean.square()).clamp(min=0)
        if running_mean is not None and running_var is not None:
            with torch.no_grad():
                running_mean.lerp_(mean.to(running_mean.dtype), momentum)
                running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        shape = (-1, *[1] * (input.dim() - 2))
        return torch.addcmul(shift.to(wide.dtype).view(shape), wide, scale.to(wide.dtype).view(shape)).to(input.dtype)


class _AddUp(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, moments: Tensor, shared: SharedStatistics) -> Tensor:
        context.shared = shared
        return shared.add_up(moments.clone())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return context.shared.add_up_gradient(gradient.clone(memory_format=torch.contiguous_format)), None


def _dense(tensor: Tensor) -> Tensor:
    formats = (torch.channels_last, torch.channels_last_3d)
    return tensor if any(tensor.is_contiguous(memory_format=each) for each in formats) else tensor.contiguous()


class _OnGpu(torch.autograd.Function):
    """With the fused kernels that `SyncBatchNorm` calls, which exist only for GPUs."""

    @staticmethod
    def forward(
        context: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        momentum: float,
        eps: float,
        shared: SharedStatistics,
    ) -> Tensor:
        input, channels = _dense(input), input.shape[1]
        mean, inverse = torch.batch_norm_stats(input, eps)
        rows = shared.gather(torch.cat([mean, inverse, mean.new_full((1,), input.numel() // channels)]))
        means, inverses, counts = rows.split([channels, channels, 1], 1)
        whole_counts = counts[:, 0].to(torch.int32)
        counts = counts[:, 0].to(counts.dtype if running_mean is None else running_mean.dtype)
        mean, inverse = torch.batch_norm_gather_stats_with_counts(
            input, means, inverses, running_mean, running_var, momentum, eps, counts
        )
        context.save_for_backward(input, weight, mean, inverse, whole_counts)
        context.shared = shared
        return torch.batch_norm_elemt(input, weight, bias, mean, inverse, eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (input, weight, mean, inverse, counts), wanted = context.saved_tensors, context.needs_input_grad[:3]
        gradient, for_input = _dense(gradient), None
        total, moment, for_weight, for_bias = torch.batch_norm_backward_reduce(
            gradient, input, mean, inverse, weight, *wanted
        )
        if wanted[0]:
            total, moment = context.shared.add_up_gradient(torch.stack([total, moment]))
            scale = None if weight is None else weight.to(mean.dtype)
            for_input = torch.batch_norm_backward_elemt(gradient, input, mean, inverse, scale, total, moment, counts)
        return for_input, for_weight if wanted[1] else None, for_bias if wanted[2] else None, *[None] * 5
