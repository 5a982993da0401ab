"""Optimisers that are not built in, used as a plain loop would use them."""

import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from samestep.errors import InputError
from samestep.optim.accumulation import Gradients
from samestep.optim.lamb import Lamb
from samestep.optim.lars import Lars
from samestep.optim.object_state import ObjectState, parameters_of
from samestep.optim.optimizer import Optimizer, Sharding
from samestep.optim.settings import OptimizerSettings

logger = logging.getLogger(__name__)

# By package and class. These look at one number at a time, or can be given their norms.
_FOR_ANY_PART = {
    "torch": ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "Adagrad", "Adadelta", "ASGD"),
    "samestep": ("Lamb", "Lars"),
}
# These need each tensor whole, but nothing of the others. Of any other, that is not known.
_FOR_WHOLE_TENSORS = {
    "torch": ("Muon", "Adafactor"),
    "pytorch_optimizer": ("SOAP", "Shampoo", "Lion"),
    "bitsandbytes": ("Adam8bit", "AdamW8bit"),
}


class OwnOptimizers(Optimizer):
    def __init__(
        self,
        optimizers: list[Any],
        lr_scales: list[float] | None,
        parameters: dict[str, nn.Parameter],
        task: nn.Module,
        settings: OptimizerSettings,
        key: str,
        sharding: Sharding | None,
    ) -> None:
        """With `lr_scales`, each group's rate is a multiple of that in the settings; without, it is its own."""
        super().__init__(parameters, settings, key, sharding)
        self.name = "+".join(type(optimizer).__name__ for optimizer in optimizers)
        self._optimizers, self._lr_scales, self._parameters, self._key = optimizers, lr_scales, parameters, key
        self._names = {parameter: name for name, parameter in parameters.items()}
        self._given = {parameter for optimizer in optimizers for parameter in parameters_of(optimizer)}
        self._check_closure()
        self._sharding = sharding or Sharding()
        self._owners = self._share_out(self._sharding)
        """The rank that updates each parameter, where not all do."""
        self._built_rates = [_rate(group) for group in self._groups()]
        self.peak_rates = self._built_rates if lr_scales is None else [settings.lr]
        self._rates = list(self._built_rates)
        """As they were last set. A rate that the schedule leaves alone is the optimiser's to change."""
        self._with_modes = [own for own in optimizers if hasattr(own, "train") and hasattr(own, "eval")]
        self._training_weights: dict[str, Tensor] | None = {}
        """None in training mode."""
        self._state = ObjectState(optimizers, parameters, task)
        self._has_stepped = False

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _check_closure(self) -> None:
        if self.settings.closure and len(self._optimizers) > 1:
            raise InputError(f"it needs a single optimiser, and there are {self.name}.", key=f"{self._key}.closure")
        for optimizer in self._optimizers:
            try:
                inspect.signature(optimizer.step).bind(*[None] * self.settings.closure)
            except TypeError:
                raise self._closure_error(optimizer) from None

    def _closure_error(self, optimizer: Any) -> InputError:
        fix = "takes no closure. Remove this key" if self.settings.closure else "needs a closure. Set this to true"
        return InputError(f"{type(optimizer).__name__} {fix}.", key=f"{self._key}.closure")

    def _share_out(self, sharding: Sharding) -> dict[nn.Parameter, int]:
        owners, loads = {}, [0] * sharding.size
        for optimizer in self._optimizers:
            name, takes_parts = type(optimizer).__name__, _is_among(optimizer, _FOR_ANY_PART)
            if sharding.norms is not None and not takes_parts:
                raise InputError(
                    f"'full' would give {name} some rows of each weight, and it may need them whole. "
                    "Use sharding=optimizer, which does not cut them.",
                    key="sharding",
                )
            if sharding.norms is not None and isinstance(optimizer, Lamb | Lars):
                optimizer.norms = sharding.norms
            if sharding.partitioned is None:
                continue
            if not takes_parts and not _is_among(optimizer, _FOR_WHOLE_TENSORS):
                logger.warning("%s may look at all weights together, so every process keeps all of its state.", name)
                continue
            for parameter in sorted(parameters_of(optimizer), key=lambda p: -p.numel()):
                owners[parameter] = owner = loads.index(min(loads))
                loads[owner] += parameter.numel() * parameter.requires_grad
                if owner != sharding.rank:
                    optimizer.state.pop(parameter, None)
        return owners

    def _updates(self, parameter: nn.Parameter) -> bool:
        return self._owners.get(parameter, self._sharding.rank) == self._sharding.rank

    def holds(self, name: str) -> bool:
        parameter = self._parameters.get(name.partition("/")[0])  # the rest leads into nested state
        return parameter is None or self._updates(parameter)

    def step(
        self,
        gradients: Gradients,
        rates: list[float],
        grad_norm: Tensor | float,
        skip: Tensor | None = None,
        closure: Callable[[], Tensor] | None = None,
    ) -> None:
        self.set_gradients(gradients)
        self._set_rates(rates if self._lr_scales is None else [rates[0] * scale for scale in self._lr_scales])
        for optimizer in self._optimizers:
            if isinstance(optimizer, Lamb):
                optimizer.grad_norm = torch.as_tensor(grad_norm)
            try:
                optimizer.step(*[closure] * (closure is not None))
            except Exception as error:
                if closure is None and "closure" in f"{type(error).__name__} {error}".lower():
                    raise self._closure_error(optimizer) from None
                raise
        for rank in range(self._sharding.size if self._owners else 0):
            self._sharding.broadcast([p for p, _ in gradients if self._owners.get(p) == rank], rank)
        if not self._has_stepped:  # only now is there state, and the first checkpoint may be hours away
            self._has_stepped = True
            self.state_dict()

    def _set_rates(self, rates: list[float]) -> None:
        if len(groups := self._groups()) != len(rates):
            raise InputError(
                f"{self.name} has gained or lost a group, which a resumed run would not. Give it all at once."
            )
        for group, rate, before in zip(groups, rates, self._rates, strict=True):
            if rate != before:
                _set_rate(group, rate)
        self._rates = rates

    def set_gradients(self, gradients: Gradients) -> None:
        for parameter, gradient in gradients:
            if parameter not in self._given:
                raise InputError(
                    f"'{self._names[parameter]}' has been unfrozen, but the optimiser function left it out. "
                    "Give it to the optimiser from the start: a frozen parameter is not updated."
                )
            if self._updates(parameter):
                # An optimiser may keep a gradient, but the exchange uses that memory again, and has its own strides.
                is_own = gradient._base is None and gradient.stride() == parameter.stride()
                parameter.grad = gradient if is_own else torch.empty_like(parameter).copy_(gradient)

    @torch.no_grad()
    def eval(self) -> bool:
        if not self._with_modes or self._training_weights is not None:
            return False
        # The way back would round, so that how often a run is saved would change its steps.
        moved = [p for own in self._with_modes for p in parameters_of(own) if p in self._names]
        moved = [p for p in moved if p.requires_grad or any(getattr(o, "state", {}).get(p) for o in self._with_modes)]
        self._training_weights = {self._names[parameter]: parameter.detach().clone() for parameter in moved}
        for optimizer in self._with_modes:
            optimizer.eval()
        return True

    @torch.no_grad()
    def train(self) -> None:
        if self._training_weights is not None:
            for optimizer in self._with_modes:
                optimizer.train()
            for name, value in self._training_weights.items():
                self._parameters[name].copy_(value)
            self._training_weights = None

    def state_dict(self) -> dict[str, Any]:
        stored = {"name": self.name, **self._state.save(each_alone=bool(self._owners)), "rates": self._rates}
        stored |= {"training_weights": self._training_weights} if self._training_weights else {}
        return stored | ({"pending": self.accumulator.state_dict()} if self.accumulator else {})

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        if self.accumulator and "pending" in stored:
            self.accumulator.load_state_dict(stored["pending"])
        self._state.load(stored, [name for name, parameter in self._parameters.items() if self._updates(parameter)])
        weights = stored.get("training_weights", {})
        self._training_weights = {name: value for name, value in weights.items() if name in self._parameters}
        for number, (group, rate) in enumerate(zip(self._groups(), stored.get("rates", ()), strict=False)):
            if _rate(group) == rate:  # it was the schedule's, which may now be another
                _set_rate(group, rate := self._built_rates[number])
            self._rates[number] = rate


def _is_among(optimizer: Any, classes: dict[str, tuple[str, ...]]) -> bool:
    return type(optimizer).__name__ in classes.get(type(optimizer).__module__.partition(".")[0], ())


def _rate(group: dict[str, Any]) -> float:
    """Some optimisers, such as Adafactor with relative steps, have none."""
    return 0.0 if group.get("lr") is None else float(group["lr"])


def _set_rate(group: dict[str, Any], rate: float) -> None:
    if isinstance(group.get("lr"), Tensor):
        group["lr"].fill_(rate)
    elif group.get("lr") is not None:
        group["lr"] = rate
