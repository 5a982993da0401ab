"""Nested state as JSON plus named tensors, so that nothing needs pickle."""

import base64
import collections
import contextlib
import math
import mmap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from samestep.errors import InputError
from samestep.parallel.spread import SpreadTensor

STRUCTURE_KEY = "samestep.structure"

_MOST_BYTES_AS_TEXT = 1024
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set, str)}
_BY_ROWS, _BY_COLUMNS = ("crow_indices", "col_indices", "values"), ("ccol_indices", "row_indices", "values")
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), _BY_ROWS),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), _BY_COLUMNS),
}
_SIMPLE: list[tuple[Any, str, Callable[[Any], Any]]] = [
    (bytes, "$bytes", lambda value: base64.b64encode(value).decode()),
    (torch.dtype, "$dtype", lambda value: str(value).removeprefix("torch.")),
    (torch.device, "$device", str),
    (PurePath, "$path", str),
    (complex, "$complex_number", lambda value: [value.real, value.imag]),
]
_SEQUENCES: dict[str, Any] = {"$size": torch.Size, "$tuple": tuple, "$set": set, "$frozenset": frozenset}
_ALIGNMENT = 64


@dataclass(frozen=True)
class LeftOut:
    """Stands for a tensor of the frozen base, which a file does not hold."""

    TAG: ClassVar[str] = "$left_out"
    hash: str


@dataclass(frozen=True)
class InParts:
    """The tensors of a file whose rows lie in `count` parts beside it, under their names with this `prefix`."""

    count: int
    prefix: str
    layout: dict[str, tuple[torch.Size, torch.dtype]]


@dataclass
class Encoded:
    structure: Any
    """JSON in which each tensor is `{"$tensor": name}`."""
    tensors: dict[str, Any] = field(default_factory=dict)
    in_parts: InParts | None = None

    @property
    def is_spread(self) -> bool:
        return any(isinstance(tensor, SpreadTensor) for tensor in self.tensors.values())

    def decode(self) -> Any:
        return _decode(self.structure, self.tensors)


def encode(state: Any) -> Encoded:
    """A tensor's name is its path, joined by '/'; a flat state dict thus keeps its own names."""
    tensors: dict[str, Any] = {}
    return Encoded(_encode(dict(state) if isinstance(state, Mapping) else state, "", tensors), tensors)


def _encode(value: Any, path: str, tensors: dict[str, Any]) -> Any:
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float) and not isinstance(value, np.generic):
        return value if math.isfinite(value) else {"$float": repr(value)}
    if isinstance(value, Tensor):
        return _encode_tensor(value.detach(), path, tensors)
    if isinstance(value, SpreadTensor):
        tensors[path] = value
        return {"$tensor": path}
    if isinstance(value, LeftOut):
        return {LeftOut.TAG: value.hash}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        tag = "$array" if isinstance(value, np.ndarray) else "$scalar"
        return {tag: _encode_tensor(torch.from_numpy(np.array(value, order="C")), path, tensors)}
    if isinstance(value, Mapping):
        return _encode_mapping(value, path, tensors)
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        return _encode_sequence(value, path, tensors)
    if isinstance(value, bytes) and len(value) > _MOST_BYTES_AS_TEXT:
        return {"$buffer": _encode_tensor(bytes_as_tensor(value), path, tensors)}
    for kind, tag, as_plain in _SIMPLE:
        if isinstance(value, kind):
            return {tag: _encode(as_plain(value), path, tensors)}
    raise InputError(
        f"'{path}' in the task's state is a {type(value).__name__}, which only pickle could store. "
        "Use tensors, arrays, numbers, text, lists and dicts."
    )


def _inside(path: str, name: object) -> str:
    return f"{path}/{name}" if path else str(name)


def _encode_mapping(value: Mapping[Any, Any], path: str, tensors: dict[str, Any]) -> Any:
    items: Any
    if all(isinstance(key, str) and not key.startswith("$") for key in value):
        items = {key: _encode(item, _inside(path, key), tensors) for key, item in value.items()}
    else:
        pairs = [
            [_encode(k, _inside(path, "key"), tensors), _encode(v, _inside(path, k), tensors)] for k, v in value.items()
        ]
        items = {"$items": pairs}
    if isinstance(value, collections.Counter):
        return {"$counter": items}
    if isinstance(value, collections.OrderedDict):
        return {"$ordered": items}
    if isinstance(value, collections.defaultdict) and value.default_factory in _FACTORIES.values():
        return {"$defaultdict": [value.default_factory.__name__, items]}  # type: ignore[union-attr]
    return items


