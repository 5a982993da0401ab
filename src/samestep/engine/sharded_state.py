"""State that is spread over the processes, on its way to and from a checkpoint that knows nothing of ranks.

It passes through the writing process one tensor at a time, so no process ever holds all of it.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from samestep.checkpoint.encoding import Elsewhere
from samestep.engine.model import Model
from samestep.optim.optimizer import Optimizer
from samestep.parallel.shards import Shards, is_sharded, local_part
from samestep.parallel.world import World


def _joined(shards: Shards, shard: Tensor, shape: torch.Size) -> Elsewhere:
    return Elsewhere(shape, shard.dtype, functools.partial(shards.join, shard, shape))


def whole_weights(model: Model, module: nn.Module) -> dict[str, Any]:
    weights = module.state_dict()
    if (shards := model.shards) is None:
        return weights
    return {name: _joined(shards, local_part(v), v.shape) if is_sharded(v) else v for name, v in weights.items()}


def whole_optimizer_state(model: Model, optimizer: Optimizer) -> dict[str, Any]:
    """A collective if the optimiser is sharded."""
    state = optimizer.state_dict()
    if model.shards is not None:
        shapes = {name: parameter.shape for name, parameter in model.setup.task.named_parameters()}
        for name, entries in state["parameters"].items():
            cut = {key: value for key, value in entries.items() if _is_bulk(value)}
            state["parameters"][name] = entries | {k: _joined(model.shards, v, shapes[name]) for k, v in cut.items()}
    elif optimizer.is_partitioned:
        state["parameters"] = _from_their_owners(model.setup.world, state["parameters"])
    return state


def _is_bulk(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _from_their_owners(world: World, own: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    def outline(value: Any) -> Any:
        return value.to("meta") if _is_bulk(value) else value.cpu() if isinstance(value, Tensor) else value

    def fetch(owner: int, name: str, key: str, like: Tensor) -> Tensor:
        tensor = own[name][key] if owner == world.rank else torch.empty_like(like, device=world.device)
        world.broadcast_tensors([tensor], owner)
        return tensor

    outlines = world.gather({name: {k: outline(v) for k, v in entries.items()} for name, entries in own.items()})
    return {
        name: {
            key: Elsewhere(v.shape, v.dtype, functools.partial(fetch, owner, name, key, v)) if _is_bulk(v) else v
            for key, v in entries.items()
        }
        for owner, listed in enumerate(outlines)
        for name, entries in listed.items()
    }


def own_part(model: Model, optimizers: dict[str, Optimizer], key: str, tensor: Tensor) -> Tensor:
    """What this process keeps of a stored tensor, whose key is `PHASE/parameters/NAME/FIELD`."""
    phase, _, rest = key.partition("/parameters/")
    if phase not in optimizers or not _is_bulk(tensor):
        return tensor
    if not optimizers[phase].holds(rest.rpartition("/")[0]) and optimizers[phase].is_partitioned:
        return torch.empty(0)
    return tensor if model.shards is None else model.shards.cut(tensor)
