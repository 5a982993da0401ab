"""How the task is held by the processes: replicated, with a sharded optimiser (ZeRO), or fully sharded (FSDP2).

A checkpoint knows nothing of this. Sharded state passes through the writing process one tensor at a time, so no
process ever holds all of it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from samestep.optim.optimizer import Optimizer, Sharding
from samestep.parallel import tree
from samestep.parallel.batch_norm import SharedStatistics
from samestep.parallel.exchange import Terms
from samestep.parallel.group import ShardingGroup, group_size
from samestep.parallel.shards import Shards, is_sharded, local_part
from samestep.parallel.spread import SpreadTensor
from samestep.parallel.world import Catching, World


class Parallelism:
    """Every process holds all weights and all optimiser state. The subclasses shard them."""

    def __init__(self, world: World, explain: Callable[[Exception], Exception] = lambda error: error) -> None:
        """`explain` may turn an error from the task's code into one that names the fix."""
        self.world, self._explain = world, explain
        self._shared_statistics: SharedStatistics | None = None
        self.deals_in_turn = False
        self.num_shards = 1
        """Of each parameter."""
        self.in_lockstep = False
        """Whether there are collectives inside a pass, so that no process may leave one out."""

    def shares(self, num_micro_batches: int) -> tree.Shares:
        return tree.Shares(num_micro_batches, self.world.size, self.deals_in_turn)

    def share_statistics(self, statistics: SharedStatistics | None) -> None:
        self._shared_statistics = statistics
        self.in_lockstep |= statistics is not None

    # Running the task's code.

    def wrap(self, task: nn.Module, function: Callable[..., Any]) -> Callable[..., Any]:
        """The way to call a function that uses the task's parameters."""
        return function

    def defer_errors(self, *, has_collectives: bool = False) -> contextlib.AbstractContextManager[None]:
        """Around passes. In lockstep an error cannot be deferred: the others wait inside theirs until it exits."""
        return Catching(self._raise if self.in_lockstep or has_collectives else self._hold)

    def _raise(self, error: Exception) -> None:
        raise self._explain(error)

    def _hold(self, error: Exception) -> None:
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

    def __init__(self, group: ShardingGroup, explain: Callable[[Exception], Exception]) -> None:
        super().__init__(group.world, explain)
        self._group = group

    def updating(self, *, has_collectives: bool = False) -> contextlib.AbstractContextManager[None]:
        return self.defer_errors(has_collectives=True)

    def optimizer_sharding(self) -> Sharding:
        return Sharding(self._partition, rank=self._group.rank, size=self._group.size, broadcast=self._broadcast)

    def _broadcast(self, tensors: list[Tensor], member: int) -> None:
        group = self._group
        self.world.broadcast_tensors(tensors, group.first + member, group.within if group.replicas > 1 else None)

    def _partition(self, optimizer_class: Any, groups: list[dict[str, Any]], **defaults: Any) -> Any:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        zero: Any = ZeroRedundancyOptimizer(groups, optimizer_class, self._group.within, **defaults)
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
            for owner, listed in enumerate(outlines[: self._group.size])
            for name, entries in listed.items()
        }
        return state

    def own_part(self, optimizer: Optimizer, name: str, tensor: Tensor) -> Tensor:
        return torch.empty(0) if _is_bulk(tensor) and not optimizer.holds(name) else tensor


class FullySharded(Parallelism):
    """Each process keeps some rows of every parameter, of its gradient and of its state."""

    def __init__(
        self, group: ShardingGroup, explain: Callable[[Exception], Exception], options: "ShardingOptions"
    ) -> None:
        super().__init__(group.world, explain)
        self.num_shards, self._is_exact = group.size, options.bitwise
        self._shards = Shards(group, exact=options.bitwise, narrows=options.gathers_bf16 and not options.bitwise)
        self.reduction = self._shards.reduction
        self.in_lockstep, self.deals_in_turn = True, options.bitwise and not options.has_data_by_host

    def shard(self, task: nn.Module, units: Sequence[str], rows: dict[str, Tensor]) -> None:
        """A collective. Of `units`, only one at a time is whole. Parameters on the meta device get their `rows`."""
        self._shards.shard(task, units)
        if rows:
            self._shards.place(task, rows)
        if not self.world.is_cpu:
            task.to(self.world.device)

    def cut(self, whole: Tensor) -> Tensor:
        return self._shards.cut(whole)

    def wrap(self, task: nn.Module, function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(self._shards.call, task, function)

    def expect_weight(self, factor: Tensor | float | None) -> None:
        super().expect_weight(factor)
        self._shards.gradient_factor = 1.0 if factor is None else factor

    def end_pass(self, parameters: Sequence[nn.Parameter] = ()) -> Terms:
        return self._shards.end_pass(parameters)

    def optimizer_sharding(self) -> Sharding:
        return Sharding(norms=self._shards.norms, extents=self._shards.extents if self._is_exact else None)

    def local_shard(self, parameter: nn.Parameter) -> nn.Parameter:
        return self._shards.local_shard(parameter)

    def norms(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        return self._shards.norms(tensors).unbind()

    def _joined(self, shard: Tensor, shape: torch.Size) -> SpreadTensor:
        return SpreadTensor(shape, shard.dtype, functools.partial(self._shards.join, shard, shape), shard)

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


class ShardingOptions(NamedTuple):
    sharding: str = "none"
    group_size: int | None = None
    bitwise: bool = False
    gathers_bf16: bool = False
    has_data_by_host: bool = False
    """A host's micro-batches are then neighbours, and cannot be dealt in turn."""


def make_parallelism(world: World, options: ShardingOptions, explain: Callable[[Exception], Exception]) -> Parallelism:
    """A collective. One process has nothing to share out."""
    with world.together():
        size = 1 if options.sharding == "none" else group_size(options.group_size, world)
    if size == 1:
        return Parallelism(world, explain)
    group = ShardingGroup(world, size)
    return FullySharded(group, explain, options) if options.sharding == "full" else ShardedOptimizer(group, explain)


def _is_bulk(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0
