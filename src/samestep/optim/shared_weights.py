"""Frozen parameters that the average shares with the task, since the average of a constant is that constant.

The average gets a copy of its own just before one changes: when it is unfrozen, or when a hook writes to it.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode


def frozen_in_both(task: nn.Module, averaged: Mapping[str, Any]) -> list[nn.Parameter]:
    """The frozen parameters, but for those that have other values among the `averaged` weights."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in task.named_parameters(remove_duplicate=False):
        if not parameter.requires_grad and parameter.layout == torch.strided:
            names.setdefault(parameter, []).append(name)
    keys = task.state_dict().keys()

    def is_same(name: str, parameter: Tensor) -> bool:
        if isinstance(value := averaged.get(name), Tensor):
            return value.dtype == parameter.dtype and torch.equal(value.to(parameter.device), parameter)
        return name in keys or not averaged  # a hook may have stored it under another name

    return [parameter for parameter, own in names.items() if all(is_same(name, parameter) for name in own)]


class SharedWeights:
    def __init__(self, task: nn.Module, average: nn.Module, on_copy: Callable[[Tensor, Tensor], None]) -> None:
        """`on_copy` is given each new copy, and its live parameter."""
        live, self._on_copy = set(task.parameters()), on_copy
        self._places: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
        for module in average.modules():
            for name, parameter in module._parameters.items():
                if parameter is not None and parameter in live:
                    self._places.setdefault(parameter, []).append((module, name))

    def __bool__(self) -> bool:
        return bool(self._places)

    def copy_all(self) -> None:
        for parameter in list(self._places):
            self._copy(parameter, parameter.data)

    def copy_unfrozen(self) -> None:
        for parameter in [parameter for parameter in self._places if parameter.requires_grad]:
            self._copy(parameter, parameter.data)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around a hook. It may write to a frozen parameter in place, or assign to its `.data`."""
        before = {parameter: parameter.data for parameter in self._places}
        by_memory: dict[int, list[nn.Parameter]] = {}
        for parameter, data in before.items():
            by_memory.setdefault(_memory(data), []).append(parameter)

        def before_write(tensor: Tensor) -> None:
            for parameter in by_memory.pop(_memory(tensor), ()):
                self._copy(parameter, before.pop(parameter))

        with _WriteWatch(before_write):
            yield
        for parameter, data in before.items():
            if parameter.requires_grad or not parameter.is_set_to(data):
                self._copy(parameter, data)

    def _copy(self, parameter: nn.Parameter, data: Tensor) -> None:
        copy = nn.Parameter(data.clone(), requires_grad=False)
        for module, name in self._places.pop(parameter):
            setattr(module, name, copy)
        self._on_copy(copy, parameter)


class _WriteWatch(TorchDispatchMode):
    def __init__(self, before_write: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._before_write = before_write

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for number, argument in enumerate(function._schema.arguments if function._schema.is_mutable else ()):
            if argument.alias_info is not None and argument.alias_info.is_write:
                value = args[number] if number < len(args) else kwargs.get(argument.name)
                for tensor in value if isinstance(value, list | tuple) else [value]:
                    if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
                        self._before_write(tensor)
        return function(*args, **kwargs)


def _memory(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
