"""A task's buffers through one phase: snapshot, take each micro-batch's changes, commit."""

import operator
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samestep.checkpoint.loading import set_buffer
from samestep.data.batches import detached, on_cpu, to_device
from samestep.engine.buffers import caches
from samestep.engine.buffers.copies import FlatGroup, WatchedBuffer
from samestep.engine.buffers.mean import Mean, differs, is_averaged, wide
from samestep.modes import ABSENT, set_attributes
from samestep.parallel.exchange import Terms
from samestep.parallel.world import World

LARGEST_FLAT_BYTES = 64 << 10

_Values = dict[str, tuple[Tensor | None, bool]]


class BufferChanges(NamedTuple):
    """Those of one micro-batch, or of all."""

    terms: Terms
    """Of the small floating-point buffers. They travel with the gradients."""
    sums: dict[Any, Tensor] = {}
    """For each large one that was written to, its term and a count. These and the `records` are not known in advance,
    and so take an exchange of their own, in the steps that have any."""
    records: dict[Any, list[Any]] = {}
    """The states of the modules that `caches.py` is for, and the values of large buffers that are not averaged."""


class _Slot(NamedTuple):
    path: str
    module: Any
    name: str
    is_persistent: bool

    @property
    def key(self) -> str:
        return f"{self.path}.{self.name}"


