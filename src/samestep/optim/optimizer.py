"""An optimiser built from settings, over named parameters, with state that is stored under those names."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from samestep.errors import InputError, suggest
from samestep.optim.accumulation import Accumulator, Gradients
from samestep.optim.fused import Extents, Fused
from samestep.optim.lamb import Lamb
from samestep.optim.lars import Lars
from samestep.optim.settings import OPTIMIZER_KEYS, GroupSettings, OptimizerSettings, is_import_path
from samestep.patterns import matches
from samestep.strides import is_dense

_FUSABLE: dict[str, Any] = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
_BUILT_IN: dict[str, Any] = {**_FUSABLE, "lamb": Lamb, "lars": Lars}
# These look at one number at a time, or can be given their norms, so they work on a part of the model.
ELEMENTWISE = (*_BUILT_IN, "adabelief", "adadelta", "adagrad", "adamax", "lion", "nadamw", "radam", "rmsprop")


@dataclass(frozen=True)
class Sharding:
    """How an optimiser's work is shared among processes: by whole parameters, or by a shard of each."""

    partitioned: Callable[..., Any] | None = None
    norms: Callable[[list[Tensor]], Tensor] | None = None
    extents: Extents | None = None
    """Given where a shard's update must have the bits of the whole tensor's."""
    rank: int = 0
    size: int = 1
    broadcast: Callable[[list[Any], int], None] = lambda tensors, source: None


def assign_groups(
    parameters: dict[str, nn.Parameter], aliases: dict[nn.Parameter, list[str]], settings: OptimizerSettings
) -> dict[str, GroupSettings | None]:
    """Each parameter's group. A tied parameter answers to each of its names."""
    return {
        name: next((g for g in settings.groups if any(matches(alias, g.match) for alias in aliases[parameter])), None)
        for name, parameter in parameters.items()
    }


def find_class(name: str, key: str) -> Any:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    import timm.optim

    if name not in timm.optim.list_optimizers():
        raise InputError(f"{key}.name: there is no optimiser '{name}'. {suggest(name, timm.optim.list_optimizers())}")
    if timm.optim.get_optimizer_info(name).second_order:
        raise InputError(f"{key}.name: '{name}' needs second derivatives, which samestep does not take.")
    try:
        factory: Any = timm.optim.get_optimizer_class(name, bind_defaults=True)
        # timm's own default, without which its Nesterov variants refuse to start.
        return functools.partial(factory, momentum=0.9) if timm.optim.get_optimizer_info(name).has_momentum else factory
    except (ImportError, AssertionError, RuntimeError) as error:
        raise InputError(f"{key}.name: '{name}' is not available here: {error}") from None


def own_arguments(settings: OptimizerSettings) -> dict[str, Any]:
    arguments = {name: getattr(settings, name) for name in OPTIMIZER_KEYS if getattr(settings, name) is not None}
    return arguments | settings.args


def check_arguments(arguments: dict[str, Any], factory: Any, name: str, key: str) -> None:
    accepted = inspect.signature(factory).parameters
    if is_import_path(name) and any(parameter.kind == parameter.VAR_KEYWORD for parameter in accepted.values()):
        return  # a wrapper passes them on
    for argument in arguments:
        if argument not in accepted:
            known = [other for other in accepted if other != "params"]
            raise InputError(f"{key}: '{name}' takes no '{argument}'. {suggest(argument, known)}")


def weight_decay_of(
    name: str, parameter: Tensor, group: GroupSettings | None, settings: OptimizerSettings
) -> float | None:
    """None stands for the optimiser's own."""
    decay = group.weight_decay if group else None
    is_spared = not settings.decay_norms_and_biases and (parameter.dim() <= 1 or name.endswith(".bias"))
    return 0.0 if decay is None and is_spared else decay


