"""Sums and records whose shapes are not known in advance, combined in micro-batch order.

They are a loss's `sums` and `gather`, for `after_update`, and the rare changes of buffers.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from samestep.data.batches import detached, to_device
from samestep.engine.stand_ins import filled_in, with_stand_ins
from samestep.errors import InputError
from samestep.parallel import tree
from samestep.parallel.exchange import Exchange, LocalSum
from samestep.parallel.world import World


class SideResults:
    def __init__(self) -> None:
        self._sums: dict[int, dict[Any, Tensor]] = {}
        self._gathered: list[tuple[int, dict[Any, Any]]] = []

    def __bool__(self) -> bool:
        return bool(self._sums)

    def add(self, position: int, sums: Mapping[Any, Any], gather: Mapping[Any, Any]) -> None:
        if sums or gather:
            self._sums.setdefault(position, {}).update({name: _summable(value) for name, value in sums.items()})
            self._gathered.append((position, detached(gather)))

    def combine(self, world: World, shares: tree.Shares, exact: bool) -> tuple[dict[Any, Tensor], dict[Any, Any]]:
        """A collective. Idle processes do not know what there is to add, so the shapes go round first."""
        shapes = {(name, v.shape, v.dtype): None for sums in self._sums.values() for name, v in sums.items()}
        own = [(position, gathered) for position, gathered in self._gathered if gathered]
        shapes, records = world.fold((shapes, with_stand_ins(own, world)), lambda a, b: (a[0] | b[0], a[1] + b[1]))
        records = filled_in(records, own, world)
        records = [gathered for _, gathered in sorted(records, key=lambda record: record[0])]
        like: dict[Any, Tensor] = {}
        pieces: dict[Any, list[Any]] = {}
        with world.together():
            for name, shape, dtype in shapes:
                first = like.setdefault(name, torch.empty(shape, dtype=dtype, device="meta"))
                if (first.shape, first.dtype) != (shape, dtype):
                    raise InputError(f"sums['{name}'] differs in shape or type between micro-batches. Use 'gather'.")
            for name, value in (item for gathered in records for item in gathered.items()):
                pieces.setdefault(name, []).append(value)
            joined = {name: to_device(join_records(values), world.device) for name, values in pieces.items()}
        if not like:
            return {}, joined
        local = LocalSum(shares.leaves, shares.of(world.rank), exact)
        for position in shares.of(world.rank):
            sums = self._sums.pop(position, {})
            local.add(position, to_device([sums.get(name) for name in like], world.device))
        totals, _ = Exchange(world, list(like.values()), shares, exact).sum(local.take(), [])
        return {name: total for name, total in zip(like, totals, strict=True) if total is not None}, joined


def _summable(value: Any) -> Tensor:
    tensor = torch.as_tensor(value).detach()
    is_number = tensor.is_floating_point() or tensor.is_complex()
    dtype = torch.promote_types(tensor.dtype, torch.float32) if is_number else torch.int64
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def join_records(pieces: list[Any]) -> Tensor | list[Any]:
    """Tensors along their first dimension where they fit together; anything else as one list."""
    if all(isinstance(piece, Tensor) for piece in pieces):
        pieces = [torch.atleast_1d(piece) for piece in pieces]
        if len({piece.shape[1:] for piece in pieces}) == 1:
            return torch.cat(pieces)
    return [item for piece in pieces for item in (piece if isinstance(piece, list | tuple | Tensor) else [piece])]
