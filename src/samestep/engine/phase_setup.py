"""From a task's phases and the settings to runners with their optimisers and schedules."""

import logging

from torch import nn

from samestep.config.schema import Config
from samestep.engine.model import Model
from samestep.engine.phase import PhaseRunner
from samestep.errors import InputError, suggest
from samestep.optim.optimizer import Optimizer, Sharding, assign_groups
from samestep.optim.schedules import make_schedule
from samestep.optim.settings import GroupSettings, OptimizerSettings, ScheduleSettings
from samestep.patterns import check_patterns
from samestep.task import Phase, Task

logger = logging.getLogger(__name__)


def checked_phases(task: Task, config: Config) -> list[Phase]:
    if type(task).phases is Task.phases and type(task).loss is Task.loss and "loss" not in vars(task):
        raise InputError(f"{type(task).__name__} needs a method loss(self, batch), or phases(self).")
    phases = list(task.phases())
    if not phases or not all(isinstance(phase, Phase) for phase in phases):
        raise InputError(f"{type(task).__name__}.phases() must return one or more samestep.Phase objects.")
    names = [phase.name for phase in phases]
    own = set(task.parameters())
    for phase in phases:
        if names.count(phase.name) > 1:
            raise InputError(f"Two phases are called '{phase.name}'. Give each its own name.")
        if not own.issuperset(phase.module.parameters()):
            raise InputError(f"The module of phase '{phase.name}' is no part of the task, so it would not be saved.")
    watched = [pattern for patterns in config.log.grad_norms.values() for pattern in patterns]
    check_patterns(
        [name for listed in _names(task).values() for name in listed], watched, "log.grad_norms", "parameter"
    )
    for name in config.phases:
        if name not in names:
            raise InputError(f"phases.{name}: the task has no such phase. {suggest(name, names)}")
    return phases


def optimizer_settings(config: Config, phase: Phase) -> tuple[OptimizerSettings, str]:
    """With the key under which they were given."""
    own = config.phases.get(phase.name)
    return (
        (own.optimizer, f"phases.{phase.name}.optimizer") if own and own.optimizer else (config.optimizer, "optimizer")
    )


def schedule_settings(config: Config, phase: Phase) -> ScheduleSettings:
    own = config.phases.get(phase.name)
    return own.schedule if own and own.schedule else config.schedule


def _names(task: Task) -> dict[nn.Parameter, list[str]]:
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in task.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return names


def _grouped(
    task: Task, phase: Phase, config: Config
) -> tuple[dict[str, nn.Parameter], dict[str, GroupSettings | None]]:
    names = _names(task)
    own = {names[p][0]: p for p in phase.module.parameters() if p.is_floating_point() or p.is_complex()}
    return own, assign_groups(own, names, optimizer_settings(config, phase)[0])


def freeze_groups(task: Task, phases: list[Phase], config: Config) -> None:
    """A parameter is frozen if every phase that could train it has it in a frozen group."""
    # What an earlier trainer's groups froze is no property of the task.
    for name in vars(task).pop("_frozen_by_groups", ()):
        task.get_parameter(name).requires_grad = True
    all_names = [name for names in _names(task).values() for name in names]
    frozen: dict[nn.Parameter, bool] = {}
    for phase in phases:
        settings, key = optimizer_settings(config, phase)
        check_patterns(all_names, (p for group in settings.groups for p in group.match), f"{key}.groups", "parameter")
        parameters, groups = _grouped(task, phase, config)
        for name, group in groups.items():
            frozen[parameters[name]] = frozen.get(parameters[name], True) and group is not None and group.frozen
    newly = {name: p for name, p in task.named_parameters() if p.requires_grad and frozen.get(p)}
    for parameter in newly.values():
        parameter.requires_grad = False
    vars(task)["_frozen_by_groups"] = list(newly)


def make_runners(model: Model, phases: list[Phase]) -> list[PhaseRunner]:
    """Phases with the same module share an optimiser, unless one has optimiser settings of its own."""
    setup = model.setup
    sharding = None
    if model.shards is not None:
        sharding = Sharding(norms=model.shards.norms)
    elif setup.sharding == "optimizer":
        sharding = Sharding(partitioned=setup.world.partitioned)
    runners: list[PhaseRunner] = []
    first_users: dict[nn.Module, tuple[list[nn.Parameter], Optimizer | None]] = {}
    for phase in phases:
        settings, key = optimizer_settings(setup.config, phase)
        if key == "optimizer" and phase.module in first_users:
            trained, optimizer = first_users[phase.module]
        else:
            parameters, groups = _grouped(setup.task, phase, setup.config)
            parameters = {name: p for name, p in parameters.items() if not ((group := groups[name]) and group.frozen)}
            stand_ins = {name: model.stand_in(parameter) for name, parameter in parameters.items()}
            trained = list(parameters.values())
            optimizer = Optimizer(stand_ins, groups, settings, key, sharding) if parameters else None
            if key == "optimizer":
                first_users[phase.module] = (trained, optimizer)
        lr = (optimizer.settings if optimizer else settings).lr
        schedule = make_schedule(schedule_settings(setup.config, phase), lr, setup.size)
        runners.append(PhaseRunner(model, phase, trained, optimizer, schedule))
    if not any(runner.optimizer for runner in runners):
        raise InputError(
            "The task has no parameter to train. Check that it has modules, and that no group freezes all."
        )
    warmup = max(schedule_settings(setup.config, phase).warmup.steps(setup.size) for phase in phases)
    if warmup > setup.size.total_steps:
        logger.warning(
            "The run ends at step %d, inside its warm-up of %d steps, so it never reaches the full rate.",
            setup.size.total_steps,
            warmup,
        )
    return runners
