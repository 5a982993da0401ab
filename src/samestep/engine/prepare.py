"""What a start does to the task, in the order in which `start.py` calls it."""

import copy
import logging
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from samestep.checkpoint import base, store
from samestep.checkpoint.loading import buffer_slots, rebuild_from, start_from
from samestep.config.schema import Config
from samestep.cpu_kernels import linear
from samestep.cpu_kernels.memory_format import ChannelsLast, convolution_weights, set_channels_last
from samestep.cpu_kernels.tuning import Tuning
from samestep.data.batches import on_cpu
from samestep.engine import checks, four_bit, layers, layout
from samestep.engine.meta import MetaWeights, is_on_meta
from samestep.engine.optimizers import freeze_groups
from samestep.engine.run import RunSpec
from samestep.engine.state import load_modes, load_module
from samestep.engine.stored import Stored
from samestep.engine.trial import Trial, lazy_weights
from samestep.errors import InputError
from samestep.job import Job
from samestep.modes import start_training_mode
from samestep.optim.ema import copy_for_average
from samestep.optim.shared_weights import frozen_in_both
from samestep.parallel.parallelism import FullySharded, Parallelism
from samestep.parallel.shards import default_units, is_sharded
from samestep.parallel.world import World
from samestep.task import Phase, Task, context_of, has_hook
from samestep.units import RunSize

logger = logging.getLogger(__name__)


def for_evaluation(spec: RunSpec, world: World) -> RunSpec:
    """Sharding cannot be undone, and the task may yet be trained. So it is sharded only where that does no harm."""
    job, config = spec.job, spec.config
    job = job if lazy_weights(job.task) else replace(job, train=None)
    shards = config.sharding == "full" and world.size > 1 and (spec.is_last_use or is_on_meta(job.task))
    if shards and not spec.is_last_use and job.initialize is None:
        job = replace(job, task=copy.deepcopy(job.task))
    keeps_group = shards and world.size % (config.sharding_group or 1) == 0
    changes = ({} if shards else {"sharding": "none"}) | ({} if keeps_group else {"sharding_group": None})
    return replace(spec, job=job, config=config.model_copy(update=changes))


def initialize(job: Job, seed: Any, world: World) -> None:
    """One process on each host goes first, as it may download."""
    if job.initialize is not None and not context_of(job.task).is_initialized:
        for goes_first in (True, False):
            with world.together():
                if (world.rank_info.local_rank == 0) == goes_first:
                    seed("initialize")
                    job.initialize()


def reset(task: Task, config: Config, size: RunSize) -> None:
    """Clear what an earlier trainer has left on the task, and see that its layers can be used."""
    if any(map(is_sharded, task.parameters())):
        raise InputError("This task was sharded by an earlier run, and cannot be loaded again. Build a new one.")
    context = context_of(task)
    context.total_steps, context.ema, context.latest_values = size.total_steps, None, None
    task.step = 0
    layers.undo_adaptations(task)
    four_bit.keep_unpacked(task)
    checks.check_layers(task, config)


def move_to_device(task: nn.Module, device: torch.device) -> None:
    if not is_on_meta(task):
        task.to(device)
    for module in task.modules():
        for name, buffer in module._buffers.items():
            # An expanded tensor cannot be written to.
            if buffer is not None and not is_lazy(buffer) and buffer.layout == torch.strided and 0 in buffer.stride():
                module._buffers[name] = buffer.contiguous()


def read_weights(stored: Stored | None, part: str, module: nn.Module) -> dict[str, Any] | None:
    if stored is None:
        return None
    return stored.files.read_lazily(part) if is_on_meta(module) else stored.files.read(part)