def _can_fuse(parameter: Tensor) -> bool:
    # The fused kernels walk memory in a straight line.
    dtypes = (torch.float32, torch.float64, *((torch.bfloat16, torch.float16) if parameter.is_cuda else ()))
    return is_dense(parameter) and parameter.dtype in dtypes and type(parameter) is nn.Parameter


class Optimizer:
    """What trains one phase, as the engine sees it."""

    name: str
    """Stored state is taken up only under the same name."""
    peak_rates: list[float]
    """The schedule gives a rate for each."""
    may_draw = True
    is_fused = False
    """Whether it leaves the gradients as they are."""
    skips_itself = False

    def __init__(
        self, parameters: dict[str, nn.Parameter], settings: OptimizerSettings, key: str, sharding: Sharding | None
    ) -> None:
        self.settings = settings
        adaptive = settings.adaptive_accumulation
        self.accumulator = Accumulator(parameters, adaptive) if adaptive else None
        if self.accumulator and sharding is not None and sharding.norms is not None:
            raise InputError(f"{key}.adaptive_accumulation needs whole gradients. Use sharding=optimizer, not full.")

    def holds(self, name: str) -> bool:
        """Whether this process keeps the state of that parameter."""
        raise NotImplementedError

    def logged_values(self) -> dict[str, float]:
        return self.accumulator.logged_values() if self.accumulator else {}

    def step(
        self, gradients: Gradients, rates: list[float], grad_norm: Tensor | float, skip: Tensor | None = None
    ) -> None:
        """One that `skips_itself` is told on the device to `skip`, so that the host need not know."""
        raise NotImplementedError

    def eval(self) -> bool:
        """Give the parameters the values to evaluate and to save. Returns whether `train` must undo that."""
        return False

    def train(self) -> None:
        """Give the parameters the values at which gradients are taken."""

    def state_dict(self) -> dict[str, Any]:
        """What the optimiser has learnt, with each parameter's part under "parameters", by name."""
        raise NotImplementedError

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        raise NotImplementedError


