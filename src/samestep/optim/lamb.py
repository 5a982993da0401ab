"""LAMB (You et al., 2019), as NVIDIA Apex's FusedLAMB computes it with its defaults."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samestep.optim.fused import Extents, by_dtype, descend, ends_as_in_whole, laid_out_as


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
        self.extents: Extents | None = None
        """Set where those parts must get the bits of whole tensors."""
        self.grad_norm: Tensor | None = None
        """The norm of all gradients, if the caller knows it; this optimiser may hold only some of them."""
        self.found_inf: Tensor | None = None
        """If it is set, the device skips the step where it is 1, so that the host need not know."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        norm, limit = self.grad_norm, self.defaults["max_grad_norm"]
        if norm is None and (found := [p.grad for g in self.param_groups for p in g["params"] if p.grad is not None]):
            norm = torch.linalg.vector_norm(self.norms(found))
        divisor = (norm / limit).clamp(min=1) if limit and norm is not None else None
        as_whole = self.norms is whole_norms or self.extents is not None
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + (1 if self.found_inf is None else 1 - self.found_inf.long())
            others = []
            for parameter in (p for p in group["params"] if p.grad is not None):
                if not (state := self.state[parameter]):
                    state.update(exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
                if self.found_inf is None and as_whole and _suits_fused_kernel(parameter):
                    self._update_in_cache(group, divisor, parameter, state)
                else:
                    others.append(parameter)
            if self.found_inf is not None:
                for own in by_dtype(others):
                    self._update_or_skip(group, own, divisor, self.found_inf)
            elif others:
                self._update(group, others, divisor)

    def state_dict(self) -> dict[str, Any]:
        stored = super().state_dict()
        for group in (group for group in stored["param_groups"] if "step" in group):
            group["step"] = int(group["step"])  # it may have been counted on the device
        return stored

    def _update_in_cache(
        self, group: dict[str, Any], divisor: Tensor | None, parameter: Any, state: dict[str, Tensor]
    ) -> None:
        """On the CPU, one tensor at a time is thrice as fast."""
        move = parameter * decay if (decay := group["weight_decay"]) else torch.zeros_like(parameter)
        scale = None if divisor is None or divisor == 1 else divisor.float()
        extents = {move: self.extents[parameter]} if self.extents and parameter in self.extents else {}
        _add_directions(group, [move], [parameter], [state], torch.tensor(float(group["step"])), scale, None, extents)
        size, length = self.norms([parameter, move]).tolist() if decay else (0, 0)
        parameter.add_(move, alpha=-group["lr"] * (size / length if size > 0 and length > 0 else 1))

    def _update_or_skip(
        self, group: dict[str, Any], parameters: list[Any], divisor: Tensor | None, found_inf: Tensor
    ) -> None:
        decay = group["weight_decay"]
        moves = list(torch._foreach_mul(parameters, decay)) if decay else list(map(torch.empty_like, parameters))
        if not decay:  # not a product with 0, as a weight may be infinite
            torch._foreach_zero_(moves)
        states, scale = [self.state[p] for p in parameters], None if divisor is None else divisor.float()
        _add_directions(group, moves, parameters, states, group["step"].float(), scale, found_inf)
        if decay:
            self._apply_trust_ratios(parameters, moves)
        descend(parameters, moves, [], group["lr"], 0.0, found_inf)

    def _apply_trust_ratios(self, parameters: list[Any], directions: list[Tensor]) -> None:
        weights, moves = self.norms(parameters), self.norms(directions)
        torch._foreach_mul_(directions, torch.where((weights > 0) & (moves > 0), weights / moves, 1.0).unbind())

    def _update(self, group: dict[str, Any], parameters: list[Any], divisor: Tensor | None) -> None:
        (beta1, beta2), decay, step = group["betas"], group["weight_decay"], group["step"]
        means = [self.state[parameter]["exp_avg"] for parameter in parameters]
        squares = [self.state[parameter]["exp_avg_sq"] for parameter in parameters]
        gradients: Any = [parameter.grad for parameter in parameters]
        if divisor is not None:
            # A weight without dimensions would take the divisor's type.
            gradients = [
                each.to(p.dtype) for each, p in zip(torch._foreach_div(gradients, divisor), parameters, strict=True)
            ]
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
            self._apply_trust_ratios(parameters, directions)
        torch._foreach_add_(parameters, directions, alpha=-group["lr"])


def _suits_fused_kernel(parameter: Any) -> bool:
    """The two ways round differently, so the parameter alone decides: its gradient's strides vary with the cluster."""
    is_dense = parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)
    return parameter.is_cpu and parameter.dtype == torch.float32 and is_dense


def _add_directions(
    group: dict[str, Any],
    moves: list[Tensor],
    parameters: list[Any],
    states: list[dict[str, Tensor]],
    step: Tensor,
    scale: Tensor | None,
    found_inf: Tensor | None,
    extents: Extents | None = None,
) -> None:
    """Adam with a rate of -1 adds its direction to each move. It divides the gradients by `scale`, in place."""
    gradients = [laid_out_as(parameter, parameter.grad) for parameter in parameters]
    columns = [moves, gradients, *([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq"))]
    with ends_as_in_whole(columns, extents or {}) as (moves, gradients, means, squares):
        torch._fused_adam_(
            moves,
            gradients,
            means,
            squares,
            [],
            [step] * len(moves),
            lr=-1.0,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=0.0,
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
            grad_scale=scale,
            found_inf=found_inf,
        )
