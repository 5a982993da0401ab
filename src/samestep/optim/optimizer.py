"""An optimiser built from settings, over named parameters, with state that is stored under those names."""

import inspect
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from samestep.errors import InputError, abridge, suggest
from samestep.optim.lamb import Lamb
from samestep.optim.settings import OPTIMIZER_KEYS, GroupSettings, OptimizerSettings

_FUSABLE: dict[str, Any] = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
_BUILT_IN: dict[str, Any] = {**_FUSABLE, "lamb": Lamb}


def assign_groups(
    parameters: dict[str, nn.Parameter], aliases: dict[nn.Parameter, list[str]], settings: OptimizerSettings
) -> dict[str, GroupSettings | None]:
    """Each parameter's group. A tied parameter answers to each of its names."""

    def matches(parameter: nn.Parameter, pattern: str) -> bool:
        return any(fnmatchcase(name, pattern) or name.startswith(f"{pattern}.") for name in aliases[parameter])

    return {
        name: next((g for g in settings.groups if any(matches(parameter, pattern) for pattern in g.match)), None)
        for name, parameter in parameters.items()
    }


def check_patterns(names: list[str], settings: OptimizerSettings, key: str) -> None:
    for pattern in (pattern for group in settings.groups for pattern in group.match):
        if not any(fnmatchcase(name, pattern) or name.startswith(f"{pattern}.") for name in names):
            raise InputError(f"{key}.groups: '{pattern}' matches no parameter. They are {abridge(names, 12)}.")


def _find_class(name: str, key: str) -> Any:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    import timm.optim

    if name not in timm.optim.list_optimizers():
        raise InputError(f"{key}.name: there is no optimiser '{name}'. {suggest(name, timm.optim.list_optimizers())}")
    if timm.optim.get_optimizer_info(name).second_order:
        raise InputError(f"{key}.name: '{name}' needs second derivatives, which samestep does not take.")
    try:
        return timm.optim.get_optimizer_class(name, bind_defaults=True)
    except (ImportError, AssertionError, RuntimeError) as error:
        raise InputError(f"{key}.name: '{name}' is not available here: {error}") from None


def _arguments(settings: OptimizerSettings, factory: Any, key: str) -> dict[str, Any]:
    arguments = {name: getattr(settings, name) for name in OPTIMIZER_KEYS if getattr(settings, name) is not None}
    arguments |= settings.args
    accepted = inspect.signature(factory).parameters
    for name in arguments:
        if name not in accepted:
            known = [other for other in accepted if other != "params"]
            raise InputError(f"{key}: '{settings.name}' takes no '{name}'. {suggest(name, known)}")
    return arguments


def _can_fuse(parameter: Tensor) -> bool:
    # The fused kernels walk memory in a straight line.
    dense = parameter.stride() == torch.empty_like(parameter, device="meta").stride()
    return dense and parameter.dtype in (torch.float32, torch.float64) and type(parameter) is nn.Parameter


class Optimizer:
    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        groups: dict[str, GroupSettings | None],
        settings: OptimizerSettings,
        key: str,
    ) -> None:
        self.settings = settings
        self.is_built_in = settings.name in _BUILT_IN
        factory = _find_class(settings.name, key)
        arguments = _arguments(settings, factory, key)
        if settings.name in _FUSABLE and not {"fused", "foreach", "dampening", "differentiable"} & arguments.keys():
            arguments["fused"] = all(map(_can_fuse, parameters.values())) or None
        self.is_fused = self.is_built_in and bool(arguments.get("fused"))
        members: dict[tuple[float, float | None], list[str]] = {}
        for name, parameter in parameters.items():
            group = groups[name]
            decay = group.weight_decay if group else None
            if decay is None and not settings.decay_norms_and_biases and _is_norm_or_bias(name, parameter):
                decay = 0.0
            members.setdefault((group.lr_scale if group else 1.0, decay), []).append(name)
        self._lr_scales = [lr_scale for lr_scale, _ in members]
        self._parameters = {name: parameters[name] for names in members.values() for name in names}
        param_groups = [
            {"params": [parameters[name] for name in names], **({} if decay is None else {"weight_decay": decay})}
            for (_, decay), names in members.items()
        ]
        try:
            self._inner: torch.optim.Optimizer = factory(param_groups, lr=settings.lr, **arguments)
        except (ValueError, TypeError, RuntimeError, AssertionError, IndexError) as error:
            raise InputError(f"{key}: '{settings.name}' refuses these settings: {error}") from None

    @property
    def parameters(self) -> list[nn.Parameter]:
        return list(self._parameters.values())

    def step(self, lr: float, skip: Tensor | None = None) -> None:
        """A fused optimiser can be told on the device to `skip`, so that the host need not know."""
        for group, lr_scale in zip(self._inner.param_groups, self._lr_scales, strict=True):
            group["lr"] = lr * lr_scale
        if self.is_fused and self.settings.momentum:
            self._start_momentum()
        if skip is not None:
            self._inner.found_inf = skip.float()  # type: ignore[attr-defined]
        self._inner.step()
        if skip is not None:
            del self._inner.found_inf  # type: ignore[attr-defined]

    def _start_momentum(self) -> None:
        """Fused SGD starts all of its buffers at once or none, and leaves them unset if that step is skipped."""
        state = self._inner.state
        if len(state) < len(self._parameters):
            for parameter in self._parameters.values():
                if parameter.grad is not None and parameter not in state:
                    state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    def state_dict(self) -> dict[str, Any]:
        """What the optimiser has learnt. Its settings come from the config, so that a resume can change them."""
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
        }

    def _is_learnt(self, key: str) -> bool:
        return key not in self._inner.defaults and key not in ("params", "weight_decay")

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        state = {
            position: {key: _laid_out_like(parameter, value) for key, value in stored["parameters"][name].items()}
            for position, (name, parameter) in enumerate(self._parameters.items())
            if name in stored["parameters"]
        }
        groups = self._inner.state_dict()["param_groups"]
        for position, group in enumerate(groups):  # counters; if the groups have changed, any group's will do
            group.update(stored["groups"][min(position, len(stored["groups"]) - 1)])
        self._inner.load_state_dict({**stored["rest"], "state": state | stored["shared"], "param_groups": groups})


def _is_norm_or_bias(name: str, parameter: Tensor) -> bool:
    return parameter.dim() <= 1 or name.endswith(".bias")


def _laid_out_like(parameter: Tensor, value: Any) -> Any:
    """Files hold tensors in row order, but a fused kernel needs the state laid out as its parameter is."""
    if isinstance(value, Tensor) and value.shape == parameter.shape and value.dim() > 1:
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    return value
