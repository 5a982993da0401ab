"""The command line of SIMPL's training and evaluation scripts."""

import math
from argparse import Namespace
from pathlib import Path
from typing import Any

from samestep.compat import simpl_settings
from samestep.compat.translation import Flags, Translation, start_from
from samestep.compat.values import count, place, positive_count

_METRICS = [f"{name}_{modes}" for name in ("minade", "minfde", "mr", "brier_fde") for modes in "1k"]
_OF_TRAINING = ("--train_epoches", "--val_interval", "--rank_metric", "--seed", "--logger_writer", "--no_pbar")


def _flags() -> Flags:
    flags = Flags("simpl", "Train SIMPL with the flags of its own script.")
    add = flags.add_argument
    add("--features_dir", type=place, required=True, help="The downloaded data set, with train/ and val/")
    add("--adv_cfg_path", required=True, help="The settings module: config.simpl_cfg, config.simpl_av2_cfg or yours")
    add("--mode", choices=("train", "val", "test"), help="val scores MODEL_PATH")
    add("--train_batch_size", type=positive_count, default=16, help="Scenes for each process")
    add("--val_batch_size", type=positive_count, default=16)
    add("--train_epoches", type=positive_count, default=10)
    add(
        "--val_interval", type=positive_count, default=5, help="Epochs between evaluations in the first half of the run"
    )
    add("--rank_metric", choices=_METRICS, default="brier_fde_k", help="Its lowest value picks the best weights")
    add("--data_aug", action="store_true", help="Mirror three scenes in ten")
    add("--seed", type=count, default=42)
    add("--resume", action="store_true", help="Go on from MODEL_PATH")
    add("--model_path", type=place, help="Without --resume or a flag of training, it is scored")
    add("--logger_writer", action="store_true", help="Log every step, also to TensorBoard")
    flags.without_effect("--no_pbar", nargs=0, why="there is a bar only if the output is a terminal.")
    flags.without_effect("--use_cuda", nargs=0, why="the script never read it. A GPU is used if there is one.")
    return flags


def translate(arguments: list[str], processes: int) -> Translation:
    flags = _flags()
    given = flags.read(arguments)
    only_evaluates = _only_evaluates(given, arguments, flags)
    if (file := simpl_settings.find_module(given.adv_cfg_path)) is None:
        flags.warn(f"{given.adv_cfg_path} is not in this folder, so its published settings are used.")
    settings = simpl_settings.read_settings(file) if file else simpl_settings.shipped_settings(given.adv_cfg_path)
    _check_data(Path(given.features_dir), settings["data_ver"], flags)
    scale = {"none": 1, "sqrt": math.sqrt(processes), "linear": processes}[settings["lr_scale_func"]]
    peak, schedule = _schedule(settings, given.train_epoches, scale, flags, warns=not only_evaluates)
    every_epoch = {"every": "1 epoch", "after": f"{given.train_epoches // 2 + 2} epochs"}
    config: dict[str, Any] = {
        "recipe": "forecasting",
        "options": {
            "data": given.features_dir,
            "output": "raw" if settings["param_out"] == "none" else settings["param_out"],
            "fusion_layers": settings["n_scene_layer"],
            "dropout": settings["dropout"],
            "yaw_loss": settings.get("yaw_loss", False),
            "mirror": 0.3 if given.data_aug else 0,
        },
        "seed": given.seed,
        "epochs": given.train_epoches,
        "batch_size": given.train_batch_size * processes,
        "micro_batch_size": given.train_batch_size,
        "optimizer": {"name": settings["opt"], "lr": peak * scale, "weight_decay": settings["weight_decay"]},
        "schedule": schedule,
        "eval": {
            "every": [{"every": f"{given.val_interval} epochs"}, every_epoch],
            "monitor": given.rank_metric,
            "mode": "min",
            "batch_size": given.val_batch_size,
        },
        "checkpoint": {"keep_every": f"{math.ceil(given.train_epoches / 5)} epochs"},
        "log": {"axis": "samples"},
    }
    if given.logger_writer:
        config["log"] |= {"every": 1, "tensorboard": True}
    if only_evaluates:
        config["init_from"] = {"path": given.model_path, "strict": True}
    elif given.resume:
        start_from(config, given.model_path, "opt_state", flags)
    name = file.stem if file else given.adv_cfg_path.removeprefix("config.")
    return Translation(config, place(f"saved_models/{name}"), flags.warnings, only_evaluates)