def _encode_sequence(value: Any, path: str, tensors: dict[str, Any]) -> Any:
    items = [_encode(item, _inside(path, position), tensors) for position, item in enumerate(value)]
    if isinstance(value, collections.deque):
        return {"$deque": [items, value.maxlen]}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {"$namedtuple": [type(value).__name__, list(value._fields), items]}
    return next(({tag: items} for tag, kind in _SEQUENCES.items() if isinstance(value, kind)), items)


def _encode_tensor(tensor: Tensor, path: str, tensors: dict[str, Tensor]) -> Any:
    if tensor.layout in _SPARSE_PARTS:
        parts = [_encode_tensor(getattr(tensor, n)(), _inside(path, n), tensors) for n in _SPARSE_PARTS[tensor.layout]]
        is_coalesced = tensor.is_coalesced() if tensor.is_sparse else None
        return {"$sparse_parts": [str(tensor.layout).removeprefix("torch."), list(tensor.shape), is_coalesced, parts]}
    if tensor.dtype == torch.complex128:  # safetensors has no such type
        return {"$complex": _encode_tensor(torch.view_as_real(tensor.resolve_conj()), path, tensors)}
    while path in tensors or path in ("", "__metadata__", STRUCTURE_KEY):
        path += "'"
    tensors[path] = tensor
    return {"$tensor": path}


def bytes_as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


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


def _sparse(name: str, shape: list[int], is_coalesced: bool | None, parts: list[Any]) -> Tensor:
    """The indices are checked, since those of a damaged file could point anywhere in memory."""
    layout = {str(layout): layout for layout in _SPARSE_PARTS}[f"torch.{name}"]
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(parts[0], parts[1], shape, is_coalesced=is_coalesced, check_invariants=True)
    return torch.sparse_compressed_tensor(parts[0], parts[1], parts[2], shape, layout=layout, check_invariants=True)


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise ValueError(f"no data type {name}")
    return dtype


_DECODERS: dict[str, Any] = {
    **_SEQUENCES,
    LeftOut.TAG: LeftOut,
    "$items": dict,
    "$float": float,
    "$array": Tensor.numpy,
    "$scalar": lambda tensor: tensor.numpy()[()],
    "$deque": lambda content: collections.deque(*content),
    "$bytes": base64.b64decode,
    "$dtype": _dtype,
    "$device": torch.device,
    "$path": Path,
    "$complex_number": lambda content: complex(*content),
    "$buffer": lambda tensor: tensor.numpy().tobytes(),
    "$counter": collections.Counter,
    "$ordered": collections.OrderedDict,
    "$defaultdict": lambda content: collections.defaultdict(_FACTORIES[content[0]], content[1]),
    "$namedtuple": lambda content: collections.namedtuple(content[0], content[1], rename=True)(*content[2]),
    "$sparse_parts": lambda content: _sparse(*content),
    "$sparse": Tensor.to_sparse,  # format 1 stored it dense
    "$complex": torch.view_as_complex,
}


def snapshot(parts: dict[str, Encoded], constants: Iterable[Tensor] = ()) -> dict[str, Encoded]:
    """One copy on the CPU, which training can no longer change. Tied tensors are copied once, and `constants` never."""

    def identity(tensor: Tensor) -> tuple[Any, ...]:
        return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()

    distinct = {identity(tensor): tensor for part in parts.values() for tensor in part.tensors.values()}
    uncopied = {key: distinct.pop(key) for key in set(map(identity, constants)) & distinct.keys()}
    sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in distinct.values()]
    pieces = _allocate(sum(sizes)).split(sizes) if sizes else ()
    copies = uncopied | {
        key: piece[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        for (key, tensor), piece in zip(distinct.items(), pieces, strict=True)
    }
    return {
        name: replace(part, tensors={key: copies[identity(tensor)] for key, tensor in part.tensors.items()})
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
