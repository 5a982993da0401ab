"""Batches of any make: tensors in tuples, dicts, dataclasses or objects with `.to`, beside strings and None."""

import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate, get_worker_info

from samestep.errors import InputError

_NUMERIC = (Tensor, np.ndarray, np.number, np.bool_, int, float)


def _rebuild(original: Any, parts: Any) -> Any:
    """A container like `original` with other contents: a dict of fields or items, or a list of members."""
    rebuilt: Any
    if type(original) in (tuple, list):
        return type(original)(parts)
    if dataclasses.is_dataclass(original) and not isinstance(original, Mapping):
        rebuilt = copy.copy(original)
        for name, value in parts.items():
            object.__setattr__(rebuilt, name, value)
        return rebuilt
    if isinstance(original, MutableMapping) and type(original) is not dict:
        rebuilt = copy.copy(original)
        for name, value in parts.items():
            rebuilt[name] = value
        return rebuilt
    if isinstance(original, tuple):
        return type(original)(*parts) if hasattr(original, "_fields") else tuple(parts)
    return parts


def _field_names(value: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(value)]


def collate(samples: Sequence[Any]) -> Any:
    """PyTorch's default, which also takes dataclasses, and leaves as a list what cannot be stacked."""
    first = samples[0]
    if isinstance(first, _NUMERIC):
        try:
            if (
                type(first) is Tensor
                and first.layout == torch.strided
                and not first.is_nested
                and not get_worker_info()
            ):
                return torch.stack(samples)  # type: ignore[arg-type]
            return default_collate(samples)  # type: ignore[arg-type]
        except (TypeError, RuntimeError, AttributeError) as error:
            if any(sample is None for sample in samples) or isinstance(error, TypeError):
                return list(samples)
            raise _cannot_stack(str(error).splitlines()[0]) from None
    if isinstance(first, tuple | list) and len(set(map(type, samples))) == 1:
        if len(set(map(len, samples))) > 1:
            raise _cannot_stack("they hold lists of different lengths")
        return _rebuild(first, [collate(members) for members in zip(*samples, strict=True)])
    if any(sample is None for sample in samples):
        return None if all(sample is None for sample in samples) else list(samples)
    if isinstance(first, Mapping):
        return _rebuild(first, {key: collate([sample[key] for sample in samples]) for key in first})
    if dataclasses.is_dataclass(first):
        return _rebuild(first, {name: collate([getattr(s, name) for s in samples]) for name in _field_names(first)})
    if isinstance(first, str | bytes | os.PathLike) or not hasattr(first, "to"):
        return list(samples)
    rebuilt = copy.copy(first)
    for name in getattr(first, "__dict__", ()):
        setattr(rebuilt, name, collate([getattr(sample, name) for sample in samples]))
    return rebuilt if hasattr(first, "__dict__") else list(samples)


def _cannot_stack(reason: str) -> InputError:
    return InputError(f"The samples of a batch cannot be stacked: {reason}. Give them one size, or pass Job(collate=).")


def map_tensors(value: Any, function: Callable[[Tensor], Any], other: Callable[[Any], Any] | None = None) -> Any:
    """Apply `function` to each tensor inside `value`, and `other` to each object that has a method `to`."""
    if isinstance(value, Tensor):
        return function(value)
    if other is not None and callable(getattr(value, "to", None)):
        return other(value)
    if isinstance(value, tuple | list):
        return _rebuild(value, [map_tensors(member, function, other) for member in value])
    if isinstance(value, Mapping):
        return _rebuild(value, {key: map_tensors(item, function, other) for key, item in value.items()})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _rebuild(value, {n: map_tensors(getattr(value, n), function, other) for n in _field_names(value)})
    return value


@functools.cache
def _can_hurry(to: Any) -> bool:
    return "non_blocking" in getattr(getattr(to, "__code__", None), "co_varnames", ())


def to_device(batch: Any, device: torch.device) -> Any:
    if type(batch) is tuple and all(type(item) is Tensor and item.device == device for item in batch):
        return batch

    def move(item: Any) -> Any:
        moved = (
            item.to(device, non_blocking=True)
            if device.type != "cpu" and _can_hurry(getattr(type(item), "to", None))
            else item.to(device)
        )
        return item if moved is None else moved  # some move in place

    if device.type == "cpu":
        return map_tensors(batch, lambda tensor: tensor if tensor.is_cpu else tensor.cpu(), move)
    return map_tensors(batch, lambda tensor: tensor.to(device, non_blocking=True), move)


class Copier:
    """Copies batches to a GPU on a stream of its own, so that the copy overlaps the pass before."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def copy(self, batch: Any) -> Any:
        computing = torch.cuda.current_stream(self._device)

        def copy_ahead(tensor: Tensor) -> Tensor:
            if not (tensor.is_cpu and tensor.layout == torch.strided and tensor.is_pinned()):
                return tensor.to(self._device, non_blocking=True)
            with torch.cuda.stream(self._stream):
                copied = tensor.to(self._device, non_blocking=True)
            copied.record_stream(computing)  # or its memory could be reused while the step still reads it
            return copied

        moved = map_tensors(batch, copy_ahead, lambda item: to_device(item, self._device))
        computing.wait_stream(self._stream)
        return moved


def detached(value: Any) -> Any:
    return map_tensors(value, Tensor.detach)


def on_cpu(value: Any) -> Any:
    """A copy that owns its memory, fit to keep or to send to another process."""
    return map_tensors(value, lambda tensor: tensor.detach().to("cpu", copy=True))
