"""SIMPL's settings module. It is Python, but only fills dicts, so it is read and never run."""

import ast
import re
from pathlib import Path
from typing import Any

from samestep.errors import InputError, suggest

_SHIPPED_NAME = re.compile(r"(config\.)?simpl(_av[12])?_cfg")

# What the recipe cannot change.
_FIXED = {
    "network": "simpl.simpl:Simpl", "init_weights": False, "g_num_modes": 6, "d_actor": 128, "d_lane": 128,
    "d_rpe_in": 5, "d_rpe": 128, "d_embed": 128, "n_scene_head": 8, "update_edge": True,
    "cls_coef": 0.1, "reg_coef": 0.9, "mgn": 0.2, "cls_th": 2.0, "cls_ignore": 0.2,
    "evaluator": "utils.evaluator:TrajPredictionEvaluator", "miss_thres": 2.0,
}  # fmt: skip
_FIXED_BY_VERSION = {
    "av1": {
        "dataset": "simpl.av1_dataset:ArgoDataset", "loss_fn": "simpl.av1_loss_fn:LossFunc", "yaw_loss": False,
        "g_obs_len": 20, "g_pred_len": 30, "in_actor": 3, "n_fpn_scale": 3, "in_lane": 10, "param_order": 5,
    },
    "av2": {
        "dataset": "simpl.av2_dataset:AV2Dataset", "loss_fn": "simpl.av2_loss_fn:LossFunc",
        "g_obs_len": 50, "g_pred_len": 60, "in_actor": 14, "n_fpn_scale": 4, "in_lane": 16, "param_order": 7,
    },
}  # fmt: skip
# What it can, as published.
_SHIPPED = {
    "n_scene_layer": 4, "dropout": 0.1, "opt": "adam", "weight_decay": 0.0, "lr_scale_func": "none",
    "scheduler": "polyline", "milestones": [0, 5, 35, 40], "values": [1e-4, 1e-3, 1e-3, 1e-4],
    "init_lr": 1e-3, "T_max": 50, "eta_min": 1e-5, "T_warmup": 5, "step_size": 40, "gamma": 0.1,
}  # fmt: skip
_SHIPPED_BY_VERSION: dict[str, dict[str, Any]] = {
    "av1": {"param_out": "none"},
    "av2": {"param_out": "bezier", "yaw_loss": True},
}
_CHOICES = {
    "data_ver": tuple(_FIXED_BY_VERSION),
    "param_out": ("none", "bezier", "monomial"),
    "opt": ("sgd", "adam", "adamw"),
    "lr_scale_func": ("none", "sqrt", "linear"),
    "scheduler": ("polyline", "cosine", "cosine_warmup", "step", "none"),
}


def find_module(name: str) -> Path | None:
    """As the script would import it from the working folder. None for a shipped one that is not there."""
    file = Path(name if name.endswith(".py") else f"{name.replace('.', '/')}.py")
    if not file.is_file() and not _SHIPPED_NAME.fullmatch(name):
        raise InputError(
            f"--adv_cfg_path: there is no file {file.absolute()}. "
            "For the published settings, give config.simpl_cfg (Argoverse 1) or config.simpl_av2_cfg."
        )
    return file if file.is_file() else None


def shipped_settings(name: str) -> dict[str, Any]:
    return _published("av2" if "av2" in name else "av1")


def _published(version: str) -> dict[str, Any]:
    return {"data_ver": version, **_SHIPPED, **_SHIPPED_BY_VERSION[version]}


def read_settings(file: Path) -> dict[str, Any]:
    """All its dicts as one, over the published values."""
    found: dict[str, Any] = {}
    try:
        _collect(ast.parse(file.read_bytes()).body, found, file)
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"Cannot read {file}: {error}.") from None
    for key, choices in _CHOICES.items():
        if (key in found or key == "data_ver") and found.get(key) not in choices:
            raise InputError(f"{file}: {key} must be one of {', '.join(choices)}, not {found.get(key)!r}.")
    fixed, free = _FIXED | _FIXED_BY_VERSION[found["data_ver"]], _published(found["data_ver"])
    for key, value in found.items():
        if key not in fixed | free:
            raise InputError(f"{file}: SIMPL has no setting '{key}'. {suggest(key, fixed | free)}")
        if key in fixed and value != fixed[key]:
            raise InputError(f"{file}: {key} = {value!r} is not supported: samestep's SIMPL has {fixed[key]!r}.")
        if key in free and _kind(value) != _kind(free[key]):
            raise InputError(f"{file}: {key} = {value!r} must be of the same kind as {free[key]!r}.")
    return free | found


def _kind(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return frozenset(map(_kind, value))
    return float if type(value) is int else type(value)


def _collect(statements: list[ast.stmt], found: dict[str, Any], file: Path) -> None:
    for statement in statements:
        match statement:
            case ast.ClassDef(body=body) | ast.FunctionDef(body=body):
                _collect(body, found, file)
            case ast.Assign([ast.Subscript(slice=ast.Constant(str(key)))], value):
                found[key] = _literal(value, file)
            case ast.If(ast.Compare(ast.Subscript(slice=ast.Constant(str(key))), [ast.Eq()], [value]), then, otherwise):
                _collect(then if found.get(key) == _literal(value, file) else otherwise, found, file)
            case (
                ast.Import()
                | ast.ImportFrom()
                | ast.Pass()
                | ast.Return(ast.Name())
                | ast.Assign(value=ast.Call(ast.Name("dict"), [], []) | ast.Dict([], []))
                | ast.Expr(ast.Constant() | ast.Call(ast.Attribute(attr="update"), [ast.Attribute(attr="g_cfg")], []))
            ):
                pass
            case _:
                raise _not_plain(statement, file)


def _literal(node: ast.expr, file: Path) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        raise _not_plain(node, file) from None


def _not_plain(node: ast.stmt | ast.expr, file: Path) -> InputError:
    return InputError(
        f"{file}, line {node.lineno}: samestep reads this file without running it, and cannot follow this line. "
        "Write each setting as a plain value: opt_cfg['init_lr'] = 1e-3."
    )
