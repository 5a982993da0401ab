"""What `encode` returned for each micro-batch, joined over the whole batch on every process."""

from collections.abc import Mapping
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.data.batches import on_cpu
from samestep.errors import InputError
from samestep.parallel.world import World

Encoding = dict[Any, Any]
"""Of one micro-batch or of all: tensors and lists, by name. A tuple's members go by number, and a lone one by None."""

_ALIGNMENT = 16


class _Outline(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


def as_encoding(returned: Any, phase: str) -> Encoding:
    if isinstance(returned, Mapping | tuple):
        encoding = dict(returned.items() if isinstance(returned, Mapping) else enumerate(returned))
    else:
        encoding = {None: returned}
    for name, value in encoding.items():
        if not isinstance(value, list | None) and not (isinstance(value, Tensor) and value.dim() > 0):
            found = "a tensor without dimensions" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise InputError(
                f"`encode` of phase '{phase}' returns {found}{_under(name)}. It must return a dict of tensors or lists "
                "whose first dimension counts the samples. Use a parameter, such as a temperature, in the loss itself."
            )
        if isinstance(value, list) and any(isinstance(item, Tensor) and item.requires_grad for item in value):
            raise InputError(f"`encode` of phase '{phase}' returns a list of tensors{_under(name)}. Stack them.")
    return encoding


def as_returned(encoding: Encoding) -> Any:
    if list(encoding) == [None]:
        return encoding[None]
    return tuple(encoding.values()) if list(encoding) == list(range(len(encoding))) else encoding


def _under(name: Any) -> str:
    return "" if name is None else f" as {name!r}"


def all_gather(own: list[Encoding], world: World, *, in_turn: bool = False) -> list[Encoding]:
    """A collective: those of all processes, in the batch's order. It raises the errors that any has deferred."""
    if world.size == 1:
        world.raise_failures()
        return own
    outlines = world.gather(None if world.has_failed else [_outlined(encoding) for encoding in own])
    if None in outlines:
        world.raise_failures()
    width = max(
        sum(_padded(v.nbytes) for e in listed or () for v in e.values() if isinstance(v, _Outline))
        for listed in outlines
    )
    row = torch.zeros(width, dtype=torch.uint8, device=world.device)
    for places, encoding in zip(_views(outlines[world.rank] or [], row), own, strict=True):
        for name, value in encoding.items():
            if isinstance(value, Tensor):
                places[name].detach().copy_(value.detach())
    rows = row.new_empty(world.size, width)
    if width:
        world.all_gather(rows, row)
    by_rank = [_views(listed or [], row) for listed, row in zip(outlines, rows, strict=True)]
    return [
        encoding
        for some in (zip_longest(*by_rank) if in_turn else by_rank)
        for encoding in some
        if encoding is not None
    ]


def _outlined(encoding: Encoding) -> Encoding:
    return {
        name: _Outline(value.shape, value.dtype, value.requires_grad) if isinstance(value, Tensor) else on_cpu(value)
        for name, value in encoding.items()
    }


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _views(outlines: list[Encoding], row: Tensor) -> list[Encoding]:
    """With tensors that lie one after another in `row`."""
    encodings, offset = [dict(outlined) for outlined in outlines], 0
    for encoding in encodings:
        for name, value in encoding.items():
            if isinstance(value, _Outline):
                view = row[offset : offset + value.nbytes].view(value.dtype).view(value.shape)
                encoding[name] = view.detach().requires_grad_(value.requires_grad)
                offset += _padded(value.nbytes)
    return encodings


def join(encodings: list[Encoding], phase: str, device: torch.device) -> Encoding:
    """Gradients pass from the result to each of the `encodings`."""
    joined: Encoding = {}
    if odd := next((encoding for encoding in encodings if encoding.keys() != encodings[0].keys()), None):
        raise InputError(f"`encode` of phase '{phase}' returns {list(encodings[0])} once, and then {list(odd)}.")
    for name in encodings[0]:
        pieces = [encoding[name] for encoding in encodings]
        kinds = list(
            dict.fromkeys(
                f"rows of {tuple(p.shape[1:])}" if isinstance(p, Tensor) else type(p).__name__ for p in pieces
            )
        )
        if len(kinds) > 1:
            raise InputError(
                f"`encode` of phase '{phase}' returns {kinds[0]}{_under(name)} for one micro-batch, and {kinds[1]} "
                "for another, so they cannot be joined. Pad them to one size."
            )
        if isinstance(pieces[0], Tensor):
            joined[name] = torch.cat([piece.contiguous().to(device) for piece in pieces])
        else:
            joined[name] = None if pieces[0] is None else [item for piece in pieces for item in piece]
    return joined