def load_weights(
    job: Job,
    config: Config,
    stored: Stored | None,
    weights: dict[str, Any] | None,
    trial: Trial,
    device: torch.device,
    world: World,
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
        load_module(job.task, weights, stored.state, device, averaged=stored.is_average)
    trial.materialize_lazy_weights()


def set_modes(task: Task, phases: list[Phase], config: Config, stored: Stored | None, changed: set[str]) -> None:
    """Once it has its weights: their layout, which of them are frozen, and which modules are in training mode."""
    context_of(task).is_initialized = True
    if config.memory_format == "channels_last":
        set_channels_last(convolution_weights(task))
    freeze_groups(task, phases, config)
    if phases:
        start_training_mode(task)
    # New options or groups may freeze other things, and then the task as it was built is right.
    if stored and not any(key.startswith("options.") or key.endswith("optimizer.groups") for key in changed):
        load_modes(task, stored.state)


def broadcast_weights(task: Task, world: World) -> None:
    """A task that was built from Python may differ between processes."""
    weights: list[Tensor] = [t for t in chain(task.parameters(), task.buffers()) if t.layout == torch.strided]
    shapes = [(tuple(tensor.shape), tensor.dtype) for tensor in weights]
    is_same = world.broadcast(shapes) == shapes
    with world.together():
        if not is_same:
            raise InputError("The task's weights have other shapes than on rank 0. Build it the same everywhere.")
    world.broadcast_tensors([tensor for tensor in weights if not tensor.is_meta])
    for _, owner, name in buffer_slots(task) if world.size > 1 else ():
        if (buffer := owner._buffers[name]) is not None and buffer.layout != torch.strided:
            owner._buffers[name] = world.broadcast(on_cpu(buffer)).to(buffer.device)


def make_average(
    task: Task,
    config: Config,
    stored: Stored | None,
    meta: MetaWeights,
    cut: Callable[[Tensor], Tensor] | None,
    world: World,
    *,
    may_share: bool,
) -> tuple[nn.Module | None, dict[str, Tensor]]:
    """With this process's rows of those of its parameters that are on the meta device."""
    if config.ema is None:
        return None, {}
    weights = read_weights(stored, store.EMA, task)
    with world.together():
        device = torch.device("cpu") if config.ema.device == "cpu" or cut else world.device
        shared = set(frozen_in_both(task, weights or {})) if may_share and device == world.device else set()
        if config.memory_format == "auto" and (has_hook(task, "before_step") or has_hook(task, "after_update")):
            shared -= set(convolution_weights(task))  # a hook may have them reordered in place
        average = copy_for_average(task, shared)
        move_to_device(average, device)
        own = MetaWeights(average, world)
        own.shards = {name: rows.clone() for name, rows in meta.shards.items()}
        if stored is not None and weights is not None:
            if base.left_out(weights):
                weights = base.fill_in(weights, average.state_dict(), checks=world.is_first)
            with own.recording():
                load_module(average, weights, stored.state, device, averaged=True)
    if weights is not None:
        own.materialize(None, lambda *position: None, cut)
    return average, own.shards


def choose_tuning(
    trial: Trial,
    average: nn.Module | None,
    config: Config,
    stored: Stored | None,
    decisions: dict[str, Any],
    parallelism: Parallelism,
) -> Tuning:
    is_format_1 = bool(stored.state) and "decisions" not in stored.state if stored else decisions["first_format"] == 1
    weights = [*convolution_weights(trial.task), *(convolution_weights(average) if average is not None else ())]
    is_wanted = (
        config.memory_format == "auto"
        and not isinstance(parallelism, FullySharded)  # FSDP2 shards rows
        and not (config.bitwise and config.sharding == "full" and layout.KEY not in decisions and not is_format_1)
        and layout.wants_channels_last(trial, config, decisions, parallelism.world, is_format_1=is_format_1)
    )
    if stored is None:  # a stored run keeps its kernels, and with them its bits
        world = parallelism.world
        # It also chooses the products for the weight gradients of convolutions.
        decisions["onednn_linear"] = all(world.gather(world.is_cpu and linear.outruns_mm()))
    return Tuning(
        trial.task,
        ChannelsLast(weights if is_wanted else ()),
        patches_layers=config.memory_format != "as_built" and not config.compile,
        hides_layout=decisions["first_format"] > 1,
        uses_onednn=decisions.get("onednn_linear", False),
    )


def adapt_layers(task: Task, config: Config, parallelism: Parallelism, *, shares_batch_norm: bool) -> list[str]:
    """Returns the units for `sharding: full`."""
    world = parallelism.world
    if shares_batch_norm and (settings := config.shared_batch_norm) is not None:
        parallelism.share_statistics(layers.share_batch_norm(task, settings, len(config.micro_batch_sizes), world))
    with world.together():
        layers.recompute(task, config.activation_checkpointing)
        layers.compile_modules(task, config.compile, config.bitwise)
        return layers.called_modules(task, config.sharding_units, "sharding_units") or default_units(task)
