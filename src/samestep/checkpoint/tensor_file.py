"""Safetensors files that hold encoded state.

The safetensors library checks them, but they are written here: a save must stream, with its checksum, without another
copy of the state and without holding Python's lock, and equal state must give equal bytes.
"""

import json
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import safetensors
import torch

from samestep.checkpoint.encoding import Encoded
from samestep.errors import InputError
from samestep.parallel.spread import SpreadTensor

_STRUCTURE_KEY = "samestep.structure"
_DTYPES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8",
    torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8",
    torch.bool: "BOOL", torch.complex64: "C64", torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2",
}  # fmt: skip


def check_storable(state: Encoded) -> None:
    for name, tensor in state.tensors.items():
        if tensor.dtype not in _DTYPES or tensor.layout != torch.strided:
            raise InputError(f"'{name}' is a {tensor.layout} tensor of {tensor.dtype}, which safetensors cannot hold.")


def file_chunks(state: Encoded, metadata: Mapping[str, Any] | None = None) -> Iterator[bytes | memoryview]:
    """The file's bytes. Values of `metadata` that are not text are written as JSON."""
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in (metadata or {}).items()}
    texts["format"] = "pt"
    if state.structure != _flat_structure(state.tensors):
        texts[_STRUCTURE_KEY] = json.dumps(state.structure, separators=(",", ":"))
    header: dict[str, Any] = {"__metadata__": texts}
    ordered = _in_file_order(state)
    offset = 0
    for name, tensor in ordered:
        span = [offset, offset := offset + tensor.shape.numel() * tensor.dtype.itemsize]
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield struct.pack("<Q", len(text)) + text
    for _, tensor in ordered:
        flat = tensor.cpu().contiguous().as_strided((tensor.shape.numel(),), (1,))
        if len(flat):
            yield flat.view(torch.uint8).numpy().data


def _in_file_order(state: Encoded) -> list[tuple[str, Any]]:
    return sorted(state.tensors.items(), key=lambda item: (-item[1].dtype.itemsize, item[0]))  # keeps each aligned


def fetch_remaining(state: Encoded) -> None:
    """Fetching a spread tensor is a collective, so a process that does not write, or failed to, must fetch too."""
    for _, tensor in _in_file_order(state):
        if isinstance(tensor, SpreadTensor) and not tensor.was_fetched:
            tensor.cpu()


class TensorReader:
    """Reads a file's tensors one at a time."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __enter__(self) -> Self:
        with safetensors.safe_open(self._path, framework="pt") as file:  # checks the whole header
            stored = (file.metadata() or {}).get(_STRUCTURE_KEY)
        self._file = self._path.open("rb")
        (length,) = struct.unpack("<Q", self._file.read(8))
        entries = {name: e for name, e in json.loads(self._file.read(length)).items() if name != "__metadata__"}
        dtypes = {code: dtype for dtype, code in _DTYPES.items()}
        self._starts = {name: 8 + length + entry["data_offsets"][0] for name, entry in entries.items()}
        self.layout = {name: (entry["shape"], dtypes[entry["dtype"]]) for name, entry in entries.items()}
        self.structure = json.loads(stored) if stored else _flat_structure(entries)
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()

    def read(self, name: str) -> torch.Tensor:
        """Not through the library, which maps the file: all that was read would then count as memory in use."""
        shape, dtype = self.layout[name]
        tensor = torch.empty(shape, dtype=dtype)
        if tensor.numel():
            self._file.seek(self._starts[name])
            self._file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
        return tensor


def read_file(path: Path) -> Encoded:
    with TensorReader(path) as reader:
        return Encoded(reader.structure, {name: reader.read(name) for name in reader.layout})


def _flat_structure(tensors: Mapping[str, Any]) -> dict[str, Any]:
    return {name: {"$tensor": name} for name in tensors}
