"""Start-up, as one ordered list: from a job and its settings to a run that is ready for its next step.

Training and evaluation, new runs and stored ones, all come this way. Every function here is a collective.
"""

import contextlib
import functools
import logging
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from samestep.checkpoint import base, store
from samestep.checkpoint.as_built import AsBuilt
from samestep.checkpoint.encoding import encode
from samestep.checkpoint.loading import buffer_slots, rebuild_from, start_from
from samestep.checkpoint.reader import CheckpointReader
from samestep.checkpoint.tensor_file import check_storable
from samestep.config.changes import Change
from samestep.config.schema import Config
from samestep.cpu_kernels.memory_format import ChannelsLast, convolution_weights, set_channels_last
from samestep.cpu_kernels.tuning import Tuning
from samestep.data.batches import on_cpu
from samestep.engine import checks, frozen_base, layers, layout, monitor, resume
from samestep.engine.backend_flags import BackendFlags, anomaly_mode, autocast, explain_device_error
from samestep.engine.buffers import Buffers
from samestep.engine.data import open_data
from samestep.engine.evaluation.evaluator import Evaluator
from samestep.engine.imported import load_imported, load_imported_average, read_imported
from samestep.engine.optimizers import freeze_groups
from samestep.engine.packed_rows import keep_documents_apart
from samestep.engine.phases import build_phases, checked_phases
from samestep.engine.progress import Progress
from samestep.engine.run import Run, RunSpec
from samestep.engine.state import TrainState, load_modes, load_module, non_finite_parameters
from samestep.engine.trial import Trial, lazy_weights
from samestep.errors import InputError
from samestep.launch.resources import choose_workers_and_threads
from samestep.modes import start_training_mode
from samestep.optim.ema import Ema, copy_for_average
from samestep.optim.shared_weights import frozen_in_both
from samestep.parallel.parallelism import FullySharded, Parallelism, choose_parallelism
from samestep.parallel.shards import default_units, is_sharded, local_part
from samestep.parallel.world import World
from samestep.randomness import seed_generators
from samestep.strides import strides_to_keep
from samestep.task import Job, Task, context_of, has_hook
from samestep.units import RunSize

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stored:
    """What a start goes on from: a checkpoint, or for evaluation any of a run's weight files."""

    files: CheckpointReader
    step: int
    total_steps: int
    is_average: bool = False
    """Whether the average's weights stand in for the live ones."""
    state: dict[str, Any] = field(default_factory=dict)
    """The content of the state file, if there is one."""

    @classmethod
    def from_checkpoint(cls, files: CheckpointReader) -> "Stored":
        state = files.read(store.STATE) or {}
        return cls(files, state["progress"]["step"], state["total_steps"], state=state)


class Started(NamedTuple):
    run: Run
    state: TrainState
    changes: list[Change]
    """What differs from the stored run."""