def _only_evaluates(given: Namespace, arguments: list[str], flags: Flags) -> bool:
    """The evaluation programs have no --resume, and none of the flags of training."""
    trains = given.mode == "train" or given.resume or any(word.startswith(_OF_TRAINING) for word in arguments)
    evaluates = given.mode == "val" or (given.model_path is not None and not trains)
    if given.mode == "test":
        flags.error("--mode test is not supported. Run: samestep predict RUN DATA/test submission=true --out DIR")
    if evaluates and given.model_path is None:
        flags.error("--mode val needs --model_path. For a run of samestep, there is also: samestep eval RUN")
    if given.resume and given.model_path is None:
        flags.error("--resume needs --model_path. To resume a run of samestep, repeat its command without either.")
    if given.model_path is not None and not (given.resume or evaluates):
        flags.warn("--model_path has no effect: in training, the script reads it only with --resume.")
    return evaluates


def _check_data(folder: Path, version: str, flags: Flags) -> None:
    """Whatever else is wrong with the folder, the recipe says."""
    train = folder / "train"
    if any(train.glob("*.pkl")):
        flags.error(
            f"--features_dir: {train} holds the script's pickles, and loading those could run any code. "
            "Give the downloaded data set itself: samestep preprocesses it as it reads."
        )
    other, pattern = ("2", "*/scenario_*.parquet") if version == "av1" else ("1", "*.csv")
    if any(train.glob(pattern)) or any((train / "data").glob(pattern)):
        flags.error(f"--adv_cfg_path is for Argoverse {version[-1]}, but {folder} holds Argoverse {other}.")


def _schedule(
    settings: dict[str, Any], epochs: int, scale: float, flags: Flags, *, warns: bool
) -> tuple[float, dict[str, Any]]:
    """The peak rate before scaling, and the schedule. As in the script, its epochs do not follow the run's length."""
    kind, peak = settings["scheduler"], settings["init_lr"]
    schedule: dict[str, Any] = {"name": "constant"}
    length = 0
    if kind == "polyline":
        milestones, values = settings["milestones"], settings["values"]
        if len(milestones) != len(values) or max(values) <= 0:
            flags.error("--adv_cfg_path: a polyline needs one value for each milestone, and one above zero.")
        peak, length = max(values), milestones[-1]
        points = [[f"{epoch} epochs", value / peak] for epoch, value in zip(milestones, values, strict=True)]
        schedule = {"name": "piecewise", "points": points}
    elif kind == "step":
        if not (isinstance(length := settings["step_size"], int) and length > 0):
            flags.error("--adv_cfg_path: step_size must be a whole number above zero.")
        milestones = [f"{epoch} epochs" for epoch in range(length, max(epochs, length + 1), length)]
        schedule = {"name": "multistep", "milestones": milestones, "gamma": settings["gamma"]}
    elif kind != "none":
        length, floor = settings["T_max"], settings["eta_min"]
        # MLPerf's convention holds the floor after the period, where the script's cosine would climb again.
        schedule = {"name": "cosine", "convention": "mlperf", "period": f"{length} epochs", "min_lr": floor * scale}
        if kind == "cosine_warmup":  # the script scales the floor only of the other cosine
            warmup = settings["T_warmup"]
            schedule |= {"period": f"{length - warmup} epochs", "min_lr": floor}
            schedule |= {"warmup": f"{warmup} epochs", "warmup_start_lr": floor}
    if warns and epochs < length:
        flags.warn(f"The run ends after epoch {epochs}, before its rate has come down at epoch {length}.")
    return peak, schedule
