"""LARS (You et al., 2017)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samestep.optim.fused import by_dtype, descend, laid_out_as
from samestep.optim.lamb import whole_norms


class Lars(torch.optim.Optimizer):
    """SGD whose step is rescaled, for each tensor with weight decay, to the size of its weights."""

    def __init__(
        self,
        params: Any,
        lr: float = 1.0,
        momentum: float = 0.9,
        weight_decay: float = 1e-6,
        eps: float = 1e-8,
        trust: float = 1e-3,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "eps": eps, "trust": trust}
        super().__init__(params, defaults)
        self.norms: Callable[[list[Tensor]], Tensor] = whole_norms
        """Replaced where each process holds only a part of every tensor."""
        self.found_inf: Tensor | None = None
        """If it is set, the device skips the step where it is 1, so that the host need not know."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if not (parameters := [p for p in group["params"] if p.grad is not None]):
                continue
            if self.found_inf is None:
                moves, velocities = self._moves(group, parameters), self._velocities(parameters)
                torch._foreach_mul_(velocities, group["momentum"])
                torch._foreach_add_(velocities, moves)
                torch._foreach_add_(parameters, velocities, alpha=-group["lr"])
                continue
            for own in by_dtype(parameters):
                moves = list(map(laid_out_as, own, self._moves(group, own)))
                descend(own, moves, self._velocities(own), group["lr"], group["momentum"], self.found_inf)

    def _moves(self, group: dict[str, Any], parameters: list[Any]) -> Any:
        moves: Any = [parameter.grad for parameter in parameters]
        if decay := group["weight_decay"]:
            weights, slopes = self.norms(parameters), self.norms(moves)
            ratios = group["trust"] * weights / (slopes + decay * weights + group["eps"])
            moves = torch._foreach_add(moves, parameters, alpha=decay)
            torch._foreach_mul_(moves, torch.where((weights > 0) & (slopes > 0), ratios, 1.0).unbind())
        return moves

    def _velocities(self, parameters: list[Any]) -> list[Tensor]:
        for parameter in (parameter for parameter in parameters if not self.state[parameter]):
            self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return [self.state[parameter]["momentum_buffer"] for parameter in parameters]
