"""Optimisers that samestep knows nothing about: a job's own, used as a plain loop would use them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from samestep.errors import InputError, abridge
from samestep.optim.accumulation import Gradients
from samestep.optim.object_state import ObjectState, is_optimizer, parameters_of
from samestep.optim.optimizer import Optimizer, Sharding
from samestep.optim.schedules import name_of
from samestep.optim.settings import OptimizerSettings


def call_factory(
    factory: Callable[[nn.Module], Any], module: nn.Module, parameters: dict[str, nn.Parameter], phase: str
) -> list[Any]:
    """The optimisers that a user's function makes for `module`, which has these `parameters`."""
    title = f"The optimiser function {name_of(factory)} of phase '{phase}'"
    made = factory(module)
    optimizers = list(made) if isinstance(made, list | tuple) else [made]
    for item in optimizers or [made]:
        if not is_optimizer(item):
            found = "None" if item is None else f"a {type(item).__name__}" if optimizers else "an empty list"
            raise InputError(f"{title} returns {found}. It must return a torch.optim.Optimizer, or a list of them.")
    names = {id(parameter): name for name, parameter in parameters.items()}
    holders: dict[str, Any] = {}
    for optimizer in optimizers:
        kind = type(optimizer).__name__
        for parameter in parameters_of(optimizer):
            if (name := names.get(id(parameter))) is None:
                if parameter.requires_grad:
                    raise InputError(
                        f"{title} gives {kind} a tensor of shape {tuple(parameter.shape)} that is no parameter of "
                        "the phase's module. Take the parameters from the function's argument."
                    )
            elif name in holders:
                both = "twice" if holders[name] is optimizer else f"and to {type(holders[name]).__name__}"
                raise InputError(f"{title} gives '{name}' to {kind} {both}, so it would be updated twice.")
            else:
                holders[name] = optimizer
        for group in optimizer.param_groups:
            if group.get("lr") is not None and not 0 <= float(group["lr"]) < math.inf:
                members = abridge([names.get(id(parameter), "?") for parameter in group["params"]])
                raise InputError(f"{title} gives {members} the rate {group['lr']}. It must be finite and not negative.")
    if missing := [name for name, parameter in parameters.items() if parameter.requires_grad and name not in holders]:
        raise InputError(
            f"{title} leaves out {abridge(missing)}. Give each to an optimiser, or call its requires_grad_(False)."
        )
    return optimizers


class OwnOptimizers(Optimizer):
    def __init__(
        self,
        optimizers: list[Any],
        parameters: dict[str, nn.Parameter],
        task: nn.Module,
        settings: OptimizerSettings,
        key: str,
        sharding: Sharding | None,
    ) -> None:
        super().__init__(parameters, settings, key, sharding)
        self.name = "+".join(type(optimizer).__name__ for optimizer in optimizers)
        if sharding is not None:
            raise InputError(f"sharding: {self.name} cannot be sharded.")
        self._optimizers, self._parameters = optimizers, parameters
        self._names = {parameter: name for name, parameter in parameters.items()}
        self._given = {parameter for optimizer in optimizers for parameter in parameters_of(optimizer)}
        self.peak_rates = [_rate(group) for group in self._groups()]
        self._rates = list(self.peak_rates)
        """As they were last set. A rate that the schedule leaves alone is the optimiser's to change."""
        self._state = ObjectState(optimizers, parameters, task)
        self._has_stepped = False

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def holds(self, name: str) -> bool:
        return True

    def step(
        self, gradients: Gradients, rates: list[float], grad_norm: Tensor | float, skip: Tensor | None = None
    ) -> None:
        self._give(gradients)
        for group, rate, before in zip(self._groups(), rates, self._rates, strict=True):
            if rate != before:
                _set_rate(group, rate)
        self._rates = rates
        for optimizer in self._optimizers:
            optimizer.step()
        if not self._has_stepped:  # only now is there state, and the first checkpoint may be hours away
            self._has_stepped = True
            self.state_dict()

    def _give(self, gradients: Gradients) -> None:
        for parameter, gradient in gradients:
            if parameter not in self._given:
                raise InputError(
                    f"'{self._names[parameter]}' has been unfrozen, but the optimiser function left it out. "
                    "Give it to the optimiser from the start: a frozen parameter is not updated."
                )
            # An optimiser may keep its gradient, but the exchange uses that memory again, and has strides of its own.
            is_own = gradient._base is None and gradient.stride() == parameter.stride()
            parameter.grad = gradient if is_own else torch.empty_like(parameter).copy_(gradient)

    def state_dict(self) -> dict[str, Any]:
        stored = {"name": self.name, **self._state.save(each_alone=False), "rates": self._rates}
        return stored | ({"pending": self.accumulator.state_dict()} if self.accumulator else {})

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        if self.accumulator and "pending" in stored:
            self.accumulator.load_state_dict(stored["pending"])
        self._state.load(stored, self._parameters)
        for number, (group, rate) in enumerate(zip(self._groups(), stored.get("rates", ()), strict=False)):
            if _rate(group) == rate:  # it was the schedule's, which may now be another
                _set_rate(group, self.peak_rates[number])
            else:
                self._rates[number] = rate


def _rate(group: dict[str, Any]) -> float:
    """Some optimisers, such as Adafactor with relative steps, have none."""
    return 0.0 if group.get("lr") is None else float(group["lr"])


def _set_rate(group: dict[str, Any], rate: float) -> None:
    if isinstance(group.get("lr"), Tensor):
        group["lr"].fill_(rate)
    elif group.get("lr") is not None:
        group["lr"] = rate
