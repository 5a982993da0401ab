"""Safetensors files that hold encoded state.

They are read with the safetensors library but written here: a save must stream, with its checksum, without another
copy of the state and without holding Python's lock, and equal state must give equal bytes.
"""

import json
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch

from samestep.checkpoint.encoding import Encoded
from samestep.errors import InputError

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
    ordered = sorted(state.tensors.items(), key=lambda item: (-item[1].element_size(), item[0]))  # keeps each aligned
    offset = 0
    for name, tensor in ordered:
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield struct.pack("<Q", len(text)) + text
    for _, tensor in ordered:
        if tensor.numel():
            flat = tensor.cpu().contiguous().as_strided((tensor.numel(),), (1,))
            yield flat.view(torch.uint8).numpy().data


def read_file(path: Path) -> Encoded:
    with safetensors.safe_open(path, framework="pt") as file:
        # Cloned: the library maps the file, and a checkpoint is deleted in time.
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        structure = (file.metadata() or {}).get(_STRUCTURE_KEY)
    return Encoded(json.loads(structure) if structure else _flat_structure(tensors), tensors)


def _flat_structure(tensors: Mapping[str, Any]) -> dict[str, Any]:
    return {name: {"$tensor": name} for name in tensors}
