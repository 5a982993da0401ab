"""Making optimisers that are not built in: by a user's function, or from the classes that the settings name."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from torch import nn

from samestep.errors import InputError, abridge
from samestep.optim.object_state import is_optimizer, parameters_of
from samestep.optim.optimizer import check_arguments, find_class, own_arguments, weight_decay_of
from samestep.optim.schedules import name_of
from samestep.optim.settings import GroupSettings, OptimizerSettings, is_import_path

Importer = Callable[[str, str], Any]
"""From an import path, and the key that it was given under, to what it names."""


def from_settings(
    parameters: dict[str, nn.Parameter],
    groups: dict[str, GroupSettings | None],
    settings: OptimizerSettings,
    key: str,
    importer: Importer,
) -> tuple[list[Any], list[float]]:
    """The optimisers, and the `lr_scale` of each of their groups. A group that names a class has one to itself."""
    members: dict[int | None, dict[tuple[int | None, float | None], list[nn.Parameter]]] = {}
    for name, parameter in parameters.items():
        group = groups[name]
        number = None if group is None else settings.groups.index(group)
        decay = weight_decay_of(name, parameter, group, settings)
        members.setdefault(number if group and group.name else None, {}).setdefault((number, decay), []).append(
            parameter
        )
    optimizers, scales = [], []
    for owner, own in members.items():
        place = key if owner is None else f"{key}.groups.{owner}"
        name = settings.name if owner is None else settings.groups[owner].name or ""
        kind = importer(name, f"{place}.name") if is_import_path(name) else find_class(name, place)
        arguments = own_arguments(settings) if owner is None else dict(settings.groups[owner].args)
        if owner is not None and settings.weight_decay is not None and "weight_decay" in _keywords(kind):
            arguments["weight_decay"] = settings.weight_decay
        check_arguments(arguments, kind, name, place)
        for argument, value in arguments.items():  # as SAM's base_optimizer
            if "optimizer" in argument and isinstance(value, str) and is_import_path(value):
                arguments[argument] = importer(value, f"{place}.args.{argument}")
        param_groups = []
        for (number, decay), tensors in own.items():
            group = None if number is None else settings.groups[number]
            scales.append(group.lr_scale if group else 1.0)
            options = {"lr": settings.lr * scales[-1]} | ({} if decay is None else {"weight_decay": decay})
            param_groups.append({"params": tensors, **options, **(group.args if group and owner is None else {})})
        optimizers.append(_construct(kind, param_groups, {"lr": param_groups[0]["lr"], **arguments}, name, place))
    if len(scales) != sum(len(optimizer.param_groups) for optimizer in optimizers):
        raise InputError(f"{key}: the optimiser makes groups of its own. Build it in a function: Job(optimizer=).")
    return optimizers, scales


def _keywords(kind: Any) -> list[str]:
    return list(inspect.signature(kind).parameters)


def _construct(kind: Any, groups: list[dict[str, Any]], arguments: dict[str, Any], name: str, key: str) -> Any:
    given = {option for group in groups for option in group} - {"params", "lr", "weight_decay"}
    try:
        optimizer = kind(groups, **arguments)
    except (ValueError, TypeError, RuntimeError, AssertionError, IndexError, KeyError) as error:
        raise InputError(f"{key}: '{name}' refuses these settings: {error}") from None
    if not is_optimizer(optimizer):
        raise InputError(f"{key}.name: '{name}' makes a {type(optimizer).__name__}, which is no optimiser.")
    # A few optimisers have an option that only a group can give, such as `use_muon`, and name it in their code.
    named = getattr(getattr(type(optimizer).__init__, "__code__", None), "co_consts", ())
    if unknown := [
        o for o in sorted(given) if o not in (*getattr(optimizer, "defaults", ()), *_keywords(kind), *named)
    ]:
        raise InputError(f"{key}.groups: '{name}' has no option '{unknown[0]}'.")
    return optimizer


def from_function(
    factory: Callable[[nn.Module], Any], module: nn.Module, parameters: dict[str, nn.Parameter], phase: str
) -> list[Any]:
    """The optimisers that a user's function makes for `module`, which has these `parameters`."""
    title = f"The optimiser function {name_of(factory)} of phase '{phase}'"
    try:
        made = factory(module)
    except ValueError as error:  # how optimisers refuse a negative rate, or an empty group
        raise InputError(f"{title} fails: {error}") from error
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
