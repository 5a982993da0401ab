"""Convolutions' weights laid out channels-last while samestep trains, and as they were built for everyone else."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from samestep.strides import is_dense

_FEWEST_CONVOLUTIONS = 6
_ABOUT_LAYOUT = re.compile(r"view size is not compatible|contiguous|stride|memory.format|channels.?last", re.IGNORECASE)


def convolution_weights(task: nn.Module) -> list[nn.Parameter]:
    return [
        weight
        for module in task.modules()
        if type(module) in (nn.Conv2d, nn.ConvTranspose2d) or type(module).__module__.startswith("timm.layers.conv2d")
        if isinstance(weight := module._parameters.get("weight"), nn.Parameter) and not is_lazy(weight)
    ]


def would_gain(weights: list[nn.Parameter]) -> bool:
    return len(weights) >= _FEWEST_CONVOLUTIONS and all(weight.dtype != torch.float64 for weight in weights)


def shares_memory(task: nn.Module, weights: list[nn.Parameter]) -> bool:
    """With another process, or with another of the task's tensors: either would see the numbers in the wrong order."""
    attributes = (value for module in task.modules() for value in module.__dict__.values())
    tensors = {id(t): t for t in chain(task.parameters(), task.buffers(), attributes) if isinstance(t, Tensor)}
    users = Counter(
        t.untyped_storage()._cdata for t in tensors.values() if t.layout == torch.strided and not is_lazy(t)
    )
    return any((w.is_cpu and w.is_shared()) or users[w.untyped_storage()._cdata] > 1 for w in weights)


def may_be_about_layout(error: Exception) -> bool:
    return (
        isinstance(error, AssertionError) or _ABOUT_LAYOUT.search(str(error).partition("\n\nTraceback")[0]) is not None
    )


def set_channels_last(weights: Iterable[nn.Parameter]) -> None:
    """For good."""
    for weight in weights:
        weight.data = weight.data.to(memory_format=torch.channels_last)


class ChannelsLast:
    """The numbers are reordered within the weights' own memory, so views, addresses and sharing all survive."""

    def __init__(self, weights: Iterable[nn.Parameter] = ()) -> None:
        self._weights = [
            (weight, weight.shape, weight.stride(), last)
            for weight in dict.fromkeys(weights)
            if (last := _channels_last_strides(weight)) != weight.stride()
        ]
        self._is_guarded = False

    def __bool__(self) -> bool:
        return bool(self._weights)

    def apply(self) -> None:
        self._unguard()
        for weight, shape, _, strides in self._weights:
            _reorder(weight, shape, strides)

    def undo(self) -> None:
        self._unguard()
        for weight, shape, strides, _ in self._weights:
            _reorder(weight, shape, strides)
            if (gradient := weight.grad) is not None and gradient.shape == shape and gradient.stride() != strides:
                weight.grad = gradient.new_empty_strided(shape, strides).copy_(gradient)

    def undo_when_used(self) -> None:
        """Most code that runs between steps never looks at a weight, and should not pay for two copies of all."""
        if any(type(weight) is not nn.Parameter or _has_alias(weight) for weight, *_ in self._weights):
            self.undo()
            return
        self._is_guarded = True
        for weight, *_ in self._weights:
            weight.__class__ = _GuardedParameter
            _GuardedParameter.layouts[id(weight)] = self

    def _unguard(self) -> None:
        if self._is_guarded:
            self._is_guarded = False
            for weight, *_ in self._weights:
                weight.__class__ = nn.Parameter
                _GuardedParameter.layouts.pop(id(weight), None)


class _GuardedParameter(nn.Parameter):
    """At its first use it has all weights laid out as they were built, and becomes an ordinary parameter again."""

    layouts: ClassVar[dict[int, ChannelsLast]] = {}

    @classmethod
    def _undo_all(cls) -> None:
        while cls.layouts:
            next(iter(cls.layouts.values())).undo()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        cls._undo_all()
        return function(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        self._undo_all()
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._undo_all()
        return self.__reduce_ex__(protocol)


def _channels_last_strides(weight: Tensor) -> tuple[int, ...]:
    meta = torch.empty_strided(weight.shape, weight.stride(), device="meta")
    return meta.to(memory_format=torch.channels_last).stride() if is_dense(weight) else weight.stride()


def _has_alias(weight: nn.Parameter) -> bool:
    """Such as a state dict that was taken earlier. The parameter and this storage object are two users."""
    storage = weight.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2


def _reorder(weight: nn.Parameter, shape: torch.Size, strides: tuple[int, ...]) -> None:
    if weight.stride() != strides and weight.shape == shape:
        data = weight.data
        target = data.as_strided(shape, strides) if is_dense(data) else data.new_empty_strided(shape, strides)
        weight.data = target.copy_(data.clone())
