"""A task that was built on the meta device gets its weights one unit at a time, so that it need never be whole.

    1. It is loaded as any task is. Writes to a meta tensor do nothing, so they are recorded.
    2. Each unit in turn gets memory that is marked as unfilled. Unless a recorded copy covers all of it, it is filled
       under a seed from its name. Then the recorded writes are made, and what is still marked is refused.
    3. Under `sharding: full` a process keeps only its rows, until FSDP2 has made room for them.

The units follow from the task alone, so no setting and no process count changes the weights.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from samestep.checkpoint.unread import Unread
from samestep.engine.fill import fill_module
from samestep.errors import InputError, abridge
from samestep.parallel.shards import SMALLEST_UNIT, default_units
from samestep.parallel.world import World

# As a float of any width the first is a NaN that no computation gives, and that most keep.
_FLOAT_MARK, _OTHER_MARK = 0xFF, 0x5A
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Slot(NamedTuple):
    """A parameter, a buffer or a plain attribute."""

    path: str
    module: nn.Module
    name: str

    @property
    def key(self) -> str:
        return f"{self.path}.{self.name}".lstrip(".")

    def get(self) -> Any:
        return getattr(self.module, self.name)

    def set(self, tensor: Tensor) -> None:
        setattr(self.module, self.name, tensor)


def _slots(task: nn.Module) -> dict[Tensor, list[_Slot]]:
    """A tied tensor has several."""
    slots: dict[Tensor, list[_Slot]] = {}
    for path, module in task.named_modules():
        for name, value in (*module._parameters.items(), *module._buffers.items(), *vars(module).items()):
            if isinstance(value, Tensor) and value.layout == torch.strided and not is_lazy(value):
                slots.setdefault(value, []).append(_Slot(path, module, name))
    return slots


def is_on_meta(task: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*task.parameters(), *task.buffers()))


class _Write(NamedTuple):
    operator: Any
    target: Tensor
    """A view of the meta tensor."""
    arguments: Any

    def covers(self, tensor: Tensor) -> bool:
        return self.operator is torch.ops.aten.copy_.default and self.target.numel() == tensor.numel()

    def make(self, tensor: Tensor) -> None:
        args, kwargs = tree_map_only(Unread, Unread.read, self.arguments)
        view = tensor.as_strided(self.target.shape, self.target.stride(), self.target.storage_offset())
        self.operator(view, *args, **kwargs)


class _Recorder(TorchDispatchMode):
    def __init__(self, names: dict[int, str], writes: dict[int, list[_Write]]) -> None:
        super().__init__()
        self._names, self._writes = names, writes

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, next(iter(operator._schema.arguments), None)
        is_write = first is not None and first.alias_info is not None and first.alias_info.is_write
        if not (is_write and isinstance(args[0], Tensor) and args[0].is_meta and _memory(args[0]) in self._names):
            return operator(*args, **kwargs)
        target, write = args[0], _Write(operator, args[0].detach(), (args[1:], kwargs))
        if sources := [each for each in tree_leaves(write.arguments) if isinstance(each, Tensor) and each.is_meta]:
            if operator is torch.ops.aten.copy_.default and _memory(sources[0]) == _memory(target):
                return target  # a state dict's own entry, handed back
            raise InputError(
                f"'{self._names[_memory(target)]}' is on the meta device, and is set from another tensor that is, so "
                "it gets no values. Do that in a function given as Job(fill=...), or load it from a CPU tensor."
            )
        self._writes.setdefault(_memory(target), []).append(write)
        return target


class MetaWeights:
    """For a task without meta tensors, it does nothing."""

    def __init__(self, task: nn.Module, world: World) -> None:
        self._task, self._world = task, world
        self._writes: dict[int, list[_Write]] = {}
        self.shards: dict[str, Tensor] = {}
        """This process's rows of the parameters that are still on the meta device, by name."""

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Around code that loads weights."""
        if not is_on_meta(self._task):
            yield
            return
        names = {_memory(tensor): slots[0].key for tensor, slots in _slots(self._task).items() if tensor.is_meta}
        with warnings.catch_warnings(), _Recorder(names, self._writes):
            warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
            yield

    def materialize(
        self,
        fill: Callable[[nn.Module], object] | None,
        seed: Callable[..., None],
        cut: Callable[[Tensor], Tensor] | None,
    ) -> None:
        """A collective. With `cut`, parameters stay on the meta device, and `shards` gets their rows."""
        if not is_on_meta(self._task):
            return
        slots, kept, unfilled = _slots(self._task), dict[Tensor, Tensor](), list[str]()
        stand_ins = {tensor: tensor if tensor.is_meta else _like(tensor, tensor.to("meta")) for tensor in slots}
        for unit, tensors in _units(self._task, slots).items():
            blanks = [tensor for tensor in tensors if tensor.is_meta]
            with self._world.together(), torch.no_grad():
                made = {tensor: _marked(tensor) for tensor in blanks}
                if not all(self._is_covered(tensor) or self._has_shard(slots[tensor]) for tensor in blanks):
                    real = {tensor: _like(tensor, tensor.clone()) for tensor in tensors if not tensor.is_meta}
                    with _holding(slots, stand_ins | real | made):
                        for path in _paths_around(self._task, [slot for each in blanks for slot in slots[each]]):
                            seed("fill", unit, path)
                            fill_module(self._task, path, fill)
                        made = {tensor: _assigned(tensor, slots[tensor], made[tensor]) for tensor in blanks}
            with self._world.together(), torch.no_grad():
                seed("fill", unit)
                for tensor in blanks:
                    if self._has_shard(slots[tensor]) and not self._is_covered(tensor):
                        continue
                    values = self._written(tensor, made.pop(tensor))
                    if _is_marked(values):
                        unfilled.append(slots[tensor][0].key)
                    elif cut is not None and isinstance(tensor, nn.Parameter) and tensor.dim():
                        self.shards[slots[tensor][0].key] = cut(values)
                    else:
                        kept[tensor] = _like(tensor, values.to(tensor.dtype))
                    del values
        with self._world.together():
            if unfilled:
                raise InputError(
                    f"The task was built on the meta device, and nothing gives these their values: {abridge(unfilled)}."
                    "\nSet them in their module's reset_parameters(), or in a function given as Job(fill=...), which "
                    "is called with each module. No file holds a non-persistent buffer or a plain attribute."
                )
        _put(slots, kept)

    def _has_shard(self, slots: list[_Slot]) -> bool:
        """As the average has, which starts from the task's."""
        return slots[0].key in self.shards

    def _is_covered(self, tensor: Tensor) -> bool:
        return any(write.covers(tensor) for write in self._writes.get(_memory(tensor), ()))

    def _written(self, tensor: Tensor, values: Tensor) -> Tensor:
        writes = self._writes.pop(_memory(tensor), [])
        last = max((number for number, write in enumerate(writes) if write.covers(tensor)), default=0)
        for write in writes[last:]:
            write.make(values)
        return values


