"""Safetensors files that hold encoded state.

The safetensors library checks them, but they are written here: a save must stream, with its checksum, without another
copy of the state and without holding Python's lock, and equal state must give equal bytes.
"""

import contextlib
import functools
import json
import struct
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, Self

import safetensors
import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from samestep.checkpoint.encoding import STRUCTURE_KEY, Encoded, bytes_as_tensor, encode
from samestep.checkpoint.metadata import metadata_as_texts
from samestep.checkpoint.store import part_name
from samestep.checkpoint.unread import unread_if_large
from samestep.errors import InputError
from samestep.parallel.spread import SpreadTensor

_PARTS_KEY = "samestep.parts"
_LARGEST_HEADER = 100_000_000  # the library reads no larger one
_LARGEST_STRUCTURE_IN_HEADER = 1 << 20
_DTYPES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8",
    torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8",
    torch.bool: "BOOL", torch.complex64: "C64", torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ", torch.float8_e5m2fnuz: "F8_E5M2FNUZ", torch.float8_e8m0fnu: "F8_E8M0",
}  # fmt: skip


def check_storable(state: Encoded) -> None:
    for name, tensor in state.tensors.items():
        if isinstance(tensor, SpreadTensor):
            continue
        if tensor.dtype not in _DTYPES or tensor.layout != torch.strided or tensor.is_nested:
            raise InputError(f"'{name}' is a {tensor.layout} tensor of {tensor.dtype}, which safetensors cannot hold.")
        if is_traceable_wrapper_subclass(tensor):
            raise InputError(
                f"'{name}' is a {type(tensor).__name__}, a tensor made of others, which safetensors cannot hold. "
                "Give its module state-dict hooks that turn it into plain tensors and back, or leave it out with one."
            )
        if not _library_reads(tensor.dtype):
            raise InputError(
                f"'{name}' is a tensor of {tensor.dtype}, which safetensors {safetensors.__version__} could not read "
                "back. Upgrade it: pip install --upgrade safetensors."
            )


@functools.cache
def _library_reads(dtype: torch.dtype) -> bool:
    try:
        return bool(safetensors.deserialize(b"".join(file_chunks(encode({"x": torch.empty(1, dtype=dtype)})))))
    except safetensors.SafetensorError:
        return False


def file_chunks(state: Encoded, metadata: Mapping[str, Any] | None = None) -> Iterator[bytes | memoryview]:
    """The file's bytes. Values of `metadata` that are not text are written as JSON."""
    texts = metadata_as_texts(metadata or {})
    if state.structure != _flat_structure(state.tensors):
        structure = json.dumps(state.structure, separators=(",", ":"))
        if len(structure) <= _LARGEST_STRUCTURE_IN_HEADER:
            texts[STRUCTURE_KEY] = structure
        else:
            state = replace(state, tensors=state.tensors | {STRUCTURE_KEY: bytes_as_tensor(structure.encode())})
    if state.in_parts is not None:
        listed = {name: [list(shape), _DTYPES[dtype]] for name, (shape, dtype) in state.in_parts.layout.items()}
        texts[_PARTS_KEY] = json.dumps(
            {"count": state.in_parts.count, "prefix": state.in_parts.prefix, "tensors": listed}
        )
    header: dict[str, Any] = {"__metadata__": texts}
    ordered = _in_file_order(state)
    offset = 0
    for name, tensor in ordered:
        span = [offset, offset := offset + tensor.shape.numel() * tensor.dtype.itemsize]
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LARGEST_HEADER:
        raise InputError(
            f"The state's {len(ordered):,} tensors and the metadata need a header of {len(text) // 10**6} MB, and "
            "safetensors reads at most 100. Stack small tensors into large ones, and keep the metadata short."
        )
    yield struct.pack("<Q", len(text)) + text
    for _, tensor in ordered:
        flat = tensor.cpu().resolve_conj().resolve_neg().contiguous().as_strided((tensor.shape.numel(),), (1,))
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
    """Reads a file's tensors one at a time, and joins those whose rows lie in parts beside it."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __enter__(self) -> Self:
        with safetensors.safe_open(self._path, framework="np") as file:  # checks the whole header
            texts = file.metadata() or {}
        stored, parts = texts.get(STRUCTURE_KEY), json.loads(texts.get(_PARTS_KEY, "{}"))
        self._file = self._path.open("rb")
        entries = _read_header(self._file)
        dtypes = {code: dtype for dtype, code in _DTYPES.items()}
        self._spans = {name: entry["data_offsets"] for name, entry in entries.items()}
        self.layout = {name: (entry["shape"], dtypes[entry["dtype"]]) for name, entry in entries.items()}
        self.layout |= {name: (shape, dtypes[code]) for name, (shape, code) in parts.get("tensors", {}).items()}
        self._parts: list[tuple[Path, dict[str, Any]]] = []
        self._prefix = parts.get("prefix", "")
        for path in (self._path.with_name(part_name(number)) for number in range(parts.get("count", 0))):
            if not path.is_file():
                raise InputError(f"{self._path} is not whole without {path.name} beside it. Copy the whole folder.")
            with path.open("rb") as part:
                self._parts.append((path, _read_header(part)))
        if STRUCTURE_KEY in entries:
            stored = self.read(STRUCTURE_KEY).numpy().tobytes().decode()
            del self.layout[STRUCTURE_KEY]
        self.structure = json.loads(stored) if stored else _flat_structure(entries)
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()

    def read(self, name: str) -> torch.Tensor:
        """Not through the library, which maps the file: all that was read would then count as memory in use."""
        shape, dtype = self.layout[name]
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        if not tensor.numel():
            return tensor
        room = tensor.view(-1).view(torch.uint8).numpy().data
        if name in self._spans:
            with self._path.open("rb") if self._file.closed else contextlib.nullcontext(self._file) as file:
                room = _read_into(room, file, self._spans[name])
        for path, entries in () if name in self._spans else self._parts:
            with path.open("rb") as file:
                room = _read_into(room, file, entries[self._prefix + name]["data_offsets"])
        if len(room):
            raise InputError(f"{self._path} lacks some of '{name}'. Copy or download it again.")
        return tensor


def _read_header(file: BinaryIO) -> dict[str, Any]:
    """With offsets from the start of the file."""
    (length,) = struct.unpack("<Q", file.read(8))
    entries = {name: entry for name, entry in json.loads(file.read(length)).items() if name != "__metadata__"}
    return {name: e | {"data_offsets": [8 + length + n for n in e["data_offsets"]]} for name, e in entries.items()}


def _read_into(room: memoryview, file: Any, span: list[int]) -> memoryview:
    """Returns the room that is left."""
    file.seek(span[0])
    return room[file.readinto(room[: span[1] - span[0]]) :]


def read_file(path: Path, *, lazily: bool = False) -> Encoded:
    with TensorReader(path) as reader:
        reads = {name: functools.partial(reader.read, name) for name in reader.layout}
        tensors = {n: unread_if_large(n, *reader.layout[n], read) if lazily else read() for n, read in reads.items()}
        return Encoded(reader.structure, tensors)


def _flat_structure(tensors: Mapping[str, Any]) -> dict[str, Any]:
    return {name: {"$tensor": name} for name in tensors}
