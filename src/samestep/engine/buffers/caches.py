"""Modules whose buffers cannot be averaged by themselves.

A rotary table comes with a plain attribute that says how much of it is filled; an observer gives its buffers their size
in its first pass. Such a module's buffers and attributes are put back together, and where the micro-batches do not
agree on them, it takes all of them from the first micro-batch that changed it.
"""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from samestep.modes import ABSENT

_MODULES_OWN = frozenset(vars(nn.Module())) | {"_compiled_call_impl", "forward", "_samestep"}


def _is_simple(value: Any) -> bool:
    """What a cache is keyed by. Floats and tensors are left out, since a module may keep its last loss or weight."""
    if isinstance(value, tuple):
        return all(map(_is_simple, value))
    return isinstance(value, bool | int | str | torch.dtype | torch.device | None)


def _is_plain(value: Any) -> bool:
    return (
        all(map(_is_plain, value))
        if isinstance(value, tuple)
        else _is_simple(value) or isinstance(value, float | Tensor)
    )


class Attributes:
    """One module's plain attributes, as they were at a snapshot."""

    def __init__(self, module: nn.Module) -> None:
        self._live = module.__dict__
        self._start = dict(self._live)

    def changes(self) -> dict[str, Any]:
        """All that have other values now, if a simple one is among them."""
        live, start = self._live, self._start
        if len(live) == len(start) and all(map(operator.is_, live.values(), start.values())):
            return {}
        changes = {
            name: now
            for name in (live.keys() | start.keys()) - _MODULES_OWN
            if (now := live.get(name, ABSENT)) is not (then := start.get(name, ABSENT)) and _is_plain(now)
            if not (_is_simple(now) and _is_simple(then) and now == then)
        }
        is_keyed = any(_is_simple(now) or _is_simple(start.get(name)) for name, now in changes.items())
        return dict(sorted(changes.items())) if is_keyed else {}

    def restore(self, names: Mapping[str, Any]) -> None:
        for name in names:
            if name in self._start:
                self._live[name] = self._start[name]
            else:
                del self._live[name]


@dataclass
class ModuleState:
    """How a micro-batch has left one module."""

    buffers: dict[str, tuple[Tensor | None, bool]]
    """Those that it changed, and whether each is persistent."""
    attributes: dict[str, dict[str, Any]]
    """By the path of their module: this one, or one that it lies in."""
    is_reshaped: bool

    @property
    def key(self) -> Any:
        """What micro-batches must agree on. Each process has a device of its own."""
        return {
            path: {name: value for name, value in own.items() if _is_simple(value) and type(value) is not torch.device}
            for path, own in self.attributes.items()
        }


def choose(states: list[ModuleState], num_micro_batches: int) -> tuple[ModuleState, bool]:
    """The first of one module's states, and whether its buffers take the place of the means."""
    first = states[0]
    agree = len(states) == num_micro_batches and all(state.key == first.key for state in states)
    return first, not agree or any(state.is_reshaped for state in states)
