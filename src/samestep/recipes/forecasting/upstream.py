"""Weights in the layout of SIMPL's own training script."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch

import samestep
from samestep.kit import allow_numpy_floats
from samestep.recipes.common.checkpoints import Checkpoint
from samestep.recipes.forecasting.design import Design
from samestep.recipes.forecasting.network import Simpl
from samestep.recipes.forecasting.task import Forecasting
from samestep.recipes.forecasting.versions import VERSIONS, OutputForm

# Applied in order to each of our names.
_RENAMINGS = (
    # There, linear layers, norms and ReLUs are numbered through in one sequence.
    (r"(local|modes|hidden)\.1\.linear", r"\1.3"),
    (r"(local|modes|hidden)\.1\.norm", r"\1.4"),
    (r"(local|modes|hidden)\.0\.linear", r"\1.0"),
    (r"(local|modes|hidden)\.0\.norm", r"\1.1"),
    (r"(input|joint|message|edge)\.linear", r"\1.0"),
    (r"(input|joint|message|edge)\.norm", r"\1.1"),
    (r"^actors\.stages", "actor_net.groups"),
    (r"^actors\.laterals", "actor_net.lateral"),
    (r"^actors", "actor_net"),
    (r"first\.conv", "conv1"),
    (r"first\.norm", "bn1"),
    (r"second\.conv", "conv2"),
    (r"second\.norm", "bn2"),
    (r"shortcut\.conv", "downsample.0"),
    (r"shortcut\.norm", "downsample.1"),
    (r"^lanes\.input", "lane_net.proj"),
    (r"^lanes\.blocks\.0", "lane_net.aggre1"),
    (r"^lanes\.blocks\.1", "lane_net.aggre2"),
    ("local", "fc1"),
    ("joint", "fc2"),
    (r"output\.linear", "fc2.3"),
    (r"output\.norm", "fc2.4"),
    (r"^fusion\.(actor|lane)_input", r"fusion_net.proj_\1"),
    (r"^fusion\.pose_input", "fusion_net.proj_rpe_scene"),
    (r"^fusion\.layers", "fusion_net.fuse_scene.fusion"),
    ("message", "proj_memory"),
    (r"edge\.", "proj_edge."),
    ("edge_norm", "norm_edge"),
    (r"attention\.", "multihead_attn."),
    ("attention_norm", "norm2"),
    ("expand", "linear1"),
    ("contract", "linear2"),
    ("output_norm", "norm3"),
    (r"^decoder\.modes", "pred_net.multihead_proj"),
    (r"^decoder\.score_hidden", "pred_net.cls"),
    (r"^decoder\.score", "pred_net.cls.6"),
    (r"^decoder\.points_hidden", "pred_net.reg"),
    (r"^decoder\.points", "pred_net.reg.6"),
)


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMINGS:
        name = re.sub(pattern, replacement, name)
    return name


def to_upstream(net: Simpl) -> dict[str, Any]:
    return {_renamed(name): tensor for name, tensor in net.state_dict().items()}


def from_upstream(net: Simpl, weights: Mapping[str, Any]) -> dict[str, Any]:
    """The script's names become the task's. Any others stay."""
    names = {_renamed(name): f"net.{name}" for name in net.state_dict()}
    return {names.get(name, name): value for name, value in weights.items()}


class SimplCheckpoint(Checkpoint):
    optimizer_key = "opt_state"

    def steps_done(self, steps_per_epoch: int) -> int:
        return (int(self.content["epoch"]) + 1) * steps_per_epoch  # it counts from 0


def import_weights(file: Path, output: OutputForm | None) -> Forecasting:
    """The shapes tell the data set, and raw points from a curve. A curve is a Bézier unless `output` says otherwise."""
    allow_numpy_floats()
    weights = samestep.load_weights(file)
    try:
        channels = weights["actor_net.groups.0.0.conv1.weight"].shape[1]
        numbers = len(weights["pred_net.reg.6.bias"])
        (version,) = (version for version in VERSIONS.values() if version.actor_channels == channels)
    except (KeyError, ValueError, AttributeError, IndexError, TypeError):
        raise samestep.InputError(f"{file} does not hold SIMPL's weights for Argoverse 1 or 2.") from None
    is_raw = numbers == 2 * version.future_steps
    if output is not None and is_raw != (output == "raw"):
        raise samestep.InputError(f"{file} forecasts {'raw points' if is_raw else 'a curve'}, so it is not '{output}'.")
    task = Forecasting(Design(version.name, output or ("raw" if is_raw else "bezier")))
    expected = to_upstream(task.net)
    faults = [f"it lacks {name}" for name in expected if name not in weights]
    for name, value in weights.items():
        if name not in expected:
            faults.append(f"{name} is unknown")
        elif getattr(value, "shape", None) != expected[name].shape:
            faults.append(f"{name} should have the shape {tuple(expected[name].shape)}")
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise samestep.InputError(f"{file} is not SIMPL as published: {'; '.join(faults[:3])}{more}.")
    task.load_state_dict(from_upstream(task.net, weights))
    return task


def write_run(task: Forecasting, folder: Path) -> None:
    """As much of a run folder as it takes to evaluate, predict and export."""
    header = {"format": "pt", **{key: json.dumps(value) for key, value in task.design.as_metadata().items()}}
    config = f"recipe: forecasting\noptions: {{output: {task.design.output}}}\nbatch_size: 16\n"
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise samestep.InputError(f"{folder} is in use. Name a new or empty folder.")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "model.safetensors").write_bytes(safetensors.torch.save(task.state_dict(), header))
        (folder / "config.yaml").write_text(config)
    except OSError as error:
        raise samestep.RunError(f"Cannot write to {folder}: {error.strerror}.") from None
