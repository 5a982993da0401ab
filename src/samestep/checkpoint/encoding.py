"""Nested state as JSON plus named tensors, so that nothing needs pickle."""

import base64
import collections
import contextlib
import math
import mmap
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.errors import InputError
from samestep.parallel.spread import SpreadTensor

_SEQUENCES: dict[str, Any] = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}
_ALIGNMENT = 64


@dataclass
class Encoded:
    structure: Any
    """JSON in which each tensor is `{"$tensor": name}`."""
    tensors: dict[str, Any] = field(default_factory=dict)

    @property
    def is_spread(self) -> bool:
        return any(isinstance(tensor, SpreadTensor) for tensor in self.tensors.values())

    def decode(self) -> Any:
        return _decode(self.structure, self.tensors)


def encode(state: Any) -> Encoded:
    """A tensor's name is its path, joined by '/'; a flat state dict thus keeps its own names."""
    tensors: dict[str, Tensor] = {}
    return Encoded(_encode(state, "", tensors), tensors)


def _encode(value: Any, path: str, tensors: dict[str, Any]) -> Any:
    def inner(item: Any, name: object) -> Any:
        return _encode(item, f"{path}/{name}" if path else str(name), tensors)

    if isinstance(value, Tensor):
        return _encode_tensor(value.detach(), path, tensors)
    if isinstance(value, SpreadTensor):
        tensors[path] = value
        return {"$tensor": path}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        tag = "$array" if isinstance(value, np.ndarray) else "$scalar"
        return {tag: _encode_tensor(torch.from_numpy(np.array(value, order="C")), path, tensors)}
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": repr(value)}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: inner(item, key) for key, item in value.items()}
        return {"$items": [[inner(key, "key"), inner(item, key)] for key, item in value.items()]}
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        items = [inner(item, position) for position, item in enumerate(value)]
        if isinstance(value, collections.deque):
            return {"$deque": [items, value.maxlen]}
        return next(({tag: items} for tag, kind in _SEQUENCES.items() if isinstance(value, kind)), items)
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, torch.dtype):
        return {"$dtype": str(value).removeprefix("torch.")}
    advice = " Store str(path)." if isinstance(value, PurePath) else ""
    raise InputError(
        f"'{path}' in the task's state is a {type(value).__name__}, which only pickle could store. "
        f"Use tensors, arrays, numbers, text, lists and dicts.{advice}"
    )


def _encode_tensor(tensor: Tensor, path: str, tensors: dict[str, Tensor]) -> Any:
    if tensor.is_sparse:
        return {"$sparse": _encode_tensor(tensor.to_dense(), path, tensors)}
    if tensor.dtype == torch.complex128:  # safetensors has no such type
        return {"$complex": _encode_tensor(torch.view_as_real(tensor.resolve_conj()), path, tensors)}
    while path in tensors or path in ("", "__metadata__"):
        path += "'"
    tensors[path] = tensor
    return {"$tensor": path}


def _decode(node: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(node, list):
        return [_decode(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    tag, content = next(iter(node.items()), ("", ""))
    if not tag.startswith("$"):
        return {key: _decode(item, tensors) for key, item in node.items()}
    if tag == "$tensor":
        return tensors[content]
    return _DECODERS[tag](_decode(content, tensors))


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise ValueError(f"no data type {name}")
    return dtype


_DECODERS: dict[str, Any] = {
    **_SEQUENCES,
    "$items": dict,
    "$float": float,
    "$array": Tensor.numpy,
    "$scalar": lambda tensor: tensor.numpy()[()],
    "$deque": lambda content: collections.deque(*content),
    "$bytes": base64.b64decode,
    "$dtype": _dtype,
    "$sparse": Tensor.to_sparse,
    "$complex": torch.view_as_complex,
}


def snapshot(parts: dict[str, Encoded]) -> dict[str, Encoded]:
    """One copy on the CPU, which training can no longer change. Tied tensors are copied once."""

    def identity(tensor: Tensor) -> tuple[Any, ...]:
        return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()

    distinct = {identity(tensor): tensor for part in parts.values() for tensor in part.tensors.values()}
    sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in distinct.values()]
    pieces = _allocate(sum(sizes)).split(sizes) if sizes else ()
    copies = {
        key: piece[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        for (key, tensor), piece in zip(distinct.items(), pieces, strict=True)
    }
    return {
        name: Encoded(part.structure, {key: copies[identity(tensor)] for key, tensor in part.tensors.items()})
        for name, part in parts.items()
    }


def _allocate(size: int) -> Tensor:
    """Most of a copy's time is page faults, which huge pages spare. The memory goes back when the save is done."""
    if size < 4 << 20 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(size, dtype=torch.uint8)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # a kernel without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