def start(spec: RunSpec, world: World, stored: Stored | None, *, to_train: bool) -> Started:
    # 1. The settings. Evaluation shards nothing, as that cannot be undone and the task may yet be trained.
    job, task = spec.job, spec.job.task
    config = spec.config.resolved(stored.state.get("config") if stored else None)
    if not to_train:
        config = config.model_copy(update={"sharding": "none"})
        job = job if lazy_weights(task) else replace(job, train=None)
    workers, threads = choose_workers_and_threads(world.rank_info, config.workers, config.threads, world.device.type)
    backend_flags = BackendFlags(
        threads, config.bitwise, config.tf32, world.device, anomaly_mode(config), bool(config.compile)
    )
    seed = functools.partial(seed_generators, config.seed, device=world.device)
    precision = autocast(config.precision, world.device)
    parallelism = choose_parallelism(config.sharding, world)(world, functools.partial(explain_device_error, config))

    decisions = dict(stored.state.get("decisions", {"first_format": 1})) if stored else {}
    decisions.setdefault("first_format", store.FORMAT_VERSION)

    # 2. The data, and from it the run's length.
    earlier_state = stored.state if stored else {}
    assignment, batches, validation, size = open_data(spec, job, config, earlier_state, decisions, workers, parallelism)
    size = size if to_train else replace(size, total_steps=stored.total_steps if stored else 0)

    # 3. All processes must run the same job, and a resumed run must be the one that was stored.
    description = resume.describe_run(job, config, size, assignment)
    checks.check_ranks_match(description, world)
    resumes = stored is not None and to_train
    with world.together():
        changes = resume.check_changes(spec, config, description, stored.state) if stored and resumes else []
    changed = {change.key for change in changes if change.alters_steps}

    with backend_flags.applied(), contextlib.ExitStack() as stack:
        with world.watchdog.excusing("preparing the task"):
            # 4. The task, on its device and with its weights.
            weights = stored.files.read(store.MODEL) if stored else None
            needs_first_weights = stored is None or bool(base.left_out(weights))
            if needs_first_weights:
                _initialize(job, seed, world)
            with world.together():
                imported = read_imported(job, size) if stored is None and to_train else None
                _reset(task, config, size)
                phases = checked_phases(job, config) if job.train is not None else []
                trial = Trial(task, phases, batches, config.micro_batch_sizes, seed, precision)
                _move_to_device(task, world.device)
                as_built, lazy = AsBuilt(task), lazy_weights(task)
                _load_weights(job, config, stored, weights, trial, world)
                del weights
                if config.memory_format == "channels_last":
                    set_channels_last(convolution_weights(task))
                freeze_groups(task, phases, config)
                if phases:
                    start_training_mode(task)
                if stored is not None:
                    _load_modes(task, stored, changed)
                as_built.note_loaded(task)
                check_storable(encode(task.state_dict()))
                keep_documents_apart(job, trial, is_first_start=stored is None)
            if needs_first_weights:
                _broadcast_weights(task, world)
            if stored is None and to_train:
                frozen_base.choose(task, phases, lazy, config, world, decisions)
            built_infinite = non_finite_parameters(task)

            # 5. The average is copied before any layer is adapted or sharded.
            may_share = decisions["first_format"] > 1 and imported is None and not isinstance(parallelism, FullySharded)
            average = _make_average(task, config, stored, world, may_share=may_share)
            load_imported_average(average, imported)
            tuning = _choose_tuning(trial, average, config, stored, decisions, parallelism)
            stack.enter_context(tuning.laid_out())
            _parallelize(task, average, config, parallelism, shares_batch_norm=bool(phases))
            ema = Ema(task, average, config.ema, local_part) if average is not None and config.ema else None
            if ema is not None:
                ema.choose_copied(stored.state.get("ema") if stored else None, decisions["first_format"])
            buffers = Buffers(task, world, as_format_1=decisions["first_format"] == 1)
            if stored is not None:
                buffers.load_cache_attributes(stored.state.get("cache_attributes", {}))

            # 6. Optimisers, and the rest of the state.
            with world.together():
                built = build_phases(task, phases, config, size, parallelism, buffers) if to_train and phases else []
            strides = strides_to_keep(parameter for parameter in task.parameters() if not is_sharded(parameter))
            state = TrainState(
                task,
                built,
                buffers,
                ema,
                Progress(stored.step if stored else 0),
                strides,
                built_infinite,
                as_built,
                tuning,
                decisions,
            )
            if stored is not None and resumes:
                changes += _resume(state, stored, spec, changed, batches.positions, parallelism)
            elif imported is not None:
                with world.together():
                    load_imported(state, imported, config.batch_size, parallelism)
            _show_run_to_task(state, size)

        # 7. Mistakes that would otherwise show only in the first step.
        with world.together():
            if built and (stored is None or changed) and not parallelism.in_lockstep:
                trial.check_single_sample(state.step, buffers, config.micro_batch_size)
        averaged = ema if config.eval.weights == "ema" else None
        evaluator = Evaluator(
            task, validation, parallelism, buffers, averaged, tuning, seed, precision, state.evaluation_weights
        )
        if to_train and not state.progress.is_over(size.total_steps, config.eval):
            earlier = stored.state["config"]["eval"] if stored else None
            config = monitor.check_monitor_and_direction(config, spec.config.eval.mode, earlier, evaluator, world)
            description["config"] = config.plain()
            checks.warn_of_dropout_left_off(task)

    resources = {"processes": world.size, "threads": threads, "workers": workers}
    run = Run(
        config, size, world, batches, parallelism, evaluator, backend_flags, seed, precision, resources, description
    )
    return Started(replace(run, test=job.test), state, changes)


