"""BYOL's tensors under DL-Art-School's names. Either way, any part of a state dict will do.

Its network has two things more, which change no result: the backbone's classifier, and a bias before each batch norm.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from samestep.recipes.graph.networks import imported, under
from samestep.recipes.graph.parts import Network

_BACKBONES = {"backbone": "online_encoder.net", "target.0": "target_encoder.net"}
_HEADS = {
    "projector": "online_encoder.projector.net",
    "predictor": "online_predictor.net",
    "target.1": "target_encoder.projector.net",
}


def _within(prefix: str, weights: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}.{key}": value for key, value in weights.items()}


def from_dlas(backbone: nn.Module, weights: Mapping[str, Any]) -> dict[str, Any]:
    known = tuple(f"{theirs}." for theirs in (*_BACKBONES.values(), *_HEADS.values()))
    own = {key: value for key, value in weights.items() if not key.startswith(known)}
    for ours, theirs in _BACKBONES.items():
        own |= _within(ours, imported(backbone, under(theirs, weights)))
    for ours, theirs in _HEADS.items():
        head = under(theirs, weights)
        if (bias := head.pop("0.bias", None)) is not None and "1.running_mean" in head:
            head["1.running_mean"] = head["1.running_mean"] - bias
        own |= _within(ours, head)
    return own


def to_dlas(backbone: nn.Module, weights: Mapping[str, Any]) -> dict[str, Any]:
    exported: dict[str, Any] = {}
    for ours, theirs in _BACKBONES.items():
        part = under(ours, weights)
        classifier = _classifier(backbone) if next(backbone.named_parameters())[0] in part else {}
        part = backbone.export_weights(part, None) if isinstance(backbone, Network) else part
        exported |= _within(theirs, part | classifier)
    for ours, theirs in _HEADS.items():
        head = under(ours, weights)
        exported |= _within(
            theirs, head | ({"0.bias": torch.zeros(len(head["0.weight"]))} if "0.weight" in head else {})
        )
    return exported


def _classifier(backbone: Any) -> dict[str, Any]:
    """Of a timm network, which is built without it."""
    net: Any = getattr(backbone, "net", None)
    if not isinstance(backbone, Network) or not (card := getattr(net, "pretrained_cfg", {})):
        return {}
    shape = (card["num_classes"], net.num_features)
    return _within(card["classifier"], {"weight": torch.zeros(shape), "bias": torch.zeros(shape[0])})
