"""DL-Art-School's optimisers and its schedule."""

from itertools import accumulate
from typing import Any

from samestep.compat.dlas_file import NEEDED, Section

_OPTIMIZERS = {"adamw": "adamw", "adamw_zero": "adamw", "adam": "adam", "sgd": "sgd", "lars": "lars", "lamb": "lamb"}
_OPTIMIZERS["mu_adamw"] = "mu_adamw"
_DEFAULT_DECAYS = {"adamw": 0, "mu_adamw": 0, "adamw_zero": 0.01, "lamb": 0.01}
_SCHEMES = ("MultiStepLR", "CosineAnnealingLR_Restart", "ProgressiveMultiStepLR")
_PARAMETERS = ("lr", "beta1", "beta2", "weight_decay", "momentum", "lars_coefficient")


def read_optimizer(step: Section, train: Section) -> dict[str, Any]:
    given = step.section("optimizer_params")
    if "lr" in step and "lr" not in given:
        step.warn("lr", "stands outside optimizer_params, so the script never trained this step. Here it is trained.")
        given = step
    else:
        step.without_effect(*_PARAMETERS, why="the script reads optimizer_params alone.")
    step.only("optimizer", _OPTIMIZERS)
    name = _OPTIMIZERS.get(step.get("optimizer", str, "adamw"), "adamw")
    optimizer = {"name": name, "lr": given.get("lr", float, NEEDED, least=0), "decay_norms_and_biases": name == "sgd"}
    if (kind := step.get("optimizer", str, "adamw")) in _DEFAULT_DECAYS:
        optimizer |= step.form(weight_decay=_DEFAULT_DECAYS[kind])
    if tagged := given.section("param_groups"):
        optimizer["groups"] = {tag: group.get("lr", float, NEEDED, least=0) for tag, group in tagged.sections()}
    optimizer |= given.renamed(weight_decay="weight_decay") | step.renamed(clip_norm="clip_grad_eps")
    if name in ("sgd", "lars"):
        optimizer |= given.renamed(momentum="momentum")
        given.without_effect("beta1", "beta2", why=f"{name} has no such setting.")
    else:
        optimizer["betas"] = [given.get("beta1", float, 0.9), given.get("beta2", float, 0.999)]
        given.without_effect("momentum", why=f"{name} has no such setting.")
    if name == "lars":
        optimizer["args"] = given.renamed(trust="lars_coefficient")
    else:
        given.without_effect("lars_coefficient", why=f"{name} has no such setting.")
    if growth := train.section("batch_size_optimizer"):
        growth.only("type", ["gradient_direction"])
        growth.only("recalculate_directions_steps", [1])
        limits = growth.renamed(max_batches="max_full_batches", tensors="poll_parameters")
        optimizer["adaptive_accumulation"] = limits or True
    return optimizer


