"""Weight files that leave out the frozen base, and hold a hash in the place of each of its tensors."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from samestep.checkpoint.encoding import Encoded, LeftOut
from samestep.errors import InputError, abridge

FEATURE = "base_left_out"

_CHUNK_BYTES = 4 << 20


def is_hashable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def hash_tensor(tensor: Tensor) -> str:
    """Of its type, its shape and its bytes in row order."""
    digest = hashlib.sha256(f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}".encode())
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    for chunk in flat.view(torch.uint8).split(_CHUNK_BYTES) if len(flat) else ():
        digest.update(chunk.to("cpu", copy=True).numpy().data)  # NumPy would lock the size of the tensor's own memory
    return digest.hexdigest()[:32]


def hash_tensors(tensors: Mapping[str, Tensor], part: int = 0, parts: int = 1) -> dict[str, str]:
    """Of every `parts`-th tensor. A tied one is hashed once."""
    keys: dict[tuple[Any, ...], list[str]] = {}
    for key, tensor in tensors.items():
        place = (tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.dtype, tensor.shape, tensor.stride())
        keys.setdefault(place, []).append(key)
    own = list(keys.values())[part::parts]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        hashes = pool.map(hash_tensor, [tensors[tied[0]] for tied in own])
        return {key: found for tied, found in zip(own, hashes, strict=True) for key in tied}


def left_out(weights: Mapping[str, Any] | None) -> dict[str, str]:
    return {key: value.hash for key, value in (weights or {}).items() if isinstance(value, LeftOut)}


def without_left_out(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in weights.items() if not isinstance(value, LeftOut)}


def other_than_left_out(weights: Mapping[str, Any], built: Mapping[str, Any]) -> list[str]:
    """The keys under which `built` does not have what `weights` leaves out. A meta tensor cannot yet be told."""
    wanted = {key: value for key, value in left_out(weights).items() if not getattr(built.get(key), "is_meta", False)}
    found = hash_tensors({key: built[key] for key in wanted if is_hashable(built.get(key))})
    return [key for key in wanted if found.get(key) != wanted[key]]


def fill_in(weights: Mapping[str, Any], built: Mapping[str, Any], *, checks: bool = True) -> dict[str, Any]:
    """The whole state dict, with what `weights` leaves out taken from `built`."""
    if checks and (other := other_than_left_out(weights, built)):
        raise other_base(other, len(left_out(weights)))
    return {key: built.get(key) if isinstance(value, LeftOut) else value for key, value in weights.items()}


def other_base(other: list[str], count: int) -> InputError:
    return InputError(
        "The run's files leave out its frozen base (checkpoint.weights: trainable), and the task is now built "
        f"with another one. {len(other)} of its {count} tensors differ: {abridge(other, 3)}.\n"
        "Build it as at the first start: the same pretrained weights, init_from and seed. Or put the trained "
        "weights on this base in a new run: choose another --out, with init_from this one."
    )


def features_of(parts: Mapping[str, Encoded]) -> list[str]:
    """For a checkpoint's manifest."""
    return [FEATURE] if any(map(_leaves_out, (part.structure for part in parts.values()))) else []


def _leaves_out(structure: Any) -> bool:
    return isinstance(structure, dict) and (LeftOut.TAG in structure or any(map(_leaves_out, structure.values())))
