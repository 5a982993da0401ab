"""Parameters cut into one shard for each process, by FSDP2."""

import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from samestep.errors import RunError
from samestep.parallel.exchange import Terms
from samestep.parallel.group import ShardingGroup
from samestep.parallel.narrow_gather import NarrowGather, rounded_weights
from samestep.parallel.reduction import SAME_PARAMETERS, Reduction, TreeReduction

SMALLEST_UNIT = 1_000_000
_CALL = "_samestep_call"


def is_sharded(tensor: Any) -> bool:
    return type(tensor).__name__ == "DTensor"  # by name: importing it takes seconds


def local_part(tensor: Any) -> Tensor:
    return tensor._local_tensor if is_sharded(tensor) else tensor


def default_units(task: nn.Module) -> list[str]:
    """The large members of lists and sequences: a network's blocks, which are called, and are not looked into."""
    return [
        f"{prefix}.{name}"
        for prefix, container in task.named_modules()
        if isinstance(container, nn.ModuleList | nn.Sequential)
        for name, member in container.named_children()
        if is_called(member) and sum(parameter.numel() for parameter in member.parameters()) >= SMALLEST_UNIT
    ]


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def is_called(module: nn.Module) -> bool:
    return not isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict)


class Shards:
    def __init__(self, group: ShardingGroup, *, exact: bool, narrows: bool) -> None:
        """`exact` sums and norms have the bits of unsharded ones. With `narrows`, see `NarrowGather`."""
        self._group, self._world, self._exact, self._narrows = group, group.world, exact, narrows
        self.reduction = (TreeReduction if exact else Reduction)(group)
        self._units: list[Any] = []
        self._local_shards: dict[nn.Parameter, nn.Parameter] = {}
        self.extents: dict[nn.Parameter, tuple[int, int]] = {}
        """For each local shard: how many numbers of the whole tensor lie before it, and how many that has."""
        self.gradient_factor: Tensor | float = 1.0
        """The weight of the present micro-batch's gradients; 0 for a padding pass."""

    def shard(self, root: nn.Module, units: Iterable[str]) -> None:
        """Each unit is gathered only while it is called; the rest of `root`, for the whole of `call`.

        Parameters may lie on the host, and then go to the device unit by unit. Those on the meta device stay there.
        """
        from torch.distributed import fsdp

        for parameter in root.parameters():
            parameter.data = parameter.data.contiguous()
        whole = {parameter for parameter in root.parameters() if parameter.dim() == 0}
        uses = _uses(root)  # a module with a weight that is tied to one outside it cannot be a unit
        units = [n for n in units if all(uses[key] == own for key, own in _uses(root.get_submodule(n)).items())]
        mesh, names = self._world.device_mesh(self._group.within), sorted(units, key=lambda n: (-n.count("."), n))
        for name in [*names, ""]:
            fsdp.fully_shard(root.get_submodule(name), mesh=mesh, ignored_params=whole)
        rounded = rounded_weights(root) if self._narrows else set()
        for name in [*names, ""]:
            unit: Any = root.get_submodule(name)
            gather = NarrowGather(unit, rounded, self._group) if rounded else self._all_gather
            reduce = functools.partial(self._reduce_scatter, name)
            unit.set_custom_all_gather(_Collective(self, name, "gather", gather))
            unit.set_custom_reduce_scatter(_Collective(self, name, "reduce", reduce))
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            if self._world.is_cpu:  # nothing overlaps there, so to gather ahead only takes memory
                unit.set_modules_to_backward_prefetch([unit])
            self._units.append(unit)
        setattr(root, _CALL, lambda function, *arguments: function(*arguments))
        fsdp.register_fsdp_forward_method(root, _CALL)

    @torch.no_grad()
    def place(self, root: nn.Module, shards: dict[str, Tensor]) -> None:
        """A collective. Gives the parameters that are still on the meta device their rows, and empties `shards`."""
        device = self._world.device
        root._apply(lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor)
        for name in list(shards):
            own = local_part(root.get_parameter(name)).copy_(shards.pop(name))
            if self._group.across is not None:  # another processor may have drawn other bits
                self._world.broadcast_tensors([own], self._group.rank, self._group.across)

    @staticmethod
    def call(root: nn.Module, function: Callable[..., Any], *arguments: Any) -> Any:
        return getattr(root, _CALL)(lambda: function(*arguments))

    def end_pass(self, parameters: Sequence[nn.Parameter] = ()) -> Terms:
        """Frees what was gathered, and takes the shards of these parameters' gradients."""
        for unit in self._units:
            unit.reshard()
        gradients = [None if parameter.grad is None else local_part(parameter.grad) for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        self.check_same_place("the end of its pass", [gradient is None for gradient in gradients])
        return gradients

    def local_shard(self, parameter: nn.Parameter) -> nn.Parameter:
        """A plain parameter on the memory of this process's shard, for the optimiser."""
        if is_sharded(parameter) and parameter not in self._local_shards:
            local = self._local_shards[parameter] = nn.Parameter(local_part(parameter).detach())
            before = self._group.rows(len(parameter)).start * parameter.shape[1:].numel()
            self.extents[local] = (before, parameter.numel())
        return self._local_shards.get(parameter, parameter)

    def cut(self, whole: Tensor) -> Tensor:
        rows = self._group.rows(len(whole))
        return whole[rows.start : rows.stop].clone(memory_format=torch.contiguous_format)

    def join(self, shard: Tensor, shape: Sequence[int]) -> Tensor:
        """A collective: the whole tensor, of this shape."""
        padded = shard.new_zeros(len(self._group.rows(shape[0], 0)), *shape[1:])
        padded[: len(shard)] = shard.detach()
        gathered = shard.new_empty(self._group.size, *padded.shape)
        self._world.all_gather(gathered, padded, self._group.within)
        return gathered.flatten(0, 1)[: shape[0]]

    def norms(self, tensors: list[Tensor]) -> Tensor:
        """A collective: each tensor's norm over all its shards. Scalars are whole everywhere, and count once."""
        if self._exact:
            return self._exact_norms(tensors)
        own = [tensor if tensor.dim() or self._group.rank == 0 else tensor * 0 for tensor in tensors]
        squares = torch.stack(torch._foreach_norm(own)).square()
        self._world.all_reduce(squares, self._group.within)
        return squares.sqrt()

    def _exact_norms(self, tensors: list[Tensor]) -> Tensor:
        """Of the gathered tensors, one at a time: the kernel's own order of addition cannot be had from parts."""
        lengths = self._world.add_counts([len(tensor) if tensor.dim() else 0 for tensor in tensors])
        wholes = (
            self.join(tensor, [length // self._group.replicas, *tensor.shape[1:]]) if tensor.dim() else tensor
            for tensor, length in zip(tensors, lengths, strict=True)
        )
        return torch.stack([torch._foreach_norm([whole])[0] for whole in wholes])

    def check_same_place(self, place: str, detail: object) -> None:
        """Processes that went different ways would wait for each other for ever, or add the wrong gradients."""
        mark = int.from_bytes(hashlib.blake2b(repr((place, detail)).encode(), digest_size=3).digest())
        total, squares = self._world.add_counts([mark, mark * mark % 2**40])
        if (total, squares) != (self._world.size * mark, self._world.size * (mark * mark % 2**40)):
            places = self._world.gather(place)
            other = next((rank for rank, theirs in enumerate(places) if theirs != places[0]), None)
            found = "they have gradients for different ones"
            if other is not None:
                found = f"rank 0 is at {places[0]}, and rank {other} at {places[other]}"
            with self._world.together():
                raise RunError(SAME_PARAMETERS.format(found))

    def _all_gather(self, output_tensor: Tensor, input_tensor: Tensor) -> None:
        self._world.all_gather(output_tensor, input_tensor, self._group.within)

    def _reduce_scatter(self, unit: str, output_tensor: Tensor, input_tensor: Tensor) -> None:
        factor = self.gradient_factor
        if isinstance(factor, Tensor):
            input_tensor.mul_(factor).masked_fill_(factor == 0, -0.0)
        elif factor == 0:
            input_tensor.fill_(-0.0)  # it may hold NaN
        elif factor != 1:
            input_tensor.mul_(factor)
        self.reduction.reduce(unit, output_tensor, input_tensor)


class _Collective:
    """FSDP2's interface for a collective. Ours checks that all processes are at the same one, and is watched."""

    def __init__(self, shards: Shards, unit: str, kind: str, operation: Callable[[Tensor, Tensor], None]) -> None:
        self._shards, self._kind, self._operation = shards, kind, operation
        self._place = f"'{unit}'" if unit else "the task's own parameters"

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **options: Any) -> None:
        self._shards.check_same_place(self._place, (self._kind, input_tensor.numel()))
        self._operation(output_tensor, input_tensor)