def as_function(optimizer: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The same as an entry of `options.dlas.optimizers`, and what is left for the settings."""
    entry: dict[str, Any] = {"momentum": 0.9, "weight_decay": 1e-6} if optimizer["name"] == "lars" else {}
    entry |= {key: value for key, value in optimizer.items() if key != "decay_norms_and_biases"}
    entry |= entry.pop("args", {})
    return entry, {key: entry.pop(key) for key in ("adaptive_accumulation",) if key in entry}


def is_plain_schedule(train: Section) -> bool:
    """Whether the setting `schedule` states it exactly."""
    is_multistep = train.get("default_lr_scheme", str, _SCHEMES[0]) == _SCHEMES[0]
    warms_up = max(train.get("warmup_iter", int, 0), train.get("warmup_steps", int, 0)) > 0
    return is_multistep and not (warms_up or train.get("restarts") or train.get("force_lr"))


def read_schedule_function(train: Section, lr: float) -> dict[str, Any]:
    """An entry of `options.dlas.schedules`."""
    train.only("default_lr_scheme", _SCHEMES)
    restarts, weights = train.numbers("restarts", int), train.numbers("restart_weights", float)
    if len(restarts) != len(weights):
        train.problem("restart_weights", "there must be one for each of 'restarts'.")
    entry: dict[str, Any] = {"lr": lr, "restarts": restarts, "restart_weights": weights}
    entry["warmup_iter"] = max(train.get("warmup_iter", int, 0), 0)
    if (scheme := train.get("default_lr_scheme")) == "CosineAnnealingLR_Restart":
        why = "the cosine scheme does not read it."
        train.without_effect("gen_lr_steps", "lr_gamma", "force_lr", "warmup_steps", why=why)
        if not (periods := train.numbers("T_period", int, NEEDED)) or 0 in periods:
            train.problem("T_period", "expected a list of lengths above 0.")
        if restarts != sorted(restarts):
            train.problem("restarts", "they must rise.")
        floor = train.get("eta_min", float, 0, least=0)
        return entry | {"periods": periods, "min_lr": floor, "delay": max(train.get("warmup", int, 0), 0)}
    train.without_effect("T_period", "eta_min", "warmup", why="only the cosine scheme reads it.")
    entry |= {"milestones": train.numbers("gen_lr_steps", int), "gamma": train.get("lr_gamma", float, 0.1, least=0)}
    if scheme == "ProgressiveMultiStepLR":
        train.without_effect("restarts", "force_lr", "warmup_steps", why="the progressive scheme does not read it.")
        if not (starts := train.numbers("progressive_starts", int, NEEDED)) or not entry["gamma"]:
            train.problem("progressive_starts", "it needs a start for each group, and an lr_gamma above 0.")
        return entry | {"group_starts": starts}
    entry["warmup_steps"] = max(train.get("warmup_steps", int, 0), 0)
    if train.get("force_lr") is True:
        train.warn("force_lr", "is a rate, and no switch. The optimiser's own is taken.")
        return entry | {"force_lr": lr}
    return entry | ({"force_lr": train.get("force_lr", float, least=0)} if train.get("force_lr") else {})


def read_schedule(train: Section, lr: float) -> dict[str, Any]:
    """As the setting `schedule`. Unless it is plain, that only comes near the script's rates."""
    train.only("default_lr_scheme", _SCHEMES[:2])
    restarts, weights = train.numbers("restarts", int), train.numbers("restart_weights", float)
    if len(restarts) != len(weights):
        train.problem("restart_weights", "there must be one for each of 'restarts'.")
    warmup = max(train.get("warmup_iter", int, 0), train.get("warmup_steps", int, 0), 0)
    start = {"warmup": warmup} if warmup else {}
    if train.get("default_lr_scheme") == "CosineAnnealingLR_Restart":
        train.without_effect("gen_lr_steps", "lr_gamma", "force_lr", why="the cosine scheme does not read it.")
        return _cosine(train, restarts, weights, lr) | start
    train.without_effect("T_period", "eta_min", "warmup", why="only the cosine scheme reads it.")
    milestones, gamma = train.numbers("gen_lr_steps", int), train.get("lr_gamma", float, 0.1, least=0)
    if train.get("force_lr") or not (milestones or restarts):
        return {"name": "constant", **start}
    if not restarts:
        return {"name": "multistep", "milestones": milestones, "gamma": gamma, **start}
    points, share, peaks = [[0, 1.0]], 1.0, dict(zip(restarts, weights, strict=False))
    for step in sorted({*milestones, *restarts}):
        points.append([step, share])
        points.append([step, share := peaks.get(step, share * gamma ** milestones.count(step))])
    return {"name": "piecewise", "points": points, **start}


def _cosine(train: Section, restarts: list[int], weights: list[float], lr: float) -> dict[str, Any]:
    periods = train.numbers("T_period", int, NEEDED)[: len(restarts) + 1]
    if restarts != list(accumulate(periods))[: len(restarts)]:
        train.problem("restarts", "a restart in the middle of a cosine has no counterpart. Make them sums of T_period.")
    schedule = {"name": "cosine", "period": periods, "min_lr": train.get("eta_min", float, 0, least=0)}
    schedule |= {"restart_weights": weights} if weights else {}
    if (held := train.get("warmup", int, 0)) > 0:  # the script's "warm-up" holds the full rate before the cosine
        if max(train.get("warmup_iter", int, 0), train.get("warmup_steps", int, 0)) > 0:
            train.problem("warmup", "it has no counterpart beside a linear warm-up. Keep one of them.")
        schedule |= {"warmup": held, "warmup_start_lr": lr}
    return schedule
