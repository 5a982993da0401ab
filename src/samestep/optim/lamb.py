"""LAMB (You et al., 2019), as NVIDIA Apex's FusedLAMB computes it with its defaults."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def whole_norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors))


class Lamb(torch.optim.Optimizer):
    """Adam's direction, rescaled for each tensor to the size of its weights. It never waits for the device."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float | None = 1.0,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "max_grad_norm": max_grad_norm}
        super().__init__(params, defaults)
        self.norms: Callable[[list[Tensor]], Tensor] = whole_norms
        """Replaced where each process holds only a part of every tensor."""
        self.grad_norm: Tensor | None = None
        """The norm of all gradients, if the caller knows it; this optimiser may hold only some of them."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        norm, limit = self.grad_norm, self.defaults["max_grad_norm"]
        if norm is None and (found := [p.grad for g in self.param_groups for p in g["params"] if p.grad is not None]):
            norm = torch.linalg.vector_norm(self.norms(found))
        divisor = (norm / limit).clamp(min=1) if limit and norm is not None else None
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            others = []
            for parameter in (p for p in group["params"] if p.grad is not None):
                if not (state := self.state[parameter]):
                    state.update(exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
                if self.norms is whole_norms and _suits_fused_kernel(parameter):
                    _update_in_cache(group, divisor, parameter, state["exp_avg"], state["exp_avg_sq"])
                else:
                    others.append(parameter)
            if others:
                self._update(group, others, divisor)

    def _update(self, group: dict[str, Any], parameters: list[Any], divisor: Tensor | None) -> None:
        (beta1, beta2), decay, step = group["betas"], group["weight_decay"], group["step"]
        means = [self.state[parameter]["exp_avg"] for parameter in parameters]
        squares = [self.state[parameter]["exp_avg_sq"] for parameter in parameters]
        gradients: Any = [parameter.grad for parameter in parameters]
        if divisor is not None:
            gradients = torch._foreach_div(gradients, divisor)
        torch._foreach_lerp_(means, gradients, 1 - beta1)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - beta2)
        del gradients
        directions = list(torch._foreach_div(squares, 1 - beta2**step))
        torch._foreach_sqrt_(directions)
        torch._foreach_add_(directions, group["eps"])
        torch._foreach_reciprocal_(directions)
        torch._foreach_mul_(directions, means)
        torch._foreach_div_(directions, 1 - beta1**step)
        if decay:  # without decay there is no trust ratio either
            torch._foreach_add_(directions, parameters, alpha=decay)
            weights, moves = self.norms(parameters), self.norms(directions)
            torch._foreach_mul_(directions, torch.where((weights > 0) & (moves > 0), weights / moves, 1.0).unbind())
        torch._foreach_add_(parameters, directions, alpha=-group["lr"])


def _suits_fused_kernel(parameter: Any) -> bool:
    """The two ways round differently, so the parameter alone decides: its gradient's strides vary with the cluster."""
    is_dense = parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)
    return parameter.is_cpu and parameter.dtype == torch.float32 and is_dense


def _update_in_cache(
    group: dict[str, Any], divisor: Tensor | None, parameter: Any, mean: Tensor, square: Tensor
) -> None:
    """On the CPU, one tensor at a time is thrice as fast. Adam with a rate of -1 adds its direction to `move`."""
    (beta1, beta2), decay = group["betas"], group["weight_decay"]
    move = parameter * decay if decay else torch.zeros_like(parameter)
    gradient = parameter.grad
    if gradient.stride() != parameter.stride():  # the kernel walks memory in a straight line
        gradient = torch.empty_like(parameter).copy_(gradient)
    scale = None if divisor is None or divisor == 1 else divisor.float()  # the kernel divides the gradient in place
    settings = {
        "beta1": beta1,
        "beta2": beta2,
        "weight_decay": 0.0,
        "eps": group["eps"],
        "amsgrad": False,
        "maximize": False,
    }
    step = torch.tensor(float(group["step"]))
    torch._fused_adam_([move], [gradient], [mean], [square], [], [step], lr=-1.0, grad_scale=scale, **settings)
    size, length = whole_norms([parameter, move]).tolist() if decay else (0, 0)
    parameter.add_(move, alpha=-group["lr"] * (size / length if size > 0 and length > 0 else 1))
