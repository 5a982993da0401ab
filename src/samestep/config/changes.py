"""What differs between a stored run's settings and the present ones, and whether the run can simply go on."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from samestep.settings import flatten

# These do not alter the steps taken. The run's length is judged in steps, by the engine.
_HARMLESS = (
    "workers", "device", "bad_samples", "max_bad_share", "time_limit", "timeout", "init_from", "log", "checkpoint",
    "eval.every", "eval.batch_size", "eval.patience", "eval.min_delta", "eval.target", "epochs", "steps",
    "sharding", "sharding_units", "activation_checkpointing", "cache", "profile", "detect_anomaly", "serving",
    "eval.at_start", "sharding_group", "cudnn_benchmark",
)  # fmt: skip


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any
    alters_steps: bool = True

    def __str__(self) -> str:
        old, new = ("(not set)" if value is None else _short(value) for value in (self.old, self.new))
        return f"{self.key}: {old} -> {new}"


def _short(value: Any) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return text if len(text) <= 200 else text[:197] + "..."


def differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in {**old, **new}:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}" if key else str(name))
    elif old != new:
        yield key, old, new


def without_harmless(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flatten(config).items() if not _is_among(key, _HARMLESS)}


def _is_among(key: str, names: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{name}.") for name in names)


def compare_settings(old: dict[str, Any], new: dict[str, Any], harmless_options: Iterable[str] = ()) -> list[Change]:
    if "recipe" not in old or "recipe" not in new:
        # A job built in Python has no recipe to compare.
        old, new = ({k: v for k, v in side.items() if k not in ("recipe", "options")} for side in (old, new))
    harmless = [*_HARMLESS, *(f"options.{name}" for name in harmless_options)]
    schedules = [section.get("schedule", {}) for section in (new, *new.get("phases", {}).values())]
    if any(schedule.get("name") == "plateau" for schedule in schedules):  # the evaluations then set the rate
        harmless = [key for key in harmless if key not in ("eval.every", "eval.batch_size")]
    return [Change(key, a, b, _alters_steps(key, a, b, new, harmless)) for key, a, b in differences(old, new)]


def _alters_steps(key: str, old: Any, new: Any, config: dict[str, Any], harmless: list[str]) -> bool:
    if _is_among(key, harmless):
        return False
    if key in ("threads", "compile", "tf32", "ema.device"):  # these change the rounding, not the experiment
        return bool(config["bitwise"])
    return not is_relocation(key, old, new)


def is_relocation(key: str, old: Any, new: Any) -> bool:
    """Whether a setting only names another place for a file or folder."""
    if key == "recipe" and isinstance(old, str) and isinstance(new, str):
        (old_file, _, old_name), (new_file, _, new_name) = old.rpartition(":"), new.rpartition(":")
        return old_file.endswith(".py") and new_file.endswith(".py") and old_name == new_name
    if key.endswith(("optimizer.name", "optimizer.groups")):
        return bool(_without_folders(old) == _without_folders(new))
    return key.startswith(("options.", "init_from.path", "serving")) and _moved(old, new)


def _without_folders(value: Any) -> Any:
    """Of an optimiser's name, or of groups that have one."""
    if isinstance(value, list):
        return [group | {"name": _without_folders(group.get("name"))} for group in value]
    return value.rpartition("/")[2] if isinstance(value, str) else value


def _moved(old: Any, new: Any) -> bool:
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(a == b or _moved(a, b) for a, b in zip(old, new, strict=True))
    paths = isinstance(old, str) and isinstance(new, str) and "/" in old and "/" in new
    return paths and os.path.exists(new)  # noqa: PTH110 (never raises)
