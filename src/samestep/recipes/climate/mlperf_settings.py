"""A run's settings in MLPerf's terms."""

import math
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

TARGET_IOU = 0.82
_OPTIMIZERS = {"adam": "Adam", "adamw": "AdamW", "lamb": "LAMB"}
_SCHEDULES = ("multistep", "cosine_annealing")


class Submission(BaseModel):
    """What only the user knows."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    organization: Annotated[str, Field(min_length=1)] = "unspecified"
    platform: Annotated[str, Field(min_length=1)] = "unspecified"
    division: Literal["closed", "open"] = "open"
    status: Literal["cloud", "onprem", "preview", "research"] = "research"
    cache_cleared: bool = False
    """Whether the job script emptied the file caches. samestep does not."""
    copy_path: Path | None = None
    """A second place for the log, which each start writes anew."""


def target_iou(config: dict[str, Any]) -> float:
    settings = config["eval"]
    return settings.get("target", TARGET_IOU) if settings.get("monitor") == "iou" else TARGET_IOU


def describe_settings(start: dict[str, Any]) -> dict[str, Any]:
    """The hyperparameter records, from the observer's start event."""
    config, processes = start["config"], start["processes"]
    micro_batches = math.ceil(config["batch_size"] / config["micro_batch_size"])
    group_size = config.get("shared_batch_norm", {}).get("group_size", 1)
    return {
        "seed": config["seed"],
        "number_of_ranks": processes,
        "number_of_nodes": math.ceil(processes / start["local_processes"]),
        "accelerators_per_node": 0 if start["device"] == "cpu" else start["local_processes"],
        "global_batch_size": config["batch_size"],
        "gradient_accumulation_frequency": math.ceil(micro_batches / processes),
        "batchnorm_group_size": processes if group_size == "all" else group_size,
        **_describe_optimizer(_section(config, "optimizer")),
        **_describe_schedule(start),
    }


def _section(config: dict[str, Any], name: str) -> dict[str, Any]:
    """The task's one phase may have its own."""
    return config.get("phases", {}).get("main", {}).get(name) or config[name]


def _describe_optimizer(optimizer: dict[str, Any]) -> dict[str, Any]:
    records = {"opt_name": _OPTIMIZERS.get(optimizer["name"], optimizer["name"])}
    records |= {f"opt_{key}": optimizer[key] for key in ("betas", "eps", "weight_decay") if key in optimizer}
    if optimizer["name"] == "lamb":
        limit = optimizer["args"].get("max_grad_norm", 1.0)
        records |= {"opt_bias_correction": True, "opt_grad_averaging": True, "opt_max_grad_norm": limit}
    return records


def _steps(length: str, start: dict[str, Any]) -> int:
    """A length as the resolved config spells it: `3 steps`, `1 epoch`, `512 samples` or `5%`."""
    amount, unit = length.replace("%", " percent").split()
    steps_per_unit = {
        "step": Fraction(1),
        "epoch": Fraction(start["steps_per_epoch"]),
        "sample": Fraction(1, start["config"]["batch_size"]),
        "percent": Fraction(start["total_steps"], 100),
    }
    return math.ceil(Fraction(amount) * steps_per_unit[unit.removesuffix("s")])


def _describe_schedule(start: dict[str, Any]) -> dict[str, Any]:
    """MLPerf warms up from 0 to `opt_lr`, or from `opt_lr` to a factor above 1 times that."""
    schedule, peak = _section(start["config"], "schedule"), _section(start["config"], "optimizer")["lr"]
    warmup = _steps(schedule["warmup"], start)
    base = schedule["warmup_start_lr"] if warmup else 0
    records = {
        "opt_lr": base or peak,
        "scheduler_lr_warmup_steps": warmup,
        "scheduler_lr_warmup_factor": peak / base if base else 1.0,
    }
    has_mlperf_warmup = not base or (base < peak and schedule["warmup_shape"] == "linear")
    decay = _describe_decay(schedule, warmup, start) if has_mlperf_warmup else None
    return records | (decay or {"scheduler_type": f"samestep_{schedule['name']}", "scheduler_settings": schedule})


def _describe_decay(schedule: dict[str, Any], warmup: int, start: dict[str, Any]) -> dict[str, Any] | None:
    """None if neither of MLPerf's schedules gives the same rates."""
    is_mlperf = schedule.get("convention") == "mlperf"
    if schedule["name"] in ("constant", "multistep"):
        milestones = [_steps(milestone, start) for milestone in schedule.get("milestones", ())]
        if not is_mlperf:
            milestones = [step - warmup if warmup else step + 1 for step in milestones]
        if is_mlperf or all(milestone > 0 for milestone in milestones):
            decay = schedule.get("gamma", 1.0)
            return {"scheduler_type": "multistep", "scheduler_milestones": milestones, "scheduler_decay_rate": decay}
    elif schedule["name"] == "cosine" and (is_mlperf or not (warmup or "period" in schedule)):
        length = _steps(schedule["period"][0], start) if "period" in schedule else max(start["total_steps"] - warmup, 1)
        return {
            "scheduler_type": "cosine_annealing",
            "scheduler_t_max": length,
            "scheduler_eta_min": schedule["min_lr"],
        }
    return None


def closed_division_faults(records: dict[str, Any], config: dict[str, Any]) -> list[str]:
    """What would waste a long run: said at its start, though the checker has the last word."""
    optimizer = _section(config, "optimizer")
    is_plain = optimizer["decay_norms_and_biases"] and not optimizer["groups"] and "clip_norm" not in optimizer
    rules = {
        "a seed above 0": records["seed"] > 0,
        "Adam, AdamW or LAMB": records["opt_name"] in _OPTIMIZERS.values(),
        "optimizer.eps=1e-6": math.isclose(records.get("opt_eps", 0), 1e-6),
        "one parameter group, and no other clipping": is_plain and records.get("opt_max_grad_norm", 1) == 1,
        "a multistep or cosine schedule in MLPerf's convention": records["scheduler_type"] in _SCHEDULES,
        f"eval.target={TARGET_IOU}": target_iou(config) >= TARGET_IOU,
        "the published network": records["published_network"],
        "121,266 training and 15,158 validation samples": (
            (records["train_samples"], records["eval_samples"]) == (121_266, 15_158)
        ),
    }
    return [rule for rule, is_met in rules.items() if not is_met]
