"""Buffers, such as batch-norm statistics, changed in a way that does not depend on who computes which micro-batch."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from samestep.errors import InputError
from samestep.parallel.exchange import Terms
from samestep.parallel.world import World


@dataclass
class _Slot:
    """By owner and name, because code may assign a new tensor to a buffer as well as change it in place."""

    owner: dict[str, Any]
    name: str
    full_name: str
    is_saved: bool


class _Group:
    """The buffers of one data type, mirrored in flat tensors so that a few operations serve all of them."""

    def __init__(self, slots: list[_Slot]) -> None:
        self.slots = slots
        tensors = [slot.owner[slot.name] for slot in slots]
        sizes = [tensor.numel() for tensor in tensors]
        self.start = tensors[0].new_zeros(sum(sizes))
        self.latest = torch.zeros_like(self.start)
        self._start_views, self._latest_views = (
            [piece.view(tensor.shape) for piece, tensor in zip(flat.split(sizes), tensors, strict=True)]
            for flat in (self.start, self.latest)
        )
        self._originals = tensors

    def _current(self) -> list[Tensor]:
        current = []
        for slot, view in zip(self.slots, self._start_views, strict=True):
            tensor = slot.owner.get(slot.name)
            if tensor is None or tensor.shape != view.shape:
                if slot.is_saved:
                    raise InputError(
                        f"The buffer '{slot.full_name}' changed its shape, so micro-batches cannot be combined. Give "
                        "it its full shape at the start, or register it with persistent=False if it is only a cache."
                    )
                tensor = view  # a cache that has grown is left alone
            current.append(tensor)
        return current

    @torch.no_grad()
    def snapshot(self) -> None:
        self._originals = self._current()
        torch._foreach_copy_(self._start_views, self._originals)

    @torch.no_grad()
    def read_latest(self) -> None:
        torch._foreach_copy_(self._latest_views, self._current())

    @torch.no_grad()
    def write(self, *, latest: bool) -> None:
        for slot, now, original, view in zip(
            self.slots, self._current(), self._originals, self._start_views, strict=True
        ):
            if now is not original and now is not view:
                slot.owner[slot.name] = original
        torch._foreach_copy_(self._originals, self._latest_views if latest else self._start_views)


class Buffers:
    def __init__(self, task: nn.Module, world: World) -> None:
        self._world = world
        by_dtype: dict[torch.dtype, list[_Slot]] = {}
        seen = set()
        for prefix, module in task.named_modules():
            for name, tensor in module._buffers.items():
                if tensor is not None and tensor.layout == torch.strided and id(tensor) not in seen:
                    seen.add(id(tensor))
                    is_saved = name not in module._non_persistent_buffers_set
                    slot = _Slot(module._buffers, name, f"{prefix}.{name}".lstrip("."), is_saved)
                    by_dtype.setdefault(tensor.dtype, []).append(slot)
        self._averaged = [_Group(slots) for dtype, slots in by_dtype.items() if dtype.is_floating_point]
        self._others = [_Group(slots) for dtype, slots in by_dtype.items() if not dtype.is_floating_point]
        self._groups = self._averaged + self._others

    def term_shapes(self) -> list[Tensor]:
        return [torch.empty(2, len(g.start), dtype=_wide(g.start.dtype), device="meta") for g in self._averaged]

    def snapshot(self) -> None:
        for group in self._groups:
            group.snapshot()

    def restore(self) -> None:
        for group in self._groups:
            group.write(latest=False)

    def take_changes(self, *, is_first: bool) -> Terms:
        """After a micro-batch: each number's value and whether it changed, to be summed. The buffers are put back."""
        terms: Terms = []
        for group in self._averaged:
            group.read_latest()
            terms.append(torch.stack([group.latest, group.latest != group.start]).to(_wide(group.start.dtype)))
        for group in self._others if is_first else ():
            group.read_latest()
        self.restore()
        return terms

    def are_finite(self, totals: Terms) -> Tensor | bool:
        """Of the numbers that changed. Batch norm's variance can overflow where its output does not."""
        sizes = [torch.where(t[1] > 0, t[0], 0).abs().amax() for t in totals if t is not None and t.numel()]
        return (float(sum(sizes)) if self._world.is_cpu else sum(sizes)) < math.inf

    def commit(self, totals: Terms, num_micro_batches: Tensor | float, *, accept: Tensor | bool) -> None:
        """A changed number becomes the mean over the micro-batches; other types take the first micro-batch's value."""
        if self._others:
            self._world.broadcast_tensors([group.latest for group in self._others])
        for group, total in zip(self._averaged, totals, strict=True):
            if total is not None:
                mean = (total[0] / num_micro_batches).to(group.start.dtype)
                torch.where((total[1] > 0) & accept, mean, group.start, out=group.latest)
                group.write(latest=True)
        for group in self._others:
            torch.where(torch.as_tensor(accept), group.latest, group.start, out=group.latest)
            group.write(latest=True)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
