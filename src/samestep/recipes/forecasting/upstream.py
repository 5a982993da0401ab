"""Weights in the layout of SIMPL's own training script."""

import re
from pathlib import Path

import samestep
from samestep.recipes.forecasting.network import Design
from samestep.recipes.forecasting.task import Forecasting
from samestep.recipes.forecasting.versions import VERSIONS, OutputForm

# Applied in order to each name.
_RENAMINGS = (
    (r"^actor_net\.groups", "actors.stages"),
    (r"^actor_net\.lateral", "actors.laterals"),
    (r"^actor_net", "actors"),
    (r"\.conv1\.", ".first.conv."),
    (r"\.bn1\.", ".first.norm."),
    (r"\.conv2\.", ".second.conv."),
    (r"\.bn2\.", ".second.norm."),
    (r"\.downsample\.0", ".shortcut.conv"),
    (r"\.downsample\.1", ".shortcut.norm"),
    (r"^lane_net\.proj", "lanes.input"),
    (r"^lane_net\.aggre1", "lanes.blocks.0"),
    (r"^lane_net\.aggre2", "lanes.blocks.1"),
    (r"\.fc1\.", ".local."),
    (r"\.fc2\.([01])", r".joint.\1"),
    (r"\.fc2\.3", ".output.0"),
    (r"\.fc2\.4", ".output.1"),
    (r"^fusion_net\.proj_(actor|lane)", r"fusion.\1_input"),
    (r"^fusion_net\.proj_rpe_scene", "fusion.pose_input"),
    (r"^fusion_net\.fuse_scene\.fusion", "fusion.layers"),
    (r"\.proj_memory\.", ".message."),
    (r"\.proj_edge\.", ".edge."),
    (r"\.norm_edge\.", ".edge_norm."),
    (r"\.multihead_attn\.", ".attention."),
    (r"\.norm2\.", ".attention_norm."),
    (r"\.linear1\.", ".expand."),
    (r"\.linear2\.", ".contract."),
    (r"\.norm3\.", ".output_norm."),
    (r"^pred_net\.multihead_proj", "decoder.modes"),
    (r"^pred_net\.cls\.6", "decoder.score"),
    (r"^pred_net\.cls", "decoder.score_hidden"),
    (r"^pred_net\.reg\.6", "decoder.points"),
    (r"^pred_net\.reg", "decoder.points_hidden"),
    # There, linear layers, norms and ReLUs are numbered through in one sequence.
    (r"(local|modes|hidden)\.([01])\.", r"\1.0.\2."),
    (r"(local|modes|hidden)\.3\.", r"\1.1.0."),
    (r"(local|modes|hidden)\.4\.", r"\1.1.1."),
    (r"\.0\.(weight|bias)$", r".linear.\1"),
    (r"\.1\.(weight|bias)$", r".norm.\1"),
)


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMINGS:
        name = re.sub(pattern, replacement, name)
    return name


def import_weights(file: Path, output: OutputForm | None) -> Forecasting:
    """The shapes tell the data set, and raw points from a curve. A curve is a Bézier unless `output` says otherwise."""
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
    own, names = task.net.state_dict(), {_renamed(name): name for name in weights}
    faults = [f"it lacks the weights of {name}" for name in own if name not in names]
    for name, theirs in names.items():
        if name not in own:
            faults.append(f"{theirs} is unknown")
        elif getattr(weights[theirs], "shape", None) != own[name].shape:
            faults.append(f"{theirs} should have the shape {tuple(own[name].shape)}")
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise samestep.InputError(f"{file} is not SIMPL as published: {'; '.join(faults[:3])}{more}.")
    task.net.load_state_dict({name: weights[theirs] for name, theirs in names.items()})
    return task
