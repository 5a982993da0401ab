"""A task's phases, each with the parts that train it: optimiser, schedule, gradient sum and scale."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from samestep.config.schema import Config
from samestep.engine.gradients import GradientSum, choose_gradient_sum
from samestep.engine.scale import GradientScale
from samestep.engine.update import GradientNorms
from samestep.errors import InputError, suggest
from samestep.optim.optimizer import NamedOptimizer, Optimizer, assign_groups
from samestep.optim.own import OwnOptimizers, call_factory
from samestep.optim.schedules import Rates, rates_from_function, rates_from_settings
from samestep.optim.settings import GroupSettings, OptimizerSettings, ScheduleSettings
from samestep.parallel.parallelism import Parallelism
from samestep.patterns import check_patterns, matches
from samestep.task import Job, Phase, Task, context_of, has_hook, is_active
from samestep.units import RunSize

logger = logging.getLogger(__name__)

_USED_BESIDE_A_FUNCTION = ("clip_norm", "closure", "adaptive_accumulation")


@dataclass
class PhaseState:
    definition: Phase
    name: str
    loss: Callable[..., Any]
    parameters: list[nn.Parameter]
    other_parameters: list[nn.Parameter]
    """The task's that this phase does not train."""
    optimizer: Optimizer | None
    schedule: Rates
    scale: GradientScale
    gradient_sum: GradientSum
    norms: GradientNorms
    has_after_update: bool
    update_may_draw: bool
    """Seeding costs a tiny step a tenth of its time, so an update that draws no random numbers goes without."""
    skips_on_device: bool
    """A fused optimiser on a GPU can be told there to skip. Otherwise the host must wait to learn whether to."""
    has_outputs: bool | None = None
    """Whether its loss returns `outputs`; None until it has run."""

    def runs_at(self, step: int) -> bool:
        """Between its updates, a phase still runs forward if later phases may need its outputs."""
        return is_active(self.definition, step) and (self.updates_at(step) or self.has_outputs is not False)

    def updates_at(self, step: int) -> bool:
        return step % self.definition.every == 0

    def frozen_at(self, step: int) -> list[nn.Parameter]:
        return self.other_parameters if self.updates_at(step) else self.other_parameters + self.parameters

    def logged_values(self, lr: float) -> dict[str, float]:
        return {} if self.optimizer is None else {"lr": lr, **self.optimizer.logged_values()}


def checked_phases(job: Job, config: Config) -> list[Phase]:
    """Each with the job's optimiser and schedule, unless it has its own."""
    task = job.task
    if type(task).phases is Task.phases and getattr(task.loss, "__func__", None) is Task.loss:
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
    check_patterns(_all_names(task), watched, "log.grad_norms", "parameter")
    for name in config.phases:
        if name not in names:
            raise InputError(f"phases.{name}: the task has no such phase. {suggest(name, names)}")
    phases = [replace(p, optimizer=p.optimizer or job.optimizer, schedule=p.schedule or job.schedule) for p in phases]
    for section in ("optimizer", "schedule"):
        _refuse_unused_settings(section, phases, config)
    return phases


def _refuse_unused_settings(section: str, phases: list[Phase], config: Config) -> None:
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


def _optimizer_settings(config: Config, phase: Phase) -> tuple[OptimizerSettings, str]:
    """With the key under which they were given."""
    own = config.phases.get(phase.name)
    settings, key = config.optimizer, "optimizer"
    if own and own.optimizer:
        settings, key = own.optimizer, f"phases.{phase.name}.optimizer"
    return settings if phase.optimizer is None else settings.model_copy(update={"groups": []}), key


def _schedule_settings(config: Config, phase: Phase) -> ScheduleSettings:
    own = config.phases.get(phase.name)
    return own.schedule if own and own.schedule else config.schedule


