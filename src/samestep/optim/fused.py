"""PyTorch's fused SGD, Adam and AdamW kernels, called directly.

`torch.optim` calls the same kernels and keeps the same state. But it imports the compiler, which takes seconds at every
start, and its wrappers are a fifth of the step of a small model.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_NO_OPTIONS: dict[str, Any] = {"maximize": False, "grad_scale": None}
_WIDEST_VECTOR = 64

Extents = Mapping[Any, tuple[int, int]]
"""For each shard: how many numbers of the whole tensor lie before it, and how many that has."""


def by_dtype(parameters: list[Any]) -> list[list[Any]]:
    """A kernel takes one type at a time."""
    return [[p for p in parameters if p.dtype == dtype] for dtype in dict.fromkeys(p.dtype for p in parameters)]


def laid_out_as(parameter: Tensor, gradient: Tensor) -> Tensor:
    """A kernel walks memory in a straight line."""
    return gradient if gradient.stride() == parameter.stride() else torch.empty_like(parameter).copy_(gradient)


def descend(
    parameters: list[Any], moves: Any, velocities: list[Tensor], lr: float, momentum: float, found_inf: Tensor
) -> None:
    """SGD's step, which the device leaves out if `found_inf` is 1."""
    settings = {"lr": lr, "momentum": momentum, "weight_decay": 0.0, "nesterov": False, **_NO_OPTIONS}
    kept = velocities if momentum else []
    torch._fused_sgd_(parameters, moves, kept, dampening=0.0, is_first_step=False, found_inf=found_inf, **settings)


class Fused:
    """As much of a `torch.optim.Optimizer` as samestep uses. All parameters have one type and device."""

    def __init__(
        self, kind: str, groups: list[dict[str, Any]], extents: Extents | None = None, **defaults: Any
    ) -> None:
        self._kind, self._extents = kind, extents
        self.defaults = defaults
        self.param_groups = [defaults | group for group in groups]
        self.state: dict[nn.Parameter, dict[str, Tensor]] = {}
        self.found_inf: Tensor | None = None
        self._parameters = [parameter for group in groups for parameter in group["params"]]
        # Adam counts steps for each parameter. As views of one tensor, all are counted by one addition.
        self._counts = torch.zeros(len(self._parameters), dtype=torch.float32, device=self._parameters[0].device)
        self._count_of = dict(zip(self._parameters, self._counts.unbind(), strict=True))

    def step(self) -> None:
        used = [
            [parameter for parameter in group["params"] if parameter.grad is not None] for group in self.param_groups
        ]
        if self._kind != "sgd":
            if sum(map(len, used)) == len(self._parameters):
                self._counts.add_(1 if self.found_inf is None else 1 - self.found_inf)
            elif self.found_inf is None:
                torch._foreach_add_([self._count_of[p] for own in used for p in own], 1)
            else:  # without `alpha`, PyTorch reads the tensor as a number, and so waits for the device
                torch._foreach_add_([self._count_of[p] for own in used for p in own], 1 - self.found_inf, alpha=1)
        for group, parameters in zip(self.param_groups, used, strict=True):
            if parameters:
                self._update(group, parameters)

    def _update(self, group: dict[str, Any], parameters: list[nn.Parameter]) -> None:
        names = (
            ("step", "exp_avg", "exp_avg_sq") if self._kind != "sgd" else ("momentum_buffer",) * bool(group["momentum"])
        )
        columns: list[Any] = [parameters, [p.grad for p in parameters], *self._states(parameters, *names)]
        kernel = self._descend if self._kind == "sgd" else self._adam
        if self._extents and parameters[0].is_cpu:
            with ends_as_in_whole(columns, self._extents) as columns:
                kernel(group, *columns)
        else:
            kernel(group, *columns)

    def _states(self, parameters: list[nn.Parameter], *names: str) -> list[list[Tensor]]:
        states = [self.state.get(parameter) or self._begin(parameter, names) for parameter in parameters]
        return [[state[name] for state in states] for name in names]

    def _begin(self, parameter: nn.Parameter, names: tuple[str, ...]) -> dict[str, Tensor]:
        state = {name: self._count_of[parameter] if name == "step" else torch.zeros_like(parameter) for name in names}
        self.state[parameter] = state
        return state

    def _descend(self, group: dict[str, Any], parameters: list[Any], gradients: list[Any], momenta: Any = ()) -> None:
        settings = {key: group[key] for key in ("lr", "weight_decay", "momentum", "nesterov")} | _NO_OPTIONS
        torch._fused_sgd_(
            parameters, gradients, momenta, dampening=0.0, is_first_step=False, found_inf=self.found_inf, **settings
        )

    def _adam(self, group: dict[str, Any], parameters: list[Any], gradients: list[Any], *states: Any) -> None:
        steps, means, squares = states
        kernel = torch._fused_adamw_ if self._kind == "adamw" else torch._fused_adam_
        settings = {"lr": group["lr"], "weight_decay": group["weight_decay"], "eps": group["eps"], **_NO_OPTIONS}
        beta1, beta2 = group["betas"]
        kernel(
            parameters,
            gradients,
            means,
            squares,
            [],
            steps,
            beta1=beta1,
            beta2=beta2,
            amsgrad=False,
            found_inf=self.found_inf,
            **settings,
        )

    def state_dict(self) -> dict[str, Any]:
        state = {number: self.state[p] for number, p in enumerate(self._parameters) if p in self.state}
        return {"state": state, "param_groups": [{} for _ in self.param_groups]}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        for number, state in stored["state"].items():
            parameter = self._parameters[number]
            self.state[parameter] = {
                name: self._count_of[parameter].copy_(value) if name == "step" else value.to(parameter)
                for name, value in state.items()
                if value is not None
            }


@contextlib.contextmanager
def ends_as_in_whole(columns: list[list[Tensor]], extents: Extents) -> Iterator[list[list[Tensor]]]:
    """The CPU's kernels round the last few numbers of a tensor in another way, as those fill no vector.

    So the end of each shard is updated a second time, in a copy that is placed as it is in the whole tensor.
    """
    longer, results = [list(column) for column in columns], []
    for row in zip(*columns, strict=True):
        (before, whole), length = extents.get(row[0], (0, 0)), row[0].numel()
        if not (count := min(length, _WIDEST_VECTOR) if whole else 0):
            continue
        stop = before + length
        left, right = (stop - count) % _WIDEST_VECTOR, min(-stop % _WIDEST_VECTOR, whole - stop)
        for column, tensor in zip(longer, row, strict=True):
            if tensor.dim() == 0:  # Adam's step
                column.append(tensor)
                continue
            end = tensor.detach().view(-1)[-count:]
            column.append(copy := nn.functional.pad(end, (left, right)))
            results.append((end, copy[left : left + count]))
    yield longer
    for end, values in results:
        end.copy_(values)
