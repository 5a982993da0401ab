"""The music quantiser's tensors under DL-Art-School's names. Either way, any part of a state dict will do."""

import re
from collections.abc import Mapping
from typing import Any

import torch

_CODEBOOK = "heads.quantizer._codebook"
_FEED_FORWARD = {"expand": "net.0.proj", "project": "net.3"}


def _their_names(key: str) -> list[str]:
    """Three for the queries, keys and values, which are one tensor here."""
    layer, _, tensor = key.rpartition(".")
    if found := re.fullmatch(r"encoder\.(\d+)\.(\w+)", layer):
        part = "norm" if found[2] == "norm" else f"ff.{_FEED_FORWARD[found[2]]}"
        return [f"encoder.{int(found[1]) - 1}.{part}.{tensor}"]
    if found := re.fullmatch(r"transformer\.(\d+)\.(feed_forward\.)?(\w+)", layer):
        start = f"heads.dec.layers.{2 * int(found[1]) + bool(found[2])}"
        if found[3] == "norm":
            return [f"{start}.0.0.g"]
        parts = ["to_out"] if found[3] == "project" else ["to_q", "to_k", "to_v"]
        return [f"{start}.1.{part}.{tensor}" for part in ([_FEED_FORWARD[found[3]]] if found[2] else parts)]
    others = {"encoder.0": "proj", "to_code": "heads.to_output", "to_token": "heads.to_decoder", "codebook": _CODEBOOK}
    return [f"{others[layer]}.{tensor}"]


def _turned(key: str, tensor: Any) -> Any:
    return tensor.t().contiguous() if key.startswith("codebook.") else tensor


def to_dlas(weights: Mapping[str, Any]) -> dict[str, Any]:
    theirs = {f"{_CODEBOOK}.initted": torch.ones(1)} if "codebook.embed" in weights else {}
    for key, tensor in weights.items():
        names = _their_names(key)
        theirs |= zip(names, tensor.chunk(3) if len(names) == 3 else [_turned(key, tensor)], strict=True)
    return theirs


def from_dlas(own_keys: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    rest, own = {name: value for name, value in weights.items() if name != f"{_CODEBOOK}.initted"}, {}
    for key in own_keys:
        if all(name in rest for name in _their_names(key)):
            parts = [rest.pop(name) for name in _their_names(key)]
            own[key] = torch.cat(parts) if len(parts) > 1 else _turned(key, parts[0])
    return own | rest
