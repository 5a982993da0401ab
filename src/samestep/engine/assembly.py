"""Putting a run's state together, new or from a checkpoint. Everything here is a collective."""

import functools
import logging
from typing import Any

import torch
from torch import nn

from samestep.checkpoint import store
from samestep.checkpoint.encoding import encode
from samestep.checkpoint.tensor_file import check_storable
from samestep.checkpoint.weights import load_into, match_weights, start_from
from samestep.engine import layers, phase_setup, preparation
from samestep.engine.buffers import Buffers
from samestep.engine.model import Model
from samestep.engine.progress import Progress
from samestep.engine.setup import Setup
from samestep.engine.sharded_state import own_part
from samestep.engine.state import RunState, non_finite_parameters, unsaved_buffers
from samestep.engine.stored_run import StoredRun
from samestep.errors import InputError
from samestep.optim.ema import Ema, copy_for_average
from samestep.parallel.shards import Shards, default_units, is_sharded, local_part
from samestep.task import Phase
from samestep.tuning.memory_format import lay_out

logger = logging.getLogger(__name__)


def build_state(setup: Setup, stored: StoredRun | None, *, changed: set[str], reset_optimizer: bool) -> RunState:
    """`changed` holds the keys of the settings that differ from the stored run's."""
    task, world = setup.task, setup.world
    with world.watchdog.excusing("preparing the task"):
        phases = _prepare_task(setup, stored, changed)
        unbounded = non_finite_parameters(task)
        model = _make_model(setup, _make_average(setup, stored))
        with world.together():
            runners = phase_setup.make_runners(model, phases) if phases else []
        state = RunState(model, Progress(), runners, unbounded)
        if stored is not None:
            _restore_progress(state, stored.state, changed)
            _restore_optimizers(state, stored, reset_optimizer)
        state.tell_task()
    with world.together():
        if phases and (stored is None or changed) and not model.in_lockstep:
            preparation.check_single_sample_micro_batch(setup, phases, state.progress.step)
    return state


def _prepare_task(setup: Setup, stored: StoredRun | None, changed: set[str]) -> list[Phase]:
    task, world = setup.task, setup.world
    weights = stored.read(store.MODEL) if stored else None
    if not vars(task).get("_is_initialized") and stored is None:
        _initialize(setup)
    vars(task)["_is_initialized"] = True
    with world.together():
        if any(map(is_sharded, task.parameters())):
            raise InputError("This task was sharded by an earlier run, and cannot be loaded again. Build a new one.")
        vars(task).update(step=0, _total_steps=setup.size.total_steps, ema=None, _latest_values=None)
        layers.undo_adaptations(task)
        preparation.check_layers(setup)
        phases = phase_setup.checked_phases(task, setup.config) if setup.order else []
        preparation.move_to_device(task, world.device)
        _load_weights(setup, phases, weights)
        lay_out(task, setup.config.memory_format)
        phase_setup.freeze_groups(task, phases, setup.config)
        if phases:
            preparation.start_training_mode(task)
        if stored is not None:
            _restore_switches(task, stored.state, changed)
        check_storable(encode(task.state_dict()))
        shapes = [(tuple(tensor.shape), tensor.dtype) for tensor in preparation.weights_of(task)]
    if stored is None:  # a task built from Python may differ between processes
        is_same = world.broadcast(shapes) == shapes
        with world.together():
            if not is_same:
                raise InputError("The task's weights have other shapes than on rank 0. Build it the same everywhere.")
        world.broadcast_tensors(preparation.weights_of(task))
    return phases


def _initialize(setup: Setup) -> None:
    """One process on each host goes first, as it may download."""
    for goes_first in (True, False) if setup.job.initialize else ():
        with setup.world.together():
            if setup.job.initialize and (setup.world.member.local_rank == 0) == goes_first:
                setup.seed("initialize")
                setup.job.initialize()


