"""How the task is held by the processes: replicated, with a sharded optimiser (ZeRO), or fully sharded (FSDP2).

A checkpoint knows nothing of this. Sharded state passes through the writing process one tensor at a time, so no
process ever holds all of it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from samestep.optim.optimizer import Optimizer, Sharding
from samestep.parallel.batch_norm import SharedStatistics
from samestep.parallel.exchange import Terms
from samestep.parallel.shards import Shards, is_sharded, local_part
from samestep.parallel.spread import SpreadTensor
from samestep.parallel.world import World


class Parallelism:
    """Every process holds all weights and all optimiser state. The subclasses shard them."""

    def __init__(self, world: World, explain: Callable[[Exception], Exception] = lambda error: error) -> None:
        """`explain` may turn an error from the task's code into one that names the fix."""
        self.world, self._explain = world, explain
        self._shared_statistics: SharedStatistics | None = None
        self.in_lockstep = False
        """Whether there are collectives inside a pass, so that no process may leave one out."""

    def share_statistics(self, statistics: SharedStatistics | None) -> None:
        self._shared_statistics = statistics
        self.in_lockstep |= statistics is not None

    def shard(self, task: nn.Module, units: Sequence[str]) -> None:
        """A collective. Of `units`, only one at a time is whole."""

    # Running the task's code.

    def wrap(self, task: nn.Module, function: Callable[..., Any]) -> Callable[..., Any]:
        """The way to call a function that uses the task's parameters."""
        return function

    @contextlib.contextmanager
    def defer_errors(self, *, has_collectives: bool = False) -> Iterator[None]:
        """Around passes. In lockstep an error cannot be deferred: the others wait inside theirs until it exits."""
        try:
            yield
        except Exception as error:
            if self.in_lockstep or has_collectives:
                raise self._explain(error)  # noqa: B904
            self.world.hold_failure(self._explain(error))

    def training_passes(self) -> contextlib.AbstractContextManager[None]:
        if self._shared_statistics is None:
            return self.defer_errors()
        return self._sharing_statistics(self._shared_statistics)

    @contextlib.contextmanager
    def _sharing_statistics(self, statistics: SharedStatistics) -> Iterator[None]:
        with self.defer_errors(), statistics.enabled():
            yield

    def updating(self, *, has_collectives: bool = False) -> contextlib.AbstractContextManager[None]:
        return self.defer_errors(has_collectives=has_collectives)

    def expect_weight(self, factor: Tensor | float | None) -> None:
        """Before backward: gradients that leave this process during it cannot be weighted afterwards."""
        if self._shared_statistics is not None:
            self._shared_statistics.gradient_factor = 1.0 if factor is None else factor

    def end_pass(self, parameters: Sequence[nn.Parameter] = ()) -> Terms:
        """Frees what was gathered, and takes the shards of these sharded parameters' gradients."""
        return []

    # The optimiser's view.

    def optimizer_sharding(self) -> Sharding | None:
        return None

    def local_shard(self, parameter: nn.Parameter) -> nn.Parameter:
        """What the optimiser updates for this parameter."""
        return parameter

    def norms(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        """Of whole tensors, given this process's parts."""
        return torch._foreach_norm(tensors)

    # Checkpoints.

    def whole_weights(self, module: nn.Module) -> dict[str, Any]:
        return module.state_dict()

    def whole_optimizer_state(self, task: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
        """A collective."""
        return optimizer.state_dict()

    def own_part(self, optimizer: Optimizer, name: str, tensor: Tensor) -> Tensor:
        """What this process keeps of a tensor in the stored state of the parameter `name`."""
        return tensor


class ShardedOptimizer(Parallelism):
    """Each process keeps the state of some parameters, updates those, and sends them to the others."""

    def updating(self, *, has_collectives: bool = False) -> contextlib.AbstractContextManager[None]:
        return self.defer_errors(has_collectives=True)

    def optimizer_sharding(self) -> Sharding:
        world = self.world
        return Sharding(self._partition, rank=world.rank, size=world.size, broadcast=world.broadcast_tensors)

    def _partition(self, optimizer_class: Any, groups: list[dict[str, Any]], **defaults: Any) -> Any:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        zero: Any = ZeroRedundancyOptimizer(groups, optimizer_class, self.world.device_group, **defaults)
        zero._sync_params = functools.partial(self.world.collective, zero._sync_params)
        return zero

    def whole_optimizer_state(self, task: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
        state, world = optimizer.state_dict(), self.world
        own = {name: tree_flatten(entries) for name, entries in state["parameters"].items()}

        def outline(value: Any) -> Any:
            return value.to("meta") if _is_bulk(value) else value.cpu() if isinstance(value, Tensor) else value

        def fetch(owner: int, name: str, number: int, like: Tensor) -> Tensor:
            tensor = own[name][0][number] if owner == world.rank else torch.empty_like(like, device=world.device)
            world.broadcast_tensors([tensor := tensor.to(world.device)], owner)
            return tensor

        def spread(owner: int, name: str, entries: Any) -> Any:
            leaves, structure = tree_flatten(entries)
            for number, leaf in enumerate(leaves):
                if _is_bulk(leaf):
                    fetch_leaf = functools.partial(fetch, owner, name, number, leaf)
                    leaves[number] = SpreadTensor(leaf.shape, leaf.dtype, fetch_leaf)
            return tree_unflatten(leaves, structure)

        outlines = world.gather(tree_map(outline, state["parameters"]))
        state["parameters"] = {
            name: spread(owner, name, entries)
            for owner, listed in enumerate(outlines)
            for name, entries in listed.items()
        }
        return state

    def own_part(self, optimizer: Optimizer, name: str, tensor: Tensor) -> Tensor:
        return torch.empty(0) if _is_bulk(tensor) and not optimizer.holds(name) else tensor


class FullySharded(Parallelism):
    """Each process keeps some rows of every parameter, of its gradient and of its state."""

    def __init__(self, world: World, explain: Callable[[Exception], Exception] = lambda error: error) -> None:
        super().__init__(world, explain)
        self._shards = Shards(world)
        self.in_lockstep = True

    def shard(self, task: nn.Module, units: Sequence[str]) -> None:
        self._shards.shard(task, units)

    def wrap(self, task: nn.Module, function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(self._shards.call, task, function)

    def expect_weight(self, factor: Tensor | float | None) -> None:
        super().expect_weight(factor)
        self._shards.gradient_factor = 1.0 if factor is None else factor

    def end_pass(self, parameters: Sequence[nn.Parameter] = ()) -> Terms:
        return self._shards.end_pass(parameters)

    def optimizer_sharding(self) -> Sharding:
        return Sharding(norms=self._shards.norms)

    def local_shard(self, parameter: nn.Parameter) -> nn.Parameter:
        return self._shards.local_shard(parameter)

    def norms(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        return self._shards.norms(tensors).unbind()

    def _joined(self, shard: Tensor, shape: torch.Size) -> SpreadTensor:
        return SpreadTensor(shape, shard.dtype, functools.partial(self._shards.join, shard, shape))

    def whole_weights(self, module: nn.Module) -> dict[str, Any]:
        weights = module.state_dict()
        return {name: self._joined(local_part(v), v.shape) if is_sharded(v) else v for name, v in weights.items()}

    def whole_optimizer_state(self, task: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
        state, shapes = optimizer.state_dict(), {name: p.shape for name, p in task.named_parameters()}
        state["parameters"] = {
            name: {key: self._joined(v, shapes[name]) if _is_bulk(v) else v for key, v in entries.items()}
            for name, entries in state["parameters"].items()
        }
        return state

    def own_part(self, optimizer: Optimizer, name: str, tensor: Tensor) -> Tensor:
        return self._shards.cut(tensor) if _is_bulk(tensor) else tensor


def choose_parallelism(sharding: str, world: World) -> type[Parallelism]:
    """One process has nothing to share out."""
    kinds = {"optimizer": ShardedOptimizer, "full": FullySharded} if world.size > 1 else {}
    return kinds.get(sharding, Parallelism)


def _is_bulk(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0
