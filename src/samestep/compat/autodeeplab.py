"""The two retraining scripts of NoamRosenberg/autodeeplab. docs/compat/autodeeplab.md has the differences."""

import math
import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from samestep.compat.translation import Flags, Translation, start_from
from samestep.compat.values import amount, boolean, count, place, positive_count
from samestep.config.draft import read_source

_CRITERIA = {"ohem": "ohem", "crossentropy": "cross_entropy"}
_SINGLE_OPTIMIZER = {"lr": 0.05, "weight_decay": 1e-4}  # the preset has the distributed script's
_SINGLE_EPOCHS, _DISTRIBUTED_EPOCHS = 4000, 8000
_MOST_DECAYS = 12
# The distributed script has these fixed in its code.
_FIXED = (
    "--epochs", "--base_lr", "--warmup_start_lr", "--warmup-iters", "--mode", "--lr-step", "--min-lr", "--criterion",
    "--freeze_bn",
)  # fmt: skip


def script_flags() -> Flags:
    flags = Flags("autodeeplab", "Retrain an Auto-DeepLab, with the flags of NoamRosenberg/autodeeplab.")
    add = flags.add_argument
    add("--data", type=place, metavar="DIR", help="The data set's folder, which upstream takes from mypath.py.")
    add("--dataset", choices=("cityscapes", "pascal", "coco", "kd"), default="cityscapes")
    add("--batch_size", type=positive_count, default=14, help="For each process.")
    add("--crop_size", type=positive_count, default=769)
    add("--workers", type=count)
    add("--resume", type=place, metavar="PATH", help="A checkpoint of upstream's, or a run folder of samestep's.")
    add("--filter_multiplier", type=positive_count, default=32)
    add("--block_multiplier", type=positive_count, default=5)
    add("--initial-fm", type=positive_count, default=128)
    add("--use-ABN", type=boolean, nargs="?", const=True, default=True)
    add("--affine", type=boolean, nargs="?", const=True, default=False)
    add("--net_arch", type=place)
    add("--cell_arch", type=place)
    add("--dist", type=boolean, nargs="?", const=True, help="True stands for the distributed script.")
    add("--autodeeplab", choices=("train", "search"), default="train")
    add("--local_rank", "--local-rank", type=int)
    add("--train_mode", choices=("iter", "epoch"))
    add("--epochs", type=positive_count)
    add("--base_lr", type=amount)
    add("--warmup_start_lr", type=amount)
    add("--warmup-iters", type=count)
    add("--mode", choices=("poly", "cos", "step"))
    add("--lr-step", type=amount, metavar="EPOCHS")
    add("--min-lr", type=amount)
    add("--criterion", type=str.lower, choices=_CRITERIA)
    add("--freeze_bn", action="store_const", const=True)
    add("--exp", default="bnlr7e-3", help="Without --out, the run folder is runs/BACKBONE_DATASET_EXP.")
    add("--backbone", choices=("autodeeplab",), default="autodeeplab")
    add("--gpu", help="As upstream, its length divides OHEM's least number of pixels. It chooses no device.")
    add("--seed", type=count)
    unread = "neither script read it"
    for switch in ("--train", "--scratch", "--weight_std", "--beta"):
        flags.without_effect(switch, why=unread, nargs=0)
    for name in ("--port", "--resize", "--groups"):
        flags.without_effect(name, why=unread)
    flags.without_effect("--max-iteration", why=f"{unread}; --set steps=N gives the length in steps")
    flags.without_effect("--last_mult", why=f"{unread}; optimizer.groups gives layers their own rates")
    return flags


def translate(arguments: list[str], processes: int) -> Translation:
    flags = script_flags()
    given = flags.read(arguments)
    if given.autodeeplab == "search":
        flags.error("--autodeeplab search is not supported: search upstream, then give --net_arch and --cell_arch.")
    if given.dataset == "kd":
        flags.error("--dataset kd is not supported: its labels are not published. Convert it to plain folders.")
    config = read_source("segmentation").values
    config["options"] |= _options(given)
    config |= {"batch_size": given.batch_size * processes, "micro_batch_size": given.batch_size}
    is_distributed = processes > 1 or given.dist or given.train_mode or given.local_rank not in (None, -1)
    (_as_distributed if is_distributed else _as_single)(config, given, flags)
    if not (is_distributed and given.use_ABN) or given.freeze_bn:
        del config["shared_batch_norm"]
    if given.epochs:
        _set_epochs(config, given.epochs)
    if given.base_lr is not None:
        config["optimizer"]["lr"] = given.base_lr
    config["schedule"] = _schedule(config, given, flags)
    if given.workers is not None:
        config["workers"] = given.workers
    if given.seed is not None:
        config["seed"] = given.seed
        flags.warn("--seed had no effect upstream; here it seeds the run")
    return Translation(config, _run_folder(config, given, flags), flags.warnings)