def _load_weights(setup: Setup, phases: list[Phase], weights: dict[str, Any] | None) -> None:
    task = setup.task
    if weights is not None:
        match = match_weights(task, weights)
        if not match.is_exact:
            raise InputError(
                f"The checkpoint does not fit the task, which must have been changed.{match.leftovers()}\n"
                "Undo the change, or start a new run from what fits: choose another --out, with init_from this one."
            )
        load_into(task, weights)
    elif setup.config.init_from is not None:
        if setup.order is not None:
            preparation.materialize_lazy_weights(setup, phases)
        match = start_from(task, setup.config.init_from, setup.job.adapt_weights)
        text = f"Loaded {len(match.loaded)} tensors from {setup.config.init_from.path}.{match.leftovers()}"
        logger.log(logging.INFO if match.is_exact else logging.WARNING, "%s", text)
    preparation.materialize_lazy_weights(setup, phases)


def _restore_switches(task: nn.Module, stored: dict[str, Any], changed: set[str]) -> None:
    # New options or groups may freeze other things, and then the task as it was built is right.
    if not any(key.startswith("options.") or key.endswith("optimizer.groups") for key in changed):
        for name, parameter in task.named_parameters():
            parameter.requires_grad = stored["trainable"].get(name, parameter.requires_grad)
        for name, module in task.named_modules():
            module.training = stored["training"].get(name, module.training)
    _copy_buffers(task, stored["unsaved_buffers"])


@torch.no_grad()
def _copy_buffers(task: nn.Module, stored: dict[str, torch.Tensor]) -> None:
    for name, buffer in unsaved_buffers(task).items():
        if name in stored and stored[name].shape == buffer.shape:
            buffer.copy_(stored[name])


def _make_average(setup: Setup, stored: StoredRun | None) -> nn.Module | None:
    if setup.config.ema is None:
        return None
    weights = stored.read(store.EMA) if stored else None
    with setup.world.together():
        average = copy_for_average(setup.task)
        if setup.config.ema.device == "cpu":
            average.cpu()
        if stored is not None and weights is not None:
            load_into(average, weights)
            _copy_buffers(average, stored.state["unsaved_ema_buffers"])
    return average


def _make_model(setup: Setup, average: nn.Module | None) -> Model:
    task, config, world = setup.task, setup.config, setup.world
    shared_statistics = layers.share_batch_norm(setup)
    with world.together():
        layers.recompute_and_compile(setup)
        units = layers.called_modules(task, config.sharding_units, "sharding_units") or default_units(task)
    shards = Shards(world) if setup.sharding == "full" else None
    if shards is not None:
        if config.bitwise:
            logger.warning("With sharding: full, the bits depend on the process count, even under bitwise.")
        shards.shard(task, units)
        if average is not None:  # the task calls into it by its parts
            shards.shard(average, {*units, *layers.called_modules(average, ["*"], "ema")})
    ema = Ema(task, average, config.ema, local_part) if average is not None and config.ema else None
    return Model(setup, Buffers(task), ema, shards, shared_statistics)


def _restore_progress(state: RunState, stored: dict[str, Any], changed: set[str]) -> None:
    setup = state.setup
    state.progress = progress = Progress(**stored["progress"])
    # Each position's sums go to the process that now computes it; those of one that no longer exists, to rank 0.
    count = len(setup.config.micro_batch_sizes)
    progress.unlogged_sums = {
        position: sums
        for position, sums in progress.unlogged_sums.items()
        if position in setup.own_positions or (position >= count and setup.world.is_first)
    }
    if changed & {"eval.monitor", "eval.mode", "eval.weights", "validation samples"}:
        progress.forget_best()
    for runner in state.runners:
        own = stored["phases"].get(runner.phase.name, {})
        runner.has_outputs = own.get("has_outputs")
        if runner.loss_scale is not None and own.get("loss_scale"):
            runner.loss_scale.load_state_dict(own["loss_scale"])


def _restore_optimizers(state: RunState, stored: StoredRun, reset: bool) -> None:
    optimizers = state.optimizers
    keep = functools.partial(own_part, state.model, optimizers)
    states = {} if reset or not optimizers else stored.read(store.OPTIMIZERS, keep) or {}
    with state.setup.world.together():
        for name, optimizer in optimizers.items():
            if name in states and states[name]["name"] == optimizer.settings.name:
                optimizer.load_state_dict(states.pop(name))
            else:
                logger.info("The optimiser of phase '%s' starts afresh.", name)
