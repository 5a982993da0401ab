"""A part's class or function with its checked arguments: all that is needed to make it, and nothing made yet."""

import functools
import inspect
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

import samestep
from samestep.kit import suggest
from samestep.recipes.graph import registry
from samestep.recipes.graph.checking import (
    checked_value,
    errors_at,
    named,
    parameters_of,
    unbound_parameters,
    unknown_key,
)
from samestep.recipes.graph.entries import as_mapping
from samestep.recipes.graph.parts import Injector

_CALLED_ON_STATE = ("injectors", "losses", "evaluators", "pictures")


class Function(nn.Module):
    """A plain function as a part."""

    def __init__(self, function: Callable[..., Any], keywords: dict[str, Any]) -> None:
        super().__init__()
        self._function = functools.partial(function, **keywords)

    def forward(self, *inputs: Any, **named_inputs: Any) -> Any:
        return self._function(*inputs, **named_inputs)


@dataclass(frozen=True, eq=False)
class PartSpec:
    key: str
    type_name: str
    factory: Callable[..., Any]
    is_function: bool
    """Whether the factory is itself what is called on the state."""
    arguments: dict[str, Any] = field(default_factory=dict)
    networks: dict[str, str] = field(default_factory=dict)
    """The parameters that take a network, with its name."""
    inner: dict[str, "PartSpec"] = field(default_factory=dict)
    """The parameters that take an injector."""

    @property
    def used_networks(self) -> list[str]:
        return [*self.networks.values(), *(name for inner in self.inner.values() for name in inner.used_networks)]

    def takes(self, name: str) -> bool:
        return name in named(parameters_of(self.factory))

    def value_of(self, name: str) -> Any:
        return self.arguments.get(name, named(parameters_of(self.factory))[name].default)

    def state_parameters(self) -> list[inspect.Parameter]:
        """Those of the part's call that the state fills."""
        if not self.is_function:
            kind: Any = self.factory
            return parameters_of(kind.forward if hasattr(kind, "forward") else kind.__call__)[1:]
        return unbound_parameters(parameters_of(self.factory), [*self.arguments, *self.networks, *self.inner])

    def make(self, network: Callable[[str], nn.Module], **supplied: Any) -> Any:
        arguments = self.arguments | {name: inner.make(network) for name, inner in self.inner.items()} | supplied
        declared = named(parameters_of(self.factory))
        for parameter, name in self.networks.items():
            arguments[parameter] = module = network(name)
            wanted = _module_classes(declared[parameter].annotation) if parameter in declared else ()
            if wanted and not isinstance(module, wanted):
                raise samestep.InputError(
                    f"'{self.type_name}' needs a {wanted[0].__name__} here, and '{name}' is a {type(module).__name__}.",
                    key=f"{self.key}.{parameter}",
                )
        if self.is_function:
            return Function(self.factory, arguments)
        with errors_at(self.key):
            return self.factory(**arguments)


def _module_classes(annotation: Any) -> tuple[type, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, type(int | None))
    members = typing.get_args(annotation) if is_union else (annotation,)
    return tuple(member for member in members if isinstance(member, type) and issubclass(member, nn.Module))


def read_part(
    kind: str,
    given: Mapping[str, Any],
    key: str,
    networks: Collection[str],
    *,
    own_keys: Sequence[str] = (),
    supplied: Collection[str] = (),
) -> PartSpec:
    """`own_keys` are those that the graph has taken out, and `supplied` the parameters that it fills in itself."""
    given = dict(given)
    type_ = given.pop("type", None) or ("call" if kind == "injectors" and "network" in given else None)
    if type_ is None:
        names = ", ".join(registry.catalog()[kind])
        raise samestep.InputError(f"it needs a 'type': file.py:name, or one of {names}.", key=key)
    if kind == "networks" and isinstance(type_, nn.Module):
        for name in given:
            raise unknown_key(key, name, own_keys)
        return PartSpec(key, type(type_).__name__, lambda: type_, is_function=False)
    factory = registry.find(kind, type_, f"{key}.type")
    type_name = type_ if isinstance(type_, str) else getattr(type_, "__name__", type(type_).__name__)
    part = PartSpec(key, type_name, factory, kind in _CALLED_ON_STATE and not inspect.isclass(factory))
    parameters = parameters_of(factory)
    declared = named(parameters)
    # As everywhere in a config, null means the default, unless it is a value that the parameter takes.
    given = {
        name: v for name, v in given.items() if v is not None or (name in declared and _takes_none(declared[name]))
    }
    for name, value in given.items():
        if name in declared:
            _read_argument(part, declared[name], value, networks)
        elif any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
            part.arguments[name] = value
        else:
            raise unknown_key(key, name, [*(other for other in declared if other not in supplied), *own_keys])
    for name, parameter in declared.items():
        is_state = part.is_function and not _module_classes(parameter.annotation)
        if parameter.default is parameter.empty and name not in given and name not in supplied and not is_state:
            raise samestep.InputError(f"'{type_name}' needs the key '{name}'.", key=key)
    return part


def _takes_none(parameter: inspect.Parameter) -> bool:
    return parameter.annotation is Any or type(None) in typing.get_args(parameter.annotation)


def _read_argument(part: PartSpec, parameter: inspect.Parameter, value: Any, networks: Collection[str]) -> None:
    name, key = parameter.name, f"{part.key}.{parameter.name}"
    classes = _module_classes(parameter.annotation)
    if value is None:
        part.arguments[name] = None
    elif classes == (Injector,):
        part.inner[name] = read_part("injectors", as_mapping(value, key), key, networks)
    elif isinstance(value, str) and value in networks and (classes or (name, parameter.annotation) == ("network", Any)):
        part.networks[name] = value
    elif isinstance(value, str) and classes and str not in typing.get_args(parameter.annotation):
        raise samestep.InputError(f"there is no network '{value}'. {suggest(value, networks)}", key=key)
    else:
        part.arguments[name] = checked_value(parameter.annotation, value, key)