def _initialize(job: Job, seed: Any, world: World) -> None:
    """One process on each host goes first, as it may download."""
    if job.initialize is not None and not context_of(job.task).is_initialized:
        for goes_first in (True, False):
            with world.together():
                if (world.rank_info.local_rank == 0) == goes_first:
                    seed("initialize")
                    job.initialize()


def _reset(task: Task, config: Config, size: RunSize) -> None:
    """Clear what an earlier trainer has left on the task."""
    if any(map(is_sharded, task.parameters())):
        raise InputError("This task was sharded by an earlier run, and cannot be loaded again. Build a new one.")
    context = context_of(task)
    context.is_initialized, context.total_steps, context.ema, context.latest_values = True, size.total_steps, None, None
    task.step = 0
    layers.undo_adaptations(task)
    checks.check_layers(task, config)


def _move_to_device(task: nn.Module, device: torch.device) -> None:
    task.to(device)
    for module in task.modules():
        for name, buffer in module._buffers.items():
            # An expanded tensor cannot be written to.
            if buffer is not None and not is_lazy(buffer) and buffer.layout == torch.strided and 0 in buffer.stride():
                module._buffers[name] = buffer.contiguous()


def _load_weights(
    job: Job, config: Config, stored: Stored | None, weights: dict[str, Any] | None, trial: Trial, world: World
) -> None:
    if config.init_from is not None and (weights is None or base.left_out(weights)):
        if trial.phases:
            trial.materialize_lazy_weights()
        if weights is None:
            match = start_from(job.task, config.init_from, job.adapt_weights)
            text = f"Loaded {len(match.loaded)} tensors from {config.init_from.path}.{match.leftovers()}"
            logger.log(logging.INFO if match.is_exact else logging.WARNING, "%s", text)
        else:
            rebuild_from(job.task, config.init_from, job.adapt_weights)
    if stored is not None and weights is not None:
        if base.left_out(weights):  # rank 0's base is then sent to the others, as at the first start
            weights = base.fill_in(weights, job.task.state_dict(), checks=world.is_first)
        load_module(job.task, weights, stored.state, world.device, averaged=stored.is_average)
    trial.materialize_lazy_weights()


def _load_modes(task: Task, stored: Stored, changed: set[str]) -> None:
    # New options or groups may freeze other things, and then the task as it was built is right.
    if not any(key.startswith("options.") or key.endswith("optimizer.groups") for key in changed):
        load_modes(task, stored.state)


def _broadcast_weights(task: Task, world: World) -> None:
    """A task that was built from Python may differ between processes."""
    weights: list[Tensor] = [t for t in chain(task.parameters(), task.buffers()) if t.layout == torch.strided]
    shapes = [(tuple(tensor.shape), tensor.dtype) for tensor in weights]
    is_same = world.broadcast(shapes) == shapes
    with world.together():
        if not is_same:
            raise InputError("The task's weights have other shapes than on rank 0. Build it the same everywhere.")
    world.broadcast_tensors(weights)
    for _, owner, name in buffer_slots(task) if world.size > 1 else ():
        if (buffer := owner._buffers[name]) is not None and buffer.layout != torch.strided:
            owner._buffers[name] = world.broadcast(on_cpu(buffer)).to(buffer.device)