class NamedOptimizer(Optimizer):
    """A built-in one, or one of timm's."""

    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        groups: dict[str, GroupSettings | None],
        settings: OptimizerSettings,
        key: str,
        sharding: Sharding | None,
    ) -> None:
        super().__init__(parameters, settings, key, sharding)
        self.name, self.peak_rates = settings.name, [settings.lr]
        self.may_draw = settings.name not in _BUILT_IN or self.accumulator is not None
        factory = find_class(settings.name, key)
        arguments = own_arguments(settings)
        check_arguments(arguments, factory, settings.name, key)
        if sharding is not None and settings.name not in ELEMENTWISE:
            raise InputError(f"{key}.name: '{settings.name}' cannot be sharded. These can: {', '.join(ELEMENTWISE)}.")
        if settings.name in _FUSABLE and not {"fused", "foreach", "dampening", "differentiable"} & arguments.keys():
            arguments["fused"] = all(map(_can_fuse, parameters.values())) or None
        self.is_fused = settings.name in _BUILT_IN and bool(arguments.get("fused"))
        has_kernels = self.is_fused or (factory in (Lamb, Lars) and all(map(_can_fuse, parameters.values())))
        self.skips_itself = has_kernels and self.accumulator is None
        if (
            self.is_fused
            and (sharding is None or sharding.partitioned is None)
            and not settings.args
            and len({p.dtype for p in parameters.values()}) == 1
        ):
            factory = functools.partial(Fused, settings.name, extents=sharding.extents if sharding else None)
        members: dict[tuple[float, float | None], list[str]] = {}
        for name, parameter in parameters.items():
            group = groups[name]
            decay = weight_decay_of(name, parameter, group, settings)
            members.setdefault((group.lr_scale if group else 1.0, decay), []).append(name)
        self._lr_scales = [lr_scale for lr_scale, _ in members]
        param_groups = [
            {"params": [parameters[name] for name in names], **({} if decay is None else {"weight_decay": decay})}
            for (_, decay), names in members.items()
        ]
        partitioned = sharding and sharding.partitioned
        try:
            build = functools.partial(partitioned, factory) if partitioned else factory
            self._outer = build(param_groups, lr=settings.lr, **arguments)
        except (ValueError, TypeError, RuntimeError, AssertionError, IndexError) as error:
            raise InputError(f"{key}: '{settings.name}' refuses these settings: {error}") from None
        self._inner: Any = self._outer.optim if partitioned else self._outer
        if sharding is not None and sharding.norms is not None and isinstance(self._inner, Lamb | Lars):
            self._inner.norms = sharding.norms
            if isinstance(self._inner, Lamb):
                self._inner.extents = sharding.extents
        # From here on, only those that this process updates.
        names = {parameter: name for name, parameter in parameters.items()}
        self._parameters = {names[p]: p for group in self._inner.param_groups for p in group["params"]}

    def holds(self, name: str) -> bool:
        return name in self._parameters

    def step(
        self, gradients: Gradients, rates: list[float], grad_norm: Tensor | float, skip: Tensor | None = None
    ) -> None:
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for group, lr_scale in zip(self._outer.param_groups, self._lr_scales, strict=True):
            group["lr"] = rates[0] * lr_scale
        if self.is_fused and self.settings.momentum and not isinstance(self._inner, Fused):
            self._start_momentum()
        if isinstance(self._inner, Lamb):
            self._inner.grad_norm = (
                torch.as_tensor(grad_norm, dtype=torch.float64) if isinstance(grad_norm, float) else grad_norm
            )
        if self.skips_itself:
            self._inner.found_inf = None if skip is None else skip.float()
        self._outer.step()

    def _start_momentum(self) -> None:
        """Fused SGD starts all of its buffers at once or none, and leaves them unset if that step is skipped."""
        state = self._inner.state
        if len(state) < len(self._parameters):
            for parameter in self._parameters.values():
                if parameter.grad is not None and parameter not in state:
                    state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    def state_dict(self) -> dict[str, Any]:
        """Its settings come from the config, so that a resume can change them."""
        stored = self._inner.state_dict()
        names = list(self._parameters)
        by_name = stored.pop("state")
        groups = stored.pop("param_groups")
        return {
            "name": self.settings.name,
            "parameters": {names[key]: value for key, value in by_name.items() if isinstance(key, int)},
            "shared": {key: value for key, value in by_name.items() if not isinstance(key, int)},
            "groups": [{k: v for k, v in group.items() if self._is_learnt(k)} for group in groups],
            "rest": stored,
        } | ({"pending": self.accumulator.state_dict()} if self.accumulator else {})

    def _is_learnt(self, key: str) -> bool:
        return key not in self._inner.defaults and key not in ("params", "weight_decay")

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        if self.accumulator and "pending" in stored:
            self.accumulator.load_state_dict(stored["pending"])
        state = {
            position: {key: _laid_out_like(parameter, value) for key, value in stored["parameters"][name].items()}
            for position, (name, parameter) in enumerate(self._parameters.items())
            if name in stored["parameters"]
        }
        groups = self._inner.state_dict()["param_groups"]
        for position, group in enumerate(groups):  # counters; if the groups have changed, any group's will do
            group.update(stored["groups"][min(position, len(stored["groups"]) - 1)])
        self._inner.load_state_dict({**stored["rest"], "state": state | stored["shared"], "param_groups": groups})
        for outer, inner in zip(self._outer.param_groups, self._inner.param_groups, strict=True):
            outer.update({key: value for key, value in inner.items() if self._is_learnt(key)})


def _laid_out_like(parameter: Tensor, value: Any) -> Any:
    """Files hold tensors in row order, but a fused kernel needs the state laid out as its parameter is."""
    if isinstance(value, Tensor) and value.shape == parameter.shape and value.dim() > 1:
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    return value