def _memory(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _units(task: nn.Module, slots: dict[Tensor, list[_Slot]]) -> dict[str, list[Tensor]]:
    """Each tensor is in the innermost block around its first slot. Outside all blocks, a large layer is its own."""
    blocks, units = sorted(default_units(task), key=len, reverse=True), dict[str, list[Tensor]]()
    for tensor, (slot, *_) in slots.items():
        is_large = sum(parameter.numel() for parameter in slot.module.parameters(recurse=False)) >= SMALLEST_UNIT
        block = next((name for name in blocks if f"{slot.path}.".startswith(f"{name}.")), slot.path if is_large else "")
        units.setdefault(block, []).append(tensor)
    return units


def _paths_around(task: nn.Module, slots: list[_Slot]) -> list[str]:
    """Children first, as `apply` goes. An outer module may set its children's weights, so each unit calls it."""
    wanted = {".".join(slot.path.split(".")[:n]) for slot in slots for n in range(slot.path.count(".") + 2)}

    def visit(path: str, module: nn.Module) -> Iterator[str]:
        for name, child in module.named_children():
            if (inner := f"{path}.{name}".lstrip(".")) in wanted:
                yield from visit(inner, child)
        yield path

    return list(visit("", task))


@contextlib.contextmanager
def _holding(slots: dict[Tensor, list[_Slot]], values: dict[Tensor, Tensor]) -> Iterator[None]:
    """All slots are put back afterwards, since an outer module may have assigned to those of other units."""
    _put(slots, values)
    try:
        yield
    finally:
        _put(slots, {tensor: tensor for tensor in slots})


def _put(slots: dict[Tensor, list[_Slot]], values: dict[Tensor, Tensor]) -> None:
    for tensor, value in values.items():
        for slot in slots[tensor]:
            if slot.get() is not value:
                slot.set(value)


def _assigned(tensor: Tensor, slots: list[_Slot], given: Tensor) -> Tensor:
    """What its slots hold after a fill, which may have put a new tensor there."""
    for slot in slots:
        if isinstance(now := slot.get(), Tensor) and now is not given and not now.is_meta:
            if now.shape != tensor.shape:
                raise InputError(f"'{slot.key}' was built as {tuple(tensor.shape)}, and filled as {tuple(now.shape)}.")
            given.copy_(now)
    return given


def _like(tensor: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values.detach()


def _marked(tensor: Tensor) -> Tensor:
    values = torch.empty_like(tensor, device="cpu")
    _bytes(values).fill_(_FLOAT_MARK if tensor.is_floating_point() or tensor.is_complex() else _OTHER_MARK)
    return _like(tensor, values)


def _bytes(dense: Tensor) -> Tensor:
    return dense.detach().as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _is_marked(values: Tensor) -> bool:
    if not values.numel():
        return False
    is_float = values.is_floating_point() or values.is_complex()
    numbers = _bytes(values).view(_INTEGERS[min(values.element_size(), 8)])
    mark = int.from_bytes([_FLOAT_MARK if is_float else _OTHER_MARK] * numbers.element_size(), signed=True)
    if is_float or values.element_size() > 2:
        return any(bool((some == mark).any()) for some in numbers.split(1 << 20))
    return bool((numbers == mark).all())  # a narrow integer may well have that value