def _make_average(
    task: Task, config: Config, stored: Stored | None, world: World, *, may_share: bool
) -> nn.Module | None:
    if config.ema is None:
        return None
    weights = stored.files.read(store.EMA) if stored else None
    with world.together():
        device = torch.device("cpu") if config.ema.device == "cpu" else world.device
        shared = set(frozen_in_both(task, weights or {})) if may_share and device == world.device else set()
        if config.memory_format == "auto" and (has_hook(task, "before_step") or has_hook(task, "after_update")):
            shared -= set(convolution_weights(task))  # a hook may have them reordered in place
        average = copy_for_average(task, shared).to(device)
        if stored is not None and weights is not None:
            if base.left_out(weights):
                weights = base.fill_in(weights, average.state_dict(), checks=world.is_first)
            load_module(average, weights, stored.state, device, averaged=True)
    return average


def _choose_tuning(
    trial: Trial,
    average: nn.Module | None,
    config: Config,
    stored: Stored | None,
    decisions: dict[str, Any],
    parallelism: Parallelism,
) -> Tuning:
    is_format_1 = stored is not None and bool(stored.state) and "decisions" not in stored.state
    weights = [*convolution_weights(trial.task), *(convolution_weights(average) if average is not None else ())]
    is_wanted = (
        config.memory_format == "auto"
        and not isinstance(parallelism, FullySharded)  # FSDP2 shards rows
        and layout.wants_channels_last(trial, config, decisions, parallelism.world, is_format_1=is_format_1)
    )
    return Tuning(
        trial.task,
        ChannelsLast(weights if is_wanted else ()),
        patches_layers=config.memory_format != "as_built" and not config.compile,
        hides_layout=decisions["first_format"] > 1,
    )


def _parallelize(
    task: Task, average: nn.Module | None, config: Config, parallelism: Parallelism, *, shares_batch_norm: bool
) -> None:
    world = parallelism.world
    if shares_batch_norm and (settings := config.shared_batch_norm) is not None:
        parallelism.share_statistics(layers.share_batch_norm(task, settings, len(config.micro_batch_sizes), world))
    with world.together():
        layers.recompute(task, config.activation_checkpointing)
        layers.compile_modules(task, config.compile, config.bitwise)
        units = layers.called_modules(task, config.sharding_units, "sharding_units") or default_units(task)
    if isinstance(parallelism, FullySharded):
        if config.bitwise:
            logger.warning("With sharding: full, the bits depend on the process count, even under bitwise.")
        parallelism.shard(task, units)
        if average is not None:  # the task calls into it by its parts
            parallelism.shard(average, list({*units, *layers.called_modules(average, ["*"], "ema")}))


def _resume(
    state: TrainState, stored: Stored, spec: RunSpec, changed: set[str], positions: range, parallelism: Parallelism
) -> list[Change]:
    world = parallelism.world
    # Each position's sums go to the process that now computes it; those of one that no longer exists, to rank 0.
    count = len(spec.config.resolved(stored.state["config"]).micro_batch_sizes)
    state.progress = Progress.from_state_dict(
        stored.state["progress"], keeps=lambda position: position in positions or (position >= count and world.is_first)
    )
    state.load_phases(stored.state)
    if changed & {"eval.monitor", "eval.mode", "eval.weights", "eval.max_batches"} or any(
        key.startswith("validation ") for key in changed
    ):
        state.progress.forget_best()
        for plateau in (phase.plateau for phase in state.phases if phase.plateau):
            plateau.forget_best()
    # After a restart by the launcher, a checkpoint of this same job has had its reset.
    launch_id = world.rank_info.launch_id
    reset = spec.reset_optimizer and not world.broadcast(bool(launch_id) and stored.state.get("job_id") == launch_id)
    state.load_optimizers(stored.files, parallelism, reset=reset, accept_changes=spec.accept_changes)
    return [Change("optimiser state", "kept", "reset")] if reset else []


def _show_run_to_task(state: TrainState, size: RunSize) -> None:
    context = context_of(state.task)
    context.latest_values = state.progress.latest_values
    if state.ema is not None:
        context.ema = state.ema.module
        context_of(context.ema).total_steps = size.total_steps  # type: ignore[arg-type]
    state.show_step()
