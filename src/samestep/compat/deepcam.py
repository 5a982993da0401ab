"""The command line of MLPerf HPC's DeepCAM reference."""

import math
from argparse import Namespace
from typing import Any

from samestep.compat.translation import Flags, Translation, start_from
from samestep.compat.values import amount, count, place, positive_count

_WIREUP_METHODS = ("dummy", "nccl-openmpi", "nccl-slurm", "nccl-slurm-pmi", "mpi")
_SCHEDULE_KEYS = {"multistep": ("milestones", "decay_rate"), "cosine_annealing": ("t_max", "eta_min")}
_SCHEDULE_FORMS = (
    'Give type=multistep,milestones="800 1200",decay_rate=0.1 or type=cosine_annealing,t_max=9000,eta_min=0'
)


def _flags() -> Flags:
    flags = Flags("deepcam", "Train MLPerf HPC's DeepCAM with the flags of its reference script.")
    add = flags.add_argument
    add("--wireup_method", choices=_WIREUP_METHODS, help="The launcher is detected. dummy insists on one process")
    add("--batchnorm_group_size", type=positive_count, default=1, help="Processes that share batch statistics")
    add("--data_dir_prefix", type=place, default="/", help="The folder of train/, validation/ and stats.h5")
    add("--channels", type=int, nargs="+", help="Input channels, from 0 to 15")
    add("--output_dir", type=place, help="The run folder is OUTPUT_DIR/RUN_TAG")
    add("--run_tag", help="The MLPerf log is also written to OUTPUT_DIR/logs/RUN_TAG.log")
    add("--checkpoint", type=place, help="The script's checkpoint to go on from, or weights to start from")
    add("--save_frequency", type=int, default=0, help="Epochs between checkpoints that are kept for good")
    add("--local_batch_size", type=positive_count, default=1, help="Samples in a micro-batch")
    add("--gradient_accumulation_frequency", type=positive_count, default=1, help="Micro-batches in a step")
    add("--max_inter_threads", type=count, default=1, help="Loader processes, at most the local batch size")
    add("--max_epochs", type=positive_count, default=30)
    add("--target_iou", type=amount, default=0.82)
    add("--seed", type=count, default=333)
    add("--optimizer", choices=("Adam", "AdamW", "LAMB"), default="Adam")
    add("--start_lr", type=amount, default=1e-3)
    add("--optimizer_betas", type=amount, nargs=2, default=[0.9, 0.999])
    add("--adam_eps", type=amount, default=1e-6, help="Its launch scripts pass this")
    add("--weight_decay", type=amount, default=1e-6)
    add("--lr_schedule", help=_SCHEDULE_FORMS)
    add("--lr_warmup_steps", type=count, default=0)
    add("--lr_warmup_factor", type=amount, default=1.0, help="Above 1, warm up from START_LR to this multiple of it")
    add("--logging_frequency", type=int, default=0, help="Micro-batches between train lines; by default, an epoch")
    flags.without_effect("--model_prefix", why="the files in a run folder have fixed names.")
    flags.without_effect("--wandb_certdir", why="the script never read it.")
    flags.without_effect("--resume_logging", nargs=0, why="the script never read it.")
    return flags


def translate(arguments: list[str], processes: int) -> Translation:
    flags = _flags()
    given = flags.read(arguments)
    _check(given, processes, flags)
    accumulation, schedule = given.gradient_accumulation_frequency, _schedule(given, flags)
    config: dict[str, Any] = {
        "recipe": "climate",
        "options": {"data": given.data_dir_prefix},
        "seed": given.seed,
        "epochs": given.max_epochs,
        "batch_size": given.local_batch_size * accumulation * processes,
        "micro_batch_size": given.local_batch_size,
        "workers": min(given.max_inter_threads, given.local_batch_size),
        "optimizer": {
            "name": given.optimizer.lower(),
            "lr": given.start_lr * (given.lr_warmup_factor if "warmup" in schedule else 1),
            "betas": given.optimizer_betas,
            "eps": given.adam_eps,
            "weight_decay": given.weight_decay,
        },
        "schedule": schedule,
        "eval": {"every": "1 epoch", "monitor": "iou", "mode": "max", "target": given.target_iou, "batch_size": 1},
        "log": {"every": math.ceil(max(given.logging_frequency, 0) / accumulation) or "1 epoch"},
    }
    if given.channels is not None:
        config["options"]["channels"] = given.channels
    if given.batchnorm_group_size > 1:
        config["shared_batch_norm"] = given.batchnorm_group_size
    if given.save_frequency > 0:
        config["checkpoint"] = {"keep_every": f"{given.save_frequency} epochs"}
    if given.checkpoint is not None:
        start_from(config, given.checkpoint, "optimizer", flags)
    if "resume_from" in config["options"] and accumulation > 1:
        config["options"]["resume_accumulation"] = accumulation
    if not given.run_tag:
        return Translation(config, given.output_dir, flags.warnings)
    if "://" not in given.output_dir:
        config["options"]["mlperf"] = {"copy_path": f"{given.output_dir}/logs/{given.run_tag}.log"}
    return Translation(config, f"{given.output_dir}/{given.run_tag}", flags.warnings)


def _check(given: Namespace, processes: int, flags: Flags) -> None:
    if given.lr_warmup_factor < 1:
        flags.error(f"--lr_warmup_factor must be at least 1, not {given.lr_warmup_factor}.")
    if processes % given.batchnorm_group_size:
        flags.error(f"--batchnorm_group_size {given.batchnorm_group_size} must divide the {processes} process(es).")
    if given.run_tag and given.output_dir is None:
        flags.error("--run_tag needs --output_dir.")
    if given.wireup_method == "dummy" and processes > 1:
        flags.error(f"--wireup_method dummy is for one process, and there are {processes}. Leave it out.")
    if given.wireup_method not in (None, "dummy"):
        flags.warn("--wireup_method has no effect: samestep detects mpirun, srun and torchrun by itself.")


def _schedule(given: Namespace, flags: Flags) -> dict[str, Any]:
    steps, factor = given.lr_warmup_steps, given.lr_warmup_factor
    if steps and not given.lr_schedule:
        flags.warn("--lr_warmup_steps has no effect: the script warms up only if there is an --lr_schedule.")
    if factor != 1 and not (steps and given.lr_schedule):
        flags.warn("--lr_warmup_factor has no effect: there is no warm-up.")
    if not given.lr_schedule:
        return {"name": "constant"}
    schedule = {**_decay(given.lr_schedule, flags), "convention": "mlperf"}
    if steps:
        schedule |= {"warmup": steps, "warmup_start_lr": given.start_lr if factor > 1 else 0}
    return schedule


def _decay(text: str, flags: Flags) -> dict[str, Any]:
    # Job scripts pass the quotes on when they keep the schedule in a variable.
    pairs = {key.strip(): value.strip(" \"'") for key, _, value in (pair.partition("=") for pair in text.split(","))}
    kind = pairs.pop("type", "")
    try:
        if set(pairs) - set(_SCHEDULE_KEYS[kind]):
            raise KeyError(kind)
        if kind == "cosine_annealing":
            return {"name": "cosine", "period": int(pairs["t_max"]), "min_lr": float(pairs.get("eta_min", 0))}
        milestones = [int(milestone) for milestone in pairs["milestones"].split()]
        return {"name": "multistep", "milestones": milestones, "gamma": float(pairs["decay_rate"])}
    except (KeyError, ValueError):
        flags.error(f"--lr_schedule '{text}' cannot be read. {_SCHEDULE_FORMS}.")