def _options(given: Namespace) -> dict[str, Any]:
    options = {
        "data": given.data,
        "size": given.filter_multiplier,
        "block_multiplier": given.block_multiplier,
        "stem_width": given.initial_fm,
        "abn": given.use_ABN,
        "affine": given.affine,
        "network_path": given.net_arch,
        "genotype": given.cell_arch,
        "crop_size": given.crop_size,
        "criterion": _CRITERIA.get(given.criterion),
        "freeze_bn": given.freeze_bn,
        "aspp_bn_eps": 3e-4 if given.use_ABN else None,
    }
    if given.dataset != "cityscapes":  # as upstream's search reads them
        options |= {"base_size": given.crop_size, "blur": 0.5, "eval_crop": True}
    return {key: value for key, value in options.items() if value is not None}


def _set_epochs(config: dict[str, Any], epochs: int) -> None:
    config.pop("steps", None)
    config["epochs"] = epochs


def _as_single(config: dict[str, Any], given: Namespace, flags: Flags) -> None:
    _set_epochs(config, _SINGLE_EPOCHS)
    config["optimizer"] |= _SINGLE_OPTIMIZER
    if len(given.gpu or "") > 1:
        config["options"]["ohem_min_share"] = 1 / 16 / len(given.gpu)
        flags.warn(
            f"--gpu chooses no device (CUDA_VISIBLE_DEVICES and --nproc do). As upstream, its {len(given.gpu)} "
            "characters divide the least number of pixels that OHEM keeps"
        )
    elif given.gpu is not None:
        flags.warn("--gpu has no effect: CUDA_VISIBLE_DEVICES chooses the device")


def _as_distributed(config: dict[str, Any], given: Namespace, flags: Flags) -> None:
    if given.train_mode == "epoch":
        _set_epochs(config, _DISTRIBUTED_EPOCHS)
    if used := [flag for flag in _FIXED if getattr(given, flag[2:].replace("-", "_")) is not None]:
        flags.warn(f"The distributed script ignored {', '.join(used)}. Here each is applied")
    if given.gpu is not None:
        flags.warn("--gpu has no effect: CUDA_VISIBLE_DEVICES and --nproc choose the devices")
    if given.dist is False:
        flags.warn("--dist false has no effect: the processes always share out each batch")
    if given.local_rank is not None and str(given.local_rank) != os.environ.get("LOCAL_RANK"):
        flags.warn("--local_rank has no effect: the launcher gives each process its rank")


def _schedule(config: dict[str, Any], given: Namespace, flags: Flags) -> dict[str, Any]:
    schedule = config["schedule"]
    stated = {"warmup": given.warmup_iters, "warmup_start_lr": given.warmup_start_lr}
    schedule |= {key: value for key, value in stated.items() if value is not None}
    if given.mode in ("cos", "step"):
        del schedule["power"]
    if given.mode != "step":
        if given.lr_step is not None:
            flags.warn("--lr-step has no effect: it is for --mode step")
        floor = {"min_lr": given.min_lr} if given.min_lr else {}
        return schedule | floor | {"name": "cosine" if given.mode == "cos" else "polynomial"}
    if not given.lr_step:
        flags.error("--mode step needs --lr-step, the epochs between two cuts of the rate.")
    lr = config["optimizer"]["lr"]
    return schedule | {"name": "piecewise", "points": _stairs(given.lr_step, (given.min_lr or 0) / lr if lr else 0)}


def _stairs(epochs: float, floor: float) -> list[list[Any]]:
    """A tenth of the rate after every so many epochs. The multistep schedule has no floor."""
    points: list[list[Any]] = [[0, max(1, floor)]]
    while points[-1][1] > floor and (cuts := len(points) // 2 + 1) <= _MOST_DECAYS:
        position = f"{math.ceil(cuts * epochs)} epochs"
        points += [[position, points[-1][1]], [position, max(10**-cuts, floor)]]
    return points


def _run_folder(config: dict[str, Any], given: Namespace, flags: Flags) -> str:
    """Also puts an upstream file that `--resume` names into `config`."""
    if given.resume is not None:
        if "://" in given.resume or Path(given.resume, "config.yaml").is_file():
            return given.resume
        if Path(given.resume).is_dir():
            flags.error(f"--resume: {given.resume} is neither a run folder of samestep's nor a checkpoint.")
        start_from(config, given.resume, "optimizer", flags)
    return place(f"runs/{given.backbone}_{given.dataset}_{given.exp}")
