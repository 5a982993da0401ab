"""Which optimiser trains which parameters of a phase: the settings' or a function's, and the frozen groups."""

import contextlib
import functools
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from samestep.config.recipe import import_file
from samestep.config.schema import Config
from samestep.errors import InputError
from samestep.optim import factories
from samestep.optim.optimizer import NamedOptimizer, Optimizer, assign_groups
from samestep.optim.own import OwnOptimizers
from samestep.optim.settings import GroupSettings, OptimizerSettings, ScheduleSettings
from samestep.parallel.parallelism import Parallelism
from samestep.parallel.shards import local_part
from samestep.patterns import check_patterns
from samestep.task import Phase, Task, context_of

_USED_BESIDE_A_FUNCTION = ("clip_norm", "closure", "adaptive_accumulation")


def refuse_unused_settings(section: str, phases: list[Phase], config: Config) -> None:
    """Those that a function has replaced. A run's own config.yaml states every default, and is not refused."""
    shared = getattr(config, section)
    replaced = [phase for phase in phases if getattr(phase, section) is not None]
    places = {
        f"phases.{p.name}.{section}": (getattr(config.phases.get(p.name), section, None), shared) for p in replaced
    }
    if len(replaced) == len(phases):
        places[section] = (shared, type(shared)())
    for key, (settings, inherited) in places.items():
        unused = [name for name in type(shared).model_fields if settings and name not in _USED_BESIDE_A_FUNCTION]
        given = [name for name in unused if getattr(settings, name) != getattr(inherited, name)]
        if key == "optimizer" and not shared.model_fields_set >= {"args", "groups", "decay_norms_and_biases"}:
            given += [name for name in unused if name in shared.model_fields_set]
        if given:
            raise InputError(
                f"the task's {section} comes from a function, so this key would have no effect. Remove it.",
                key=f"{key}.{given[0]}",
            )


def optimizer_settings(config: Config, phase: Phase) -> tuple[OptimizerSettings, str]:
    """With the key under which they were given."""
    own = config.phases.get(phase.name)
    settings, key = config.optimizer, "optimizer"
    if own and own.optimizer:
        settings, key = own.optimizer, f"phases.{phase.name}.optimizer"
    return settings if phase.optimizer is None else settings.model_copy(update={"groups": []}), key


def schedule_settings(config: Config, phase: Phase) -> ScheduleSettings:
    own = config.phases.get(phase.name)
    return own.schedule if own and own.schedule else config.schedule


def _names(task: Task) -> dict[nn.Parameter, list[str]]:
    """A tied parameter has several."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in task.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return names


def parameter_names(task: Task) -> list[str]:
    return [name for names in _names(task).values() for name in names]


def _grouped(
    task: Task, phase: Phase, settings: OptimizerSettings
) -> tuple[dict[str, nn.Parameter], dict[str, GroupSettings | None]]:
    names = _names(task)
    own = {names[p][0]: p for p in phase.module.parameters() if p.is_floating_point() or p.is_complex()}
    return own, assign_groups(own, names, settings)


def freeze_groups(task: Task, phases: list[Phase], config: Config) -> None:
    """A parameter is frozen if every phase that could train it has it in a frozen group."""
    context = context_of(task)
    while context.frozen_by_groups:  # an earlier trainer's
        task.get_parameter(context.frozen_by_groups.pop()).requires_grad = True
    frozen: dict[nn.Parameter, bool] = {}
    for phase in phases:
        settings, key = optimizer_settings(config, phase)
        patterns = [pattern for group in settings.groups for pattern in group.match]
        check_patterns(parameter_names(task), patterns, f"{key}.groups", "parameter")
        parameters, groups = _grouped(task, phase, settings)
        for name, group in groups.items():
            frozen[parameters[name]] = frozen.get(parameters[name], True) and group is not None and group.frozen
    for name, parameter in task.named_parameters():
        if parameter.requires_grad and frozen.get(parameter):
            parameter.requires_grad = False
            context.frozen_by_groups.append(name)
    context.trainable = {name for name, parameter in task.named_parameters() if parameter.requires_grad}


def build_optimizer(
    task: Task, phase: Phase, config: Config, parallelism: Parallelism
) -> tuple[list[nn.Parameter], Optimizer | None]:
    """With the parameters that the phase may train."""
    settings, key = optimizer_settings(config, phase)
    parameters, groups = _grouped(task, phase, settings)
    parameters = {name: p for name, p in parameters.items() if not ((group := groups[name]) and group.frozen)}
    local = {name: parallelism.local_shard(parameter) for name, parameter in parameters.items()}
    sharding, scales = parallelism.optimizer_sharding(), None
    if not local:
        return [], None
    if phase.optimizer is not None:
        with _trainable_as_built(task):
            made = factories.from_function(phase.optimizer, phase.module, parameters, phase.name)
        for optimizer in made if any(local[name] is not parameters[name] for name in local) else ():
            _give_shards(optimizer, parallelism)
    elif not settings.is_built_in:
        made, scales = factories.from_settings(local, groups, settings, key, _import)
    else:
        return list(parameters.values()), NamedOptimizer(local, groups, settings, key, sharding)
    return list(parameters.values()), OwnOptimizers(made, scales, local, task, settings, key, sharding)


@contextlib.contextmanager
def _trainable_as_built(task: Task) -> Iterator[None]:
    """A function may pick the trainable parameters. On resume it must pick the same, whatever `before_step` did."""
    now, built = {parameter: parameter.requires_grad for parameter in task.parameters()}, context_of(task).trainable
    for name, parameter in task.named_parameters():
        parameter.requires_grad = name in built
    try:
        yield
    finally:
        for parameter, is_trainable in now.items():
            parameter.requires_grad = is_trainable


def _give_shards(optimizer: Any, parallelism: Parallelism) -> None:
    for group in optimizer.param_groups:
        group["params"] = [parallelism.local_shard(parameter) for parameter in group["params"]]
    for parameter in list(getattr(optimizer, "state", ())):  # Adagrad makes it at once
        entries = optimizer.state.pop(parameter)
        optimizer.state[parallelism.local_shard(parameter)] = {key: local_part(v) for key, v in entries.items()}


def _import(path: str, key: str) -> Any:
    place, _, name = path.rpartition(":")
    is_file = place.endswith(".py")
    if is_file and not Path(place).is_file():
        raise InputError(f"there is no file {place}. A path in a config is relative to that config.", key=key)
    try:
        module = import_file(Path(place).resolve()) if is_file else pkgutil.resolve_name(f"{place}:")
        found = functools.reduce(getattr, name.split("."), module)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"'{path}' cannot be imported: {error}.", key=key) from None
    if not callable(found):
        raise InputError(f"'{path}' is a {type(found).__name__}, not an optimiser's class.", key=key)
    return found
