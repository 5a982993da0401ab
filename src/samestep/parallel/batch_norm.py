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
        self._group = world.subgroup(group_size)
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
        # Gradients cross between micro-batches here, so each must carry its weight across.
        factor = context.shared.gradient_factor
        factor = factor if isinstance(factor, Tensor) else gradient.new_full((), factor)
        total = context.shared.add_up(torch.where(factor == 0, 0, gradient * factor))
        return torch.where(factor == 0, 0, total / factor), None