def _names(task: Task) -> dict[nn.Parameter, list[str]]:
    """A tied parameter has several."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in task.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return names


def _all_names(task: Task) -> list[str]:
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
        settings, key = _optimizer_settings(config, phase)
        patterns = [pattern for group in settings.groups for pattern in group.match]
        check_patterns(_all_names(task), patterns, f"{key}.groups", "parameter")
        parameters, groups = _grouped(task, phase, settings)
        for name, group in groups.items():
            frozen[parameters[name]] = frozen.get(parameters[name], True) and group is not None and group.frozen
    for name, parameter in task.named_parameters():
        if parameter.requires_grad and frozen.get(parameter):
            parameter.requires_grad = False
            context.frozen_by_groups.append(name)


def build_phases(
    task: Task, phases: list[Phase], config: Config, size: RunSize, parallelism: Parallelism
) -> list[PhaseState]:
    """Phases with the same module share an optimiser, unless one has optimiser settings or a function of its own."""
    built: list[PhaseState] = []
    optimizers: dict[tuple[Any, ...], tuple[list[nn.Parameter], Optimizer | None]] = {}
    for phase in phases:
        settings, key = _optimizer_settings(config, phase)
        if (identity := (phase.module, key, phase.optimizer)) not in optimizers:
            optimizers[identity] = _build_optimizer(task, phase, settings, key, parallelism)
        parameters, optimizer = optimizers[identity]
        peaks = optimizer.peak_rates if optimizer else [settings.lr]
        if phase.schedule is not None:
            schedule = rates_from_function(phase.schedule, peaks, size, phase.name)
        else:
            schedule = rates_from_settings(_schedule_settings(config, phase), peaks, size)
        built.append(_build_phase(task, phase, parameters, optimizer, schedule, config, parallelism))
    if not any(phase.optimizer for phase in built):
        raise InputError(
            "The task has no parameter to train. Check that it has modules, and that no group freezes all."
        )
    warmup = max(_schedule_settings(config, phase).warmup.steps(size) for phase in phases)
    if warmup > size.total_steps:
        logger.warning(
            "The run ends at step %d, inside its warm-up of %d steps, so it never reaches the full rate.",
            *(size.total_steps, warmup),
        )
    return built


def _build_optimizer(
    task: Task, phase: Phase, settings: OptimizerSettings, key: str, parallelism: Parallelism
) -> tuple[list[nn.Parameter], Optimizer | None]:
    """With the parameters that the phase may train."""
    parameters, groups = _grouped(task, phase, settings)
    parameters = {name: p for name, p in parameters.items() if not ((group := groups[name]) and group.frozen)}
    local = {name: parallelism.local_shard(parameter) for name, parameter in parameters.items()}
    sharding = parallelism.optimizer_sharding()
    if not local:
        return [], None
    if phase.optimizer is None:
        return list(parameters.values()), NamedOptimizer(local, groups, settings, key, sharding)
    made = call_factory(phase.optimizer, phase.module, parameters, phase.name)
    return list(parameters.values()), OwnOptimizers(made, local, task, settings, key, sharding)


def _build_phase(
    task: Task,
    phase: Phase,
    parameters: list[nn.Parameter],
    optimizer: Optimizer | None,
    schedule: Rates,
    config: Config,
    parallelism: Parallelism,
) -> PhaseState:
    world, fp16, has_after_update = parallelism.world, config.precision == "fp16", has_hook(task, "after_update")
    dtype = torch.float64 if any(p.dtype == torch.float64 for p in parameters) else torch.float32
    scale = GradientScale(phase.name, config.batch_size, dtype, world.device, is_cpu=world.is_cpu, fp16=fp16)
    named = list(task.named_parameters(remove_duplicate=False))
    groups = {
        f"grad_norm/{group}": {parallelism.local_shard(p) for name, p in named if matches(name, patterns)}
        for group, patterns in config.log.grad_norms.items()
    }
    clip_norm = optimizer.settings.clip_norm if optimizer else None
    has_16_bit = any(parameter.element_size() < 4 for parameter in parameters)
    clips_each_step = optimizer is not None and optimizer.accumulator is None
    norms = GradientNorms(
        clip_norm if clips_each_step else None, groups, parallelism.norms, scale.uses_numbers, has_16_bit
    )
    gradient_sum = choose_gradient_sum(parallelism, config.bitwise)(
        parameters,
        len(config.micro_batch_sizes),
        scale,
        parallelism,
        keeps_side_results=has_after_update,
        update_writes_gradients=fp16 or (optimizer is not None and bool(clip_norm or not optimizer.is_fused)),
    )
    own = set(parameters)
    return PhaseState(
        definition=phase,
        name=phase.name,
        loss=parallelism.wrap(task, phase.loss),
        parameters=parameters,
        other_parameters=[parameter for parameter in task.parameters() if parameter not in own],
        optimizer=optimizer,
        schedule=schedule,
        scale=scale,
        gradient_sum=gradient_sum,
        norms=norms,
        has_after_update=has_after_update,
        update_may_draw=has_after_update or (optimizer is not None and optimizer.may_draw),
        skips_on_device=not world.is_cpu and not has_after_update and (optimizer is None or optimizer.skips_itself),
    )
