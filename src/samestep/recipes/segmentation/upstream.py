"""Weights and checkpoints under the names of NoamRosenberg/autodeeplab."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from samestep.recipes.common.checkpoints import Checkpoint
from samestep.recipes.segmentation.network import AutoDeepLab

ASPP_EPS = 3e-4
"""Of upstream's activated norms in ASPP, whose momentum landed in that argument."""


def _layer_names(net: AutoDeepLab) -> dict[str, str]:
    names = {}

    def add_pair(own: str, conv: str, norm: str) -> None:
        names.update({f"{own}.conv": conv, f"{own}.abn": norm, f"{own}.bn": f"{norm}.op.0"})

    for number in range(3):
        add_pair(f"stem.{number}", f"encoder.stem{number}.0", f"encoder.stem{number}.1")
    for number, own in enumerate([*(f"branches.{n}" for n in range(len(net.aspp.branches))), "pooled"], 1):
        add_pair(f"aspp.{own}", f"aspp.aspp{number}", f"aspp.aspp{number}_bn")
    add_pair("aspp.merge", "aspp.conv2", "aspp.bn2")
    add_pair("decoder.skip", "decoder.conv1", "decoder.bn1")
    add_pair("decoder.head.first", "decoder.last_conv.0", "decoder.last_conv.1")
    add_pair("decoder.head.second", "decoder.last_conv.3", "decoder.last_conv.4")
    names["decoder.head.classify"] = "decoder.last_conv.6"
    # There, each part of a cell is one sequence, in which the activations are numbered too.
    for number, cell in enumerate(net.cells):
        parts = {"project_earlier": "pre_preprocess", "project_last": "preprocess"}
        parts |= {f"operations.{row}": f"_ops.{row}" for row in range(len(cell.get_submodule("operations")._modules))}
        modules = dict(cell.named_modules())
        for own, theirs in parts.items():
            layers = [name for name, module in modules.items() if name.startswith(f"{own}.") and not module._modules]
            for position, layer in enumerate(layers):
                names[f"cells.{number}.{layer}"] = f"encoder.cells.{number}.{theirs}.op.{position}"
    return names


def _names(net: AutoDeepLab) -> dict[str, str]:
    """Upstream's activated norms count no batches."""
    layers, keys = _layer_names(net), (key.rpartition(".") for key in net.state_dict())
    return {
        f"{layer}.{tensor}": f"{layers[layer]}.{tensor}"
        for layer, _, tensor in keys
        if not (layer.endswith(".abn") and tensor == "num_batches_tracked")
    }


def _activated_norms(net: AutoDeepLab) -> dict[str, tuple[nn.Module, float, float]]:
    """Each with its eps here and upstream."""
    return {
        name: (norm, norm.eps, ASPP_EPS if name.startswith("aspp.") else 1e-5)
        for name, norm in net.named_modules()
        if name.endswith(".abn") and isinstance(norm, nn.BatchNorm2d)
    }


def _renamed(net: AutoDeepLab, tensors: Mapping[str, Any]) -> dict[str, Any]:
    own = {theirs: f"net.{name}" for name, theirs in _names(net).items()}
    return {own.get(name, name): value for name, value in tensors.items()}


def from_upstream(net: AutoDeepLab, weights: Mapping[str, Any]) -> dict[str, Any]:
    """Upstream's weights become the task's. Any others stay. Its compiled norm scales by |γ| + eps."""
    if not any(name.startswith("encoder.") for name in weights):
        return dict(weights)
    own = _renamed(net, weights)
    for name, (norm, eps, their_eps) in _activated_norms(net).items():
        if (variance := f"net.{name}.running_var") in own:
            own[variance] = own[variance] + (their_eps - eps)
            own[f"net.{name}.num_batches_tracked"] = norm.get_buffer("num_batches_tracked")
        if (scale := f"net.{name}.weight") in own:
            own[scale] = own[scale].abs() + their_eps
    return own


def to_upstream(net: AutoDeepLab) -> dict[str, Any]:
    weights = {name: value.clone() for name, value in net.state_dict().items()}
    for name, (_, eps, their_eps) in _activated_norms(net).items():
        weights[f"{name}.running_var"] += eps - their_eps
        if (scale := weights.get(f"{name}.weight")) is None:
            continue
        # Its norm has no negative scale, so the convolution before it takes the sign.
        block, sign = name.removesuffix("abn"), 1 - 2 * (scale < 0).to(scale.dtype)
        for key in (f"{name}.running_mean", f"{block}conv.bias", f"{block}conv.weight", f"{block}pointwise.weight"):
            if key in weights:
                weights[key] *= sign.reshape(-1, *[1] * (weights[key].dim() - 1))
        weights[f"{name}.weight"] = (scale.abs() - their_eps).clamp(min=0)
    return {theirs: weights[own].contiguous() for own, theirs in _names(net).items()}


class AutoDeepLabCheckpoint(Checkpoint):
    def __init__(self, file: Path, task: nn.Module, net: AutoDeepLab) -> None:
        super().__init__(file, task, functools.partial(from_upstream, net))
        self._net = net

    def steps_done(self, steps_per_epoch: int) -> int:
        steps = self.content.get("iter")
        return int(self.content["epoch"]) * steps_per_epoch if steps is None else int(steps)

    def convert_moments(self, key: str, moments: dict[str, Any]) -> dict[str, Any]:
        own, weights = _renamed(self._net, moments), _renamed(self._net, self.weights)
        for name in own if key == "momentum_buffer" else ():
            if name.endswith(".abn.weight") and own[name].shape == weights[name].shape:
                own[name] = own[name].where(weights[name] >= 0, -own[name])  # it now moves |γ|
        return own
