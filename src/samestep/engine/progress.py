"""All of a run's state that is not in the task or an optimiser."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from samestep.config.schema import EvalSettings

# The keys in a checkpoint. Stored runs have them, so a field that is renamed must keep its key.
_STORED = (
    "step", "samples_seen", "logged_step", "evaluated_step", "last_val", "best", "patience_mark",
    "evaluations_without_gain", "bad_samples", "skips_in_a_row", "skipped_updates", "unlogged_sums", "latest_values",
    "has_updated",
)  # fmt: skip


@dataclass
class Progress:
    step: int = 0
    samples_seen: int = 0
    logged_step: int = 0
    """The step of the last train line."""
    evaluated_step: int = -1
    last_val: dict[str, Any] = field(default_factory=dict)
    best: dict[str, Any] | None = None
    """Its step, monitor and value."""
    patience_mark: float | None = None
    """The score that must be beaten by `min_delta`."""
    evaluations_without_gain: int = 0
    bad_samples: dict[str, list[int]] = field(default_factory=dict)
    skips_in_a_row: dict[str, int] = field(default_factory=dict)
    skipped_updates: int = 0
    has_updated: bool = False
    unlogged_sums: dict[int, dict[str, list[float]]] = field(default_factory=dict)
    """For each position in the batch, each value's weighted sum and its weight. A process holds its own positions."""
    latest_values: dict[str, float] = field(default_factory=dict)
    """Logged as they last stood: the rates and loss scales."""

    def state_dict(self, unlogged_sums: dict[int, Any]) -> dict[str, Any]:
        """With the `unlogged_sums` of all processes."""
        return {key: unlogged_sums if key == "unlogged_sums" else getattr(self, key) for key in _STORED}

    @classmethod
    def from_state_dict(cls, stored: dict[str, Any], keeps: Callable[[int], bool]) -> "Progress":
        """`keeps` says which positions' sums are this process's."""
        own_sums = {position: sums for position, sums in stored["unlogged_sums"].items() if keeps(position)}
        fields: dict[str, Any] = {key: stored[key] for key in _STORED if key in stored} | {"unlogged_sums": own_sums}
        if "has_updated" not in stored:  # format 1 counted only the skipped ones
            fields["has_updated"] = stored["step"] > stored["skipped_updates"]
        return cls(**fields)

    def is_over(self, total_steps: int, settings: EvalSettings) -> bool:
        return self.step >= total_steps or self.early_end(settings) is not None

    def note_evaluation(self, values: dict[str, Any], settings: EvalSettings) -> bool:
        """Returns whether this is the best so far."""
        self.evaluated_step, self.last_val = self.step, values
        if (score := values.get(settings.monitored)) is None:
            return False
        sign = -1 if settings.lower_is_better else 1
        is_number = math.isfinite(score)
        if is_number and (self.patience_mark is None or sign * (score - self.patience_mark) > settings.min_delta):
            self.patience_mark, self.evaluations_without_gain = score, 0
        else:
            self.evaluations_without_gain += 1
        is_best = is_number and (self.best is None or sign * (score - self.best["value"]) > 0)
        if is_best:
            self.best = {"step": self.step, "monitor": settings.monitored, "value": score}
        return is_best

    def forget_best(self) -> None:
        self.best, self.patience_mark, self.evaluations_without_gain = None, None, 0

    def early_end(self, settings: EvalSettings) -> str | None:
        """Why the run is over before its last step, if it is."""
        if settings.target is not None and self.best is not None:
            margin = self.best["value"] - settings.target
            if (-margin if settings.lower_is_better else margin) >= 0:
                return f"{settings.monitored} reached its target of {settings.target:g}"
        if settings.patience is not None and self.evaluations_without_gain >= settings.patience:
            return f"early stopping, as {settings.monitored} has not improved in {settings.patience} evaluation(s)"
        return None
