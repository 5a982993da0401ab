"""The exponential moving average of a task's weights."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from samestep.errors import InputError
from samestep.optim.settings import EmaSettings


def copy_for_average(task: nn.Module) -> nn.Module:
    # weight_norm and spectral_norm keep a computed weight, with its graph, which deepcopy refuses.
    computed = {
        id(value): value.detach().clone()
        for module in task.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    try:
        average = copy.deepcopy(task, computed)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise InputError(
            f"ema: the task cannot be copied to hold the average: {error}. "
            "Keep open files, locks and tensors with a graph outside the task, or give it a __deepcopy__."
        ) from None
    return average.requires_grad_(False).eval()


class Ema:
    def __init__(
        self, task: nn.Module, average: nn.Module, settings: EmaSettings, own_part: Callable[[Any], Tensor]
    ) -> None:
        self.module = average
        self._every = settings.every
        self._decay = settings.decay**settings.every
        twins = zip(average.parameters(), task.parameters(), strict=True)
        self._parameters = [(own_part(mine), own_part(theirs)) for mine, theirs in twins]
        # By owner and name, because code may assign a new tensor to a buffer.
        self._buffers = [
            (mine._buffers, theirs._buffers, name)
            for mine, theirs in zip(self.module.modules(), task.modules(), strict=True)
            for name in theirs._buffers
        ]
        self._with_extra_state = [
            (mine, theirs)
            for mine, theirs in zip(average.modules(), task.modules(), strict=True)
            if type(theirs).set_extra_state is not nn.Module.set_extra_state
        ]
        # A mask of -inf would average to NaN.
        self._unbounded = {
            id(average) for average, _ in self.pairs() if average.is_floating_point() and not average.isfinite().all()
        }

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each averaged tensor with its live one."""
        pairs: dict[int, tuple[Tensor, Tensor]] = {id(live): (average, live) for average, live in self._parameters}
        for mine, theirs, name in self._buffers:
            average, live = mine[name], theirs[name]
            if average is not None and live is not None and average.shape == live.shape and not live.is_sparse:
                pairs.setdefault(id(live), (average, live))
        return list(pairs.values())

    @contextlib.contextmanager
    def swapped_in(self, *, copies: bool) -> Iterator[None]:
        """The live task has the averaged weights for a while, so that its other attributes are up to date.

        A parameter points at its average, unless `copies`: FSDP2 knows its shards by address. Buffers get written to,
        so they are always copied.
        """
        pairs = self.pairs()
        lent = [not copies and isinstance(live, nn.Parameter) and mean.device == live.device for mean, live in pairs]
        live_data = [
            live.data if lends else live.data.to(average.device, copy=True)
            for (average, live), lends in zip(pairs, lent, strict=True)
        ]

        def put(values: list[Tensor]) -> None:
            for (_, live), lends, value in zip(pairs, lent, values, strict=True):
                live.data = value if lends else live.data.copy_(value)

        put([average.data for average, _ in pairs])
        try:
            yield
        finally:
            put(live_data)

    @torch.no_grad()
    def update(self, steps_done: int) -> None:
        if steps_done % self._every:
            return
        for mine, theirs in self._with_extra_state:
            mine.set_extra_state(theirs.get_extra_state())
        averaged: list[tuple[Tensor, Tensor]] = []
        copied: list[tuple[Tensor, Tensor]] = []
        for average, live in self.pairs():
            is_number = live.is_floating_point() or live.is_complex()
            if not is_number or id(average) in self._unbounded:
                copied.append((average, live))
            elif average.device == live.device:
                averaged.append((average, live))
            else:
                average.lerp_(live.to(average.device), 1 - self._decay)
        if averaged:
            torch._foreach_lerp_([average for average, _ in averaged], [live for _, live in averaged], 1 - self._decay)
        if copied:
            torch._foreach_copy_([average for average, _ in copied], [live for _, live in copied])
