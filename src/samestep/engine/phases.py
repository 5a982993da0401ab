"""A task's phases, each with the parts that train it: optimiser, schedule, gradient sum and scale."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from samestep.config.schema import Config
from samestep.engine.buffers import Buffers
from samestep.engine.closure import ClosureStepper
from samestep.engine.gradients import GradientSum, choose_gradient_sum
from samestep.engine.losses import Losses
from samestep.engine.norm_groups import norm_groups
from samestep.engine.optimizers import (
    build_optimizer,
    optimizer_settings,
    parameter_names,
    refuse_unused_settings,
    schedule_settings,
)
from samestep.engine.scale import GradientScale
from samestep.engine.update import GradientNorms, Stepper
from samestep.engine.whole_batch import WholeBatchLosses
from samestep.errors import InputError, suggest
from samestep.job import Job
from samestep.optim.optimizer import Optimizer
from samestep.optim.schedules import Plateau, Rates, rates_from_function, rates_from_settings
from samestep.parallel.parallelism import Parallelism
from samestep.patterns import check_patterns
from samestep.task import Phase, Task, has_hook, is_active, needs_verdict
from samestep.units import RunSize

logger = logging.getLogger(__name__)


@dataclass
class PhaseState:
    definition: Phase
    name: str
    losses: Losses
    parameters: list[nn.Parameter]
    other_parameters: list[nn.Parameter]
    """The task's that this phase does not train."""
    optimizer: Optimizer | None
    stepper: Stepper
    schedule: Rates
    plateau: Plateau | None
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
    groups = {} if config.log.grad_norms == "auto" else config.log.grad_norms
    watched = [pattern for patterns in groups.values() for pattern in patterns]
    check_patterns(parameter_names(task), watched, "log.grad_norms", "parameter")
    for name in config.phases:
        if name not in names:
            raise InputError(f"phases.{name}: the task has no such phase. {suggest(name, names)}")
    phases = [replace(p, optimizer=p.optimizer or job.optimizer, schedule=p.schedule or job.schedule) for p in phases]
    for section in ("optimizer", "schedule"):
        refuse_unused_settings(section, phases, config)
    return phases


def build_phases(
    task: Task, phases: list[Phase], config: Config, size: RunSize, parallelism: Parallelism, buffers: Buffers
) -> list[PhaseState]:
    """Phases with the same module share an optimiser, unless one has optimiser settings or a function of its own."""
    built: list[PhaseState] = []
    optimizers: dict[tuple[Any, ...], tuple[list[nn.Parameter], Optimizer | None]] = {}
    for phase in phases:
        settings, key = optimizer_settings(config, phase)
        if (identity := (phase.module, key, phase.optimizer)) not in optimizers:
            optimizers[identity] = build_optimizer(task, phase, config, parallelism)
        parameters, optimizer = optimizers[identity]
        schedule = _build_schedule(phase, optimizer.peak_rates if optimizer else [settings.lr], config, size)
        built.append(_build_phase(task, phase, parameters, optimizer, *schedule, config, parallelism, buffers))
    if not any(phase.optimizer for phase in built):
        raise InputError(
            "The task has no parameter to train. Check that it has modules, and that no group freezes all."
        )
    warmup = max(schedule_settings(config, phase).warmup.steps(size) for phase in phases)
    if warmup > size.total_steps:
        logger.warning(
            "The run ends at step %d, inside its warm-up of %d steps, so it never reaches the full rate.",
            *(size.total_steps, warmup),
        )
    return built


def _build_schedule(phase: Phase, peaks: list[float], config: Config, size: RunSize) -> tuple[Rates, Plateau | None]:
    if phase.schedule is not None:
        return rates_from_function(phase.schedule, peaks, size, phase.name), None
    settings = schedule_settings(config, phase)
    plateau = Plateau(settings, settings.warmup.steps(size)) if settings.name == "plateau" else None
    return rates_from_settings(settings, peaks, size, plateau), plateau


def _build_phase(
    task: Task,
    phase: Phase,
    parameters: list[nn.Parameter],
    optimizer: Optimizer | None,
    schedule: Rates,
    plateau: Plateau | None,
    config: Config,
    parallelism: Parallelism,
    buffers: Buffers,
) -> PhaseState:
    world, fp16, has_after_update = parallelism.world, config.precision == "fp16", has_hook(task, "after_update")
    dtype = torch.float64 if any(p.dtype == torch.float64 for p in parameters) else torch.float32
    scale = GradientScale(phase.name, config.batch_size, dtype, world.device, is_cpu=world.is_cpu, fp16=fp16)
    groups = {
        f"grad_norm/{name}": set(map(parallelism.local_shard, members))
        for name, members in norm_groups(task, parameters, config.log.grad_norms).items()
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
    losses = (
        WholeBatchLosses(task, phase, scale, parallelism, buffers)
        if phase.encode is not None
        else Losses(task, phase, scale, parallelism)
    )
    own, has_closure = set(parameters), optimizer is not None and optimizer.settings.closure
    return PhaseState(
        definition=phase,
        name=phase.name,
        losses=losses,
        parameters=parameters,
        other_parameters=[parameter for parameter in task.parameters() if parameter not in own],
        optimizer=optimizer,
        stepper=ClosureStepper(optimizer, norms, scale, world) if has_closure else Stepper(optimizer, norms),
        schedule=schedule,
        plateau=plateau,
        scale=scale,
        gradient_sum=gradient_sum,
        norms=norms,
        has_after_update=has_after_update,
        update_may_draw=has_after_update or (optimizer is not None and optimizer.may_draw),
        skips_on_device=not (world.is_cpu or needs_verdict(task)) and (optimizer is None or optimizer.skips_itself),
    )
