"""Start-up, as one ordered list: from a job and its settings to a run that is ready for its next step.

Training and evaluation, new runs and stored ones, all come this way. Every function here is a collective.
"""

import contextlib
import functools
from dataclasses import replace
from typing import NamedTuple

import torch

from samestep.checkpoint import base, store
from samestep.checkpoint.as_built import AsBuilt
from samestep.checkpoint.encoding import encode
from samestep.checkpoint.tensor_file import check_storable
from samestep.config.changes import Change
from samestep.config.schema import Config
from samestep.engine import auto, checks, frozen_base, layers, monitor, prepare, resume
from samestep.engine.backend_flags import BackendFlags, autocast, explain_device_error
from samestep.engine.buffers import Buffers
from samestep.engine.data import open_data
from samestep.engine.evaluation.evaluator import Evaluator
from samestep.engine.imported import load_imported, load_imported_average, read_imported
from samestep.engine.meta import MetaWeights, is_on_meta
from samestep.engine.packed_rows import keep_documents_apart
from samestep.engine.phases import build_phases, checked_phases
from samestep.engine.progress import Progress
from samestep.engine.run import Run, RunSpec
from samestep.engine.state import TrainState, non_finite_parameters
from samestep.engine.stored import Stored
from samestep.engine.trial import Trial, lazy_weights
from samestep.launch.resources import choose_workers_and_threads
from samestep.optim.ema import Ema
from samestep.parallel.parallelism import FullySharded, Parallelism, ShardingOptions, make_parallelism
from samestep.parallel.shards import is_sharded, local_part
from samestep.parallel.world import World
from samestep.randomness import seed_generators
from samestep.strides import strides_to_keep
from samestep.task import context_of
from samestep.units import RunSize


class Started(NamedTuple):
    run: Run
    state: TrainState
    changes: list[Change]
    """What differs from the stored run."""


def start(spec: RunSpec, world: World, stored: Stored | None, *, to_train: bool) -> Started:
    """Settings that are `auto` are chosen at a run's first start. To try sizes, that start may be made twice."""
    if stored is not None:
        return _start(spec, world, stored, to_train=to_train)
    first = auto.with_precision(spec, world)
    started = _start(first, world, None, to_train=to_train)
    if to_train and spec.config.micro_batch_size == "auto" and started.state.phases:
        size = auto.largest_micro_batch(first, started.run, started.state)
        if size != started.run.config.micro_batch_size:
            del started
            first = replace(first, config=first.config.model_copy(update={"micro_batch_size": size}))
            started = _start(first, world, None, to_train=True)
    if to_train:
        auto.announce(spec.config, started.run.config)
    return started


def _start(spec: RunSpec, world: World, stored: Stored | None, *, to_train: bool) -> Started:
    # 1. The settings.
    spec = spec if to_train else prepare.for_evaluation(spec, world)
    job, task = spec.job, spec.job.task
    config = spec.config.resolved(stored.state.get("config") if stored else None)
    workers, threads = choose_workers_and_threads(world.rank_info, config.workers, config.threads, world.device.type)
    backend_flags = BackendFlags(config, threads, world.device)
    seed = functools.partial(seed_generators, config.seed, device=world.device)
    precision = autocast(config.precision, world.device)
    parallelism = _make_parallelism(config, spec, world)

    decisions = dict(stored.state.get("decisions", {"first_format": 1})) if stored else {}
    decisions.setdefault("first_format", spec.first_format or store.FORMAT_VERSION)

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
            # 4. The task and its weights. One that is to be sharded stays on the host, or on the meta device.
            meta = MetaWeights(task, world)
            cut = parallelism.cut if isinstance(parallelism, FullySharded) else None
            home = torch.device("cpu") if is_on_meta(task) or (cut and not lazy_weights(task)) else world.device
            weights = prepare.read_weights(stored, store.MODEL, task)
            left_out = base.left_out(weights)
            unchecked = left_out if is_on_meta(task) else {}
            if stored is None or left_out:
                with meta.recording():
                    prepare.initialize(job, seed, world)
            with world.together():
                imported = read_imported(job, size) if stored is None and to_train else None
                prepare.reset(task, config, size)
                phases = checked_phases(job, config) if job.train is not None else []
                trial = Trial(task, phases, batches, config.micro_batch_sizes, seed, precision)
                prepare.move_to_device(task, home)
                as_built, lazy = AsBuilt(task), lazy_weights(task)
                with meta.recording():
                    prepare.load_weights(job, config, stored, weights, trial, home, world)
                del weights
            meta.materialize(job.fill, seed, cut)
            with world.together():
                prepare.move_to_device(task, home if cut else world.device)
                prepare.set_modes(task, phases, config, stored, changed)
                as_built.note_loaded(task)
                check_storable(encode(task.state_dict()))
                keep_documents_apart(job, trial, is_first_start=stored is None)
            if stored is None or left_out:
                prepare.broadcast_weights(task, world)

            # 5. The average is copied before any layer is adapted or sharded.
            may_share = decisions["first_format"] > 1 and imported is None and cut is None
            average, averaged_rows = prepare.make_average(task, config, stored, meta, cut, world, may_share=may_share)
            load_imported_average(average, imported)
            tuning = prepare.choose_tuning(trial, average, config, stored, decisions, parallelism)
            stack.enter_context(tuning.laid_out())
            units = prepare.adapt_layers(task, config, parallelism, shares_batch_norm=bool(phases))
            if isinstance(parallelism, FullySharded):
                parallelism.shard(task, units, meta.shards)
                if average is not None:  # the task calls into it by its parts
                    parts = layers.called_modules(average, ["*"], "ema")
                    parallelism.shard(average, list({*units, *parts}), averaged_rows)
            if stored is None and to_train:
                frozen_base.choose(task, phases, lazy, config, parallelism, decisions)
            elif unchecked:
                frozen_base.check(task, unchecked, parallelism)
            built_infinite = non_finite_parameters(task)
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
                trial.check_single_sample(state.step, buffers)
        averaged = ema if config.eval.weights == "ema" else None
        evaluator = Evaluator(
            task, validation, parallelism, buffers, averaged, tuning, seed, precision, state.evaluation_weights
        )
        if to_train and not state.progress.is_over(size.total_steps, config.eval):
            earlier = stored.state["config"]["eval"] if stored else None
            config = monitor.check_monitor_and_direction(config, spec.config.eval.mode, earlier, evaluator, world)
            description["config"] = config.plain()
            checks.warn_of_dropout_left_off(task)
            checks.warn_where_shards_round_otherwise(config, built, decisions, parallelism)

    resources = {"processes": world.size, "threads": threads, "workers": workers}
    run = Run(
        config, size, world, batches, parallelism, evaluator, backend_flags, seed, precision, resources, description
    )
    return Started(replace(run, test=job.test, unit=job.unit), state, changes)


def _make_parallelism(config: Config, spec: RunSpec, world: World) -> Parallelism:
    gathers_bf16 = config.precision == "bf16" and not world.is_cpu
    options = ShardingOptions(config.sharding, config.sharding_group, config.bitwise, gathers_bf16, spec.split.train)
    return make_parallelism(world, options, functools.partial(explain_device_error, config))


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
