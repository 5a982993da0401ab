"""`checkpoint.weights: trainable`: which tensors are a run's base, and which of them are still as they began.

The base is all that the first start does not train. Its hashes are one of the run's decisions. Each save compares the
tensors with them, as nothing else would show a write through `.data`, and stores those that differ.
"""

import logging
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from samestep.checkpoint.base import hash_tensor, hash_tensors, is_hashable, other_base
from samestep.checkpoint.encoding import LeftOut
from samestep.checkpoint.loading import unsaved_buffers
from samestep.config.schema import Config
from samestep.parallel.parallelism import Parallelism
from samestep.parallel.shards import local_part
from samestep.parallel.spread import SpreadTensor
from samestep.parallel.world import World
from samestep.task import Phase

logger = logging.getLogger(__name__)

KEY = "base"
"""Among a run's decisions."""

_SMALLEST_CACHE_BYTES = 64 << 10
_WORTH_SAYING_BYTES = 50 * 10**6


def choose(
    task: nn.Module,
    phases: list[Phase],
    lazy: Collection[str],
    config: Config,
    parallelism: Parallelism,
    decisions: dict[str, Any],
) -> None:
    """A collective, at the first start. Weights that were `lazy` cannot be built again without the training data."""
    trained = {id(p) for phase in phases for p in phase.module.parameters() if p.requires_grad}
    weights = {key: value for key, value in task.state_dict(keep_vars=True).items() if is_hashable(value)}
    trained |= {id(weights[key]) for key in lazy if key in weights}
    base = {key: value for key, value in weights.items() if id(value) not in trained}
    frozen, whole = (
        sum(tensor.numel() * tensor.dtype.itemsize for tensor in each.values()) for each in (base, weights)
    )
    sizes = f"{frozen / 1e6:,.1f} of the {whole / 1e6:,.1f} MB"
    if config.checkpoint.weights == "trainable":
        caches = {k: b for k, b in unsaved_buffers(task).items() if is_hashable(b) and b.nbytes > _SMALLEST_CACHE_BYTES}
        spread = {key: value for key, value in parallelism.whole_weights(task).items() if key in base}
        decisions[KEY] = _hashes(spread | caches, parallelism.world)
        logger.info(
            "Model files leave out %s of the weights while they stay unchanged. A resume or an export needs them built "
            "again, the same%s.",
            *(sizes, "" if config.recipe else ", so seed any that are random"),
        )
    elif frozen >= _WORTH_SAYING_BYTES and 2 * frozen > whole:
        logger.info(
            "%s in each model file are frozen. A new run with checkpoint.weights=trainable would leave them out.", sizes
        )


def check(task: nn.Module, left_out: Mapping[str, str], parallelism: Parallelism) -> None:
    """A collective. For a task that was on the meta device while it was loaded."""
    now = parallelism.whole_weights(task)
    hashes = _hashes({key: now[key] for key in left_out if key in now}, parallelism.world)
    with parallelism.world.together():
        if other := [key for key in left_out if hashes.get(key) != left_out[key]]:
            raise other_base(other, len(left_out))


def unchanged(
    task: nn.Module, average: nn.Module | None, decisions: Mapping[str, Any], parallelism: Parallelism
) -> dict[str, LeftOut]:
    """A collective. What a save may leave out, of the task's files and of the average's alike."""
    if not (base := decisions.get(KEY)):
        return {}
    world, now = parallelism.world, parallelism.whole_weights(task) | unsaved_buffers(task)
    hashes = _hashes({key: now[key] for key in base if key in now}, world)
    same = [key for key in base if hashes.get(key) == base[key]]
    if average is not None:
        live, averaged = (module.state_dict() | unsaved_buffers(module) for module in (task, average))
        apart = set[str]().union(*world.gather({key for key in same if not _is_equal(averaged.get(key), live[key])}))
        same = [key for key in same if key not in apart]
    return {key: LeftOut(base[key]) for key in same}


def replaced(values: Mapping[str, Any], left_out: Mapping[str, LeftOut]) -> dict[str, Any]:
    return {key: left_out.get(key, value) for key, value in values.items()}


def _hashes(tensors: Mapping[str, Any], world: World) -> dict[str, str]:
    """A collective. The processes share the work."""
    own = hash_tensors({key: value for key, value in tensors.items() if is_hashable(value)}, world.rank, world.size)
    for number, (key, value) in enumerate(tensors.items()):
        if isinstance(value, SpreadTensor):
            whole = value.cpu()
            own |= {key: hash_tensor(whole)} if number % world.size == world.rank else {}
    found = {key: value for part in world.gather(own) for key, value in part.items()}
    return {key: found[key] for key in tensors if key in found}


def _is_equal(averaged: Any, live: Tensor) -> bool:
    """By value, since averaging turns -0 into 0."""
    if not is_hashable(averaged) or (averaged.shape, averaged.dtype) != (live.shape, live.dtype):
        return False
    mine, theirs = local_part(averaged), local_part(live)
    return (mine.device == theirs.device and mine.is_set_to(theirs)) or torch.equal(mine, theirs.to(mine.device))