class Buffers:
    def __init__(self, task: nn.Module, world: World, *, as_format_1: bool = False) -> None:
        """Runs of format 1 send every floating-point buffer, and take every mean over all micro-batches."""
        self._task, self._world, self._as_format_1 = task, world, as_format_1
        self._modules = dict(task.named_modules())
        self._owners = [module._buffers for module in self._modules.values()]
        self._layout: tuple[list[Any], list[int]] | None = None
        # A module that has no buffer yet may register one. PyTorch's own layers keep no caches.
        self._keyed_paths = [path for path, module in self._modules.items() if not _is_pytorchs(type(module))]
        self.caches: dict[str, set[str]] = {}
        """The modules whose buffers have moved with plain attributes or changed their shapes, and the modules that
        have those attributes, with the attributes' names."""
        self.snapshot()
        self.release()

    def _current(self) -> list[Any]:
        return list(chain.from_iterable(owner.values() for owner in filter(None, self._owners)))

    def _has_none(self) -> bool:
        return not any(self._owners) and self._layout == ([], [])

    def snapshot(self) -> None:
        if not self._has_none():
            self._snapshot_tensors()
        self._attributes = {path: caches.Attributes(self._modules[path]) for path in self._keyed_paths}

    @torch.no_grad()
    def _snapshot_tensors(self) -> None:
        tensors, first = self._current(), dict[int, int]()
        shapes, source = _shapes(tensors), [first.setdefault(id(tensor), index) for index, tensor in enumerate(tensors)]
        self._tensors = tensors
        if (shapes, source) != self._layout:
            self._layout = self._shapes, self._source = shapes, source  # a tied buffer's source is its first slot
            self._lay_out()
        for indices, group in self._groups:
            group.snapshot([tensors[index] for index in indices])
        for index, watched in self._watched.items():
            watched.snapshot(tensors[index])

    def _lay_out(self) -> None:
        """It follows from the buffers as they are now, so that every process has the same, also after a resume."""
        self._slots = [
            _Slot(path, module, name, name not in module._non_persistent_buffers_set)
            for path, module in self._modules.items()
            for name, _ in module._buffers.items()
        ]
        flat: dict[tuple[torch.dtype, torch.device], list[int]] = {}
        self._watched: dict[int, WatchedBuffer] = {}
        for index, tensor in enumerate(self._tensors):
            if tensor is None or self._source[index] != index:
                continue
            is_writable = tensor.layout == torch.strided and not (0 in tensor.stride() and tensor.numel() > 1)
            if is_writable and (
                tensor.nbytes <= LARGEST_FLAT_BYTES or (self._as_format_1 and is_averaged(tensor.dtype))
            ):
                flat.setdefault((tensor.dtype, tensor.device), []).append(index)
            else:
                self._watched[index] = WatchedBuffer()
        self._groups = [
            (indices, FlatGroup([self._tensors[n] for n in indices], [self._is_statistic(n) for n in indices]))
            for indices in flat.values()
        ]
        self._start_views = {n: v for own, group in self._groups for n, v in zip(own, group.start_views, strict=True)}
        self._averaged = [group for _, group in self._groups if is_averaged(group.start.dtype)]
        self._others = [group for _, group in self._groups if not is_averaged(group.start.dtype)]
        self.term_shapes = [
            torch.empty(2, len(g.start), dtype=wide(g.start.dtype), device="meta") for g in self._averaged
        ]
        """Of `BufferChanges.terms`. It is a new list whenever they change."""

    def _is_statistic(self, index: int) -> bool:
        return self._as_format_1 or self._slots[index].is_persistent

    def _start(self, index: int) -> Tensor:
        index = self._source[index]
        return self._watched[index].start if index in self._watched else self._start_views[index]

    def take_changes(self, *, is_first: bool) -> BufferChanges:
        """After a micro-batch. The buffers are put back."""
        return self._take_changes(is_first) if any(self._owners) else BufferChanges([])

    @torch.no_grad()
    def _take_changes(self, is_first: bool) -> BufferChanges:
        rare = BufferChanges([], {}, {})
        self._take_modules(rare)
        for index, watched in self._watched.items():
            if watched.has_changed():
                self._take_watched(index, rare, is_first)
                watched.restore()
        terms: Terms = []
        for group in self._averaged:
            group.read_latest()
            terms.append(group.mean.term(group.latest))
        for group in self._others if is_first else ():
            group.read_latest()
        for _, group in self._groups:
            group.restore()
        return rare._replace(terms=terms)

    def _take_watched(self, index: int, rare: BufferChanges, is_first: bool) -> None:
        tensor, key = self._tensors[index], self._slots[index].key
        if tensor.layout == torch.strided and is_averaged(tensor.dtype):
            rare.sums["term", key] = Mean(self._start(index), self._is_statistic(index)).term(tensor)
            rare.sums["count", key] = tensor.new_ones((), dtype=torch.float32)
        elif is_first:
            rare.records["value", key] = [on_cpu(tensor)]

    def _take_modules(self, rare: BufferChanges) -> None:
        """Notes the modules that `caches.py` is for. Afterwards every slot holds the tensor that it held at first."""
        reshaped = self._undo_assignments()
        changed = {path: found for path, own in self._attributes.items() if (found := own.changes())}
        if not reshaped and not changed:
            return
        written: dict[str, _Values] = {path: {} for path in reshaped}
        for index, slot in enumerate(self._slots):
            # Around a module, an attribute may be a mere counter, so it is taken only for a cache's key.
            is_keyed = slot.path in changed or (not slot.is_persistent and any(_lies_in(slot.path, p) for p in changed))
            if (is_keyed or slot.path in reshaped) and self._is_written(index):
                written.setdefault(slot.path, {})[slot.name] = (on_cpu(self._tensors[index]), slot.is_persistent)
        keys: set[str] = set()
        for path, buffers in written.items():
            buffers |= reshaped.get(path, {})
            is_cache = path in reshaped or not all(is_persistent for _, is_persistent in buffers.values())
            own = {p: on_cpu(found) for p, found in changed.items() if p == path or (is_cache and _lies_in(path, p))}
            rare.records["module", path] = [caches.ModuleState(buffers, own, path in reshaped)]
            keys |= own.keys()
        for path in keys:
            self._attributes[path].restore(changed[path])

    def _is_written(self, index: int) -> bool:
        if (tensor := self._tensors[index]) is None:
            return False
        watched = self._watched.get(self._source[index])
        return watched.has_changed() if watched else bool(differs(tensor, self._start(index)).any())

    def _undo_assignments(self) -> dict[str, _Values]:
        """A new tensor of the old shape counts as written into the old one. Returns the other changes, by module."""
        current = self._current()
        if _shapes(current) == self._shapes and all(map(operator.is_, current, self._tensors)):
            return {}
        found = {
            (path, name): (tensor, name not in module._non_persistent_buffers_set)
            for path, module in self._modules.items()
            for name, tensor in module._buffers.items()
        }
        reshaped: dict[str, _Values] = {}
        assigned = []
        for slot, then, shape in zip(self._slots, self._tensors, self._shapes, strict=True):
            now, _ = found.pop((slot.path, slot.name), (None, False))
            if _shapes([then]) != [shape] or (now is not then and not _fits(now, then)):
                reshaped.setdefault(slot.path, {})[slot.name] = (on_cpu(now), slot.is_persistent)
            elif now is not then:
                assigned.append((then, now.clone()))  # type: ignore[union-attr]
        for (path, name), (tensor, is_persistent) in found.items():
            reshaped.setdefault(path, {})[name] = (on_cpu(tensor), is_persistent)
            delattr(self._modules[path], name)
        for index, (slot, then) in enumerate(zip(self._slots, self._tensors, strict=True)):
            if _shapes([then]) != [self._shapes[index]]:  # resized in place
                then.data = self._start(index).clone()
            if isinstance(owner := slot.module._buffers, dict):
                owner.pop(slot.name, None)  # or one that was deleted and made again would change the order
            owner[slot.name] = then
        for then, now in assigned:
            then.copy_(now)
        return reshaped

    def restore(self) -> None:
        """After a pass whose changes are dropped."""
        self.take_changes(is_first=False)

    def release(self) -> None:
        """When there is nothing more to put back."""
        for watched in self._watched.values():
            watched.release()

    def _large_means(self, rare: BufferChanges) -> list[tuple[int, Mean, Tensor, Tensor]]:
        """For each large buffer that was written: its index, its rule, the sum, and how many micro-batches wrote."""
        return [
            (
                index,
                Mean(self._start(index), self._is_statistic(index)),
                rare.sums["term", key],
                rare.sums["count", key],
            )
            for index in self._watched
            if ("term", key := self._slots[index].key) in rare.sums
        ]

    def are_finite(self, summed: BufferChanges) -> Tensor | bool:
        if not self._slots:
            return True
        means = [(group.mean, total) for group, total in zip(self._averaged, summed.terms, strict=True)]
        means += [(mean, total) for _, mean, total, _ in self._large_means(summed)]
        finite: Any = True
        for mean, total in means:
            if total is not None and total.numel():
                finite = mean.is_finite(total) if finite is True else mean.is_finite(total) & finite
        return bool(finite) if self._world.is_cpu else finite

    def commit(self, summed: BufferChanges, num_micro_batches: Tensor | float, *, accept: Tensor | bool) -> None:
        """A collective. Floating-point buffers take their means, and others the first micro-batch's value."""
        if self._slots or summed.records:
            self._commit(summed, num_micro_batches, accept)

    @torch.no_grad()
    def _commit(self, summed: BufferChanges, num_micro_batches: Tensor | float, accept: Tensor | bool) -> None:
        if self._others:
            self._world.broadcast_tensors([group.latest for group in self._others])
        for group, total in zip(self._averaged, summed.terms, strict=True):
            if total is not None:
                group.mean.value(total, num_micro_batches, accept, out=group.latest)
                group.write_latest()
        for group in self._others:
            torch.where(torch.as_tensor(accept), group.latest, group.start, out=group.latest)
            group.write_latest()
        if (summed.sums or summed.records) and accept:
            self._commit_rare(summed, int(num_micro_batches))
        self.release()

    def _commit_rare(self, rare: BufferChanges, num_micro_batches: int) -> None:
        for index, mean, total, count in self._large_means(rare):
            total = mean.with_unchanged(total, num_micro_batches - count)
            self._tensors[index].copy_(mean.value(total, num_micro_batches, True))
        for index in self._watched:
            for value in rare.records.get(("value", self._slots[index].key), ()):
                self._tensors[index].copy_(value)
        for path in sorted(path for kind, path in rare.records if kind == "module"):
            state, replaces_means = caches.choose(rare.records["module", path], num_micro_batches)
            self.caches.setdefault(path, set())
            for owner, values in state.attributes.items():
                set_attributes(self._modules[owner], to_device(values, self._world.device))
                self.caches.setdefault(owner, set()).update(values)
            if replaces_means:
                self._replace_buffers(path, state)

    def _replace_buffers(self, path: str, state: caches.ModuleState) -> None:
        module = self._modules[path]
        for index, slot in enumerate(self._slots):
            if slot.path == path and slot.name not in state.buffers and self._is_written(index):
                self._tensors[index].copy_(self._start(index))
        for name, (value, is_persistent) in state.buffers.items():
            set_buffer(module, name, to_device(value, self._world.device), is_persistent)

    def cache_attributes(self) -> dict[str, dict[str, Any]]:
        """The values of the attributes that `caches` names, for a checkpoint and for the average."""
        return {
            path: {name: detached(getattr(self._modules[path], name, ABSENT)) for name in sorted(names)}
            for path, names in sorted(self.caches.items())
        }

    def load_cache_attributes(self, stored: dict[str, dict[str, Any]]) -> None:
        for path in stored.keys() & self._modules.keys():
            set_attributes(self._modules[path], to_device(stored[path], self._world.device))
            self.caches[path] = set(stored[path])


def _shapes(tensors: list[Any]) -> list[Any]:
    return [None if tensor is None else (tensor.shape, tensor.dtype, tensor.layout) for tensor in tensors]


def _fits(now: Tensor | None, then: Tensor | None) -> bool:
    if now is None or then is None or now.shape != then.shape or not now.layout == then.layout == torch.strided:
        return False
    return now.dtype == then.dtype or (now.is_floating_point() and then.is_floating_point())


def _is_pytorchs(kind: type) -> bool:
    return all(base.__module__.partition(".")[0] in ("torch", "builtins", "abc", "typing") for base in kind.__mro__)


def _lies_in(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")
