"""Weights and checkpoints under the names that MLPerf's reference gives them."""

import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from samestep.recipes.climate.network import DeepCam
from samestep.recipes.common.checkpoints import Checkpoint

logger = logging.getLogger(__name__)

_AFFINE = ("pyramid.pooled.scale", "pyramid.pooled.shift")  # C×1×1 there


def _separable(own: str, theirs: str) -> dict[str, str]:
    return {f"{own}.0": f"{theirs}.conv1", f"{own}.1": f"{theirs}.pointwise"}


def _activated(own: str, layer: str, norm: str, *, is_separable: bool = False) -> dict[str, str]:
    return (_separable(f"{own}.0", layer) if is_separable else {f"{own}.0": layer}) | {f"{own}.1": f"{norm}.bn"}


def _block(own: str, theirs: str, activated: int) -> dict[str, str]:
    """There, a block's convolutions, norms and ReLUs are numbered through in one sequence."""
    layers: dict[str, str] = {}
    rep, last = f"{theirs}.rep", 3 * activated
    for n in range(activated):
        layers |= _activated(f"{own}.body.{n}", f"{rep}.{3 * n}", f"{rep}.{3 * n + 1}", is_separable=True)
    layers |= _separable(f"{own}.body.{activated}", f"{rep}.{last}")
    layers[f"{own}.body.{activated + 1}"] = f"{rep}.{last + 1}.bn"
    layers |= _separable(f"{own}.body.{activated + 2}", f"{rep}.{last + 2}")
    return layers | _activated(f"{own}.shortcut", f"{theirs}.skip", f"{theirs}.skipbn")


def _backbone(middle_blocks: int) -> dict[str, str]:
    blocks = [(f"entry.{n}", 1) for n in range(3)] + [(f"middle.{n}", 2) for n in range(middle_blocks)]
    layers: dict[str, str] = {}
    for number, (own, activated) in enumerate([*blocks, ("exit.0", 1)], 1):
        layers |= _block(own, f"block{number}", activated)
    for number, own in enumerate(("stem.0", "stem.1", "exit.1", "exit.2", "exit.3"), 1):
        layers |= _activated(own, f"conv{number}", f"bn{number}", is_separable=own.startswith("exit"))
    return {f"backbone.{own}": f"xception_features.{theirs}" for own, theirs in layers.items()}


def _head() -> dict[str, str]:
    pooled = "bottleneck.global_avg_pool.global_average_pool"
    layers = {
        "pyramid.pooled.conv": f"{pooled}.1",
        "pyramid.pooled.scale": f"{pooled}.2.weights",
        "pyramid.pooled.shift": f"{pooled}.2.bias",
        **_activated("pyramid.merge", "bottleneck.conv", "bottleneck.bn"),
        **_activated("decoder.low_level", "conv2", "bn2"),
        "decoder.fuse.2": "upsample.conv1.6",
        **_activated("decoder.head.0", "upsample.deconv2.0", "upsample.deconv2.1"),
        "decoder.head.1": "upsample.last_deconv.0",
    }
    for n in range(4):
        branch = f"bottleneck.aspp{n + 1}"
        layers |= _activated(f"pyramid.branches.{n}", f"{branch}.atrous_convolution", f"{branch}.bn")
    for own, theirs in (("decoder.rise", "upsample.deconv1"), ("decoder.fuse", "upsample.conv1")):
        for n in range(2):
            layers |= _activated(f"{own}.{n}", f"{theirs}.{3 * n}", f"{theirs}.{3 * n + 1}")
    return layers


def _names(net: DeepCam) -> dict[str, str]:
    layers = _backbone(len(net.backbone.middle)) | _head()
    parts = {name: name.rpartition(".") for name in net.state_dict()}
    return {name: layers.get(name) or f"{layers[layer]}.{tensor}" for name, (layer, _, tensor) in parts.items()}


def to_upstream(net: DeepCam) -> dict[str, Any]:
    weights = net.state_dict()
    weights |= {name: weights[name][:, None, None] for name in _AFFINE}
    return {theirs: weights[own].contiguous() for own, theirs in _names(net).items()}


def from_upstream(net: DeepCam, weights: Mapping[str, Any]) -> dict[str, Any]:
    """The reference's names become the task's. Any others stay."""
    names, converted = {theirs: own for own, theirs in _names(net).items()}, {}
    for name, value in weights.items():
        own = names.get(name)
        converted[f"net.{own}" if own else name] = value.flatten() if own in _AFFINE else value
    return converted


class DeepCamCheckpoint(Checkpoint):
    weights_key = "model"
    position_key = "step"

    def __init__(self, file: Path, task: nn.Module, net: DeepCam, accumulation: int) -> None:
        super().__init__(file, task, functools.partial(from_upstream, net))
        self._accumulation = accumulation

    def steps_done(self, steps_per_epoch: int) -> int:
        steps = int(self.content["step"]) // self._accumulation  # the file counts micro-batches
        if (epochs := self.content.get("epoch")) and abs(steps / steps_per_epoch - epochs) > 0.5:
            logger.warning(
                "The checkpoint has done %d epoch(s) in %d steps, and an epoch here has %d. The step is kept. For the "
                "same epochs, give the batch size, the accumulation and the processes that it was trained with.",
                *(epochs, steps, steps_per_epoch),
            )
        return steps
