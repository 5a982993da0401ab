"""The SageMaker example's line for each epoch, which its jobs' metric definitions look for in the log."""

import logging
from typing import Any

logger = logging.getLogger(__name__)


class EpochLines:
    """An observer. The training values are the means of those logged since the evaluation before."""

    def __init__(self) -> None:
        self._step = 0
        self._logged: list[tuple[int, dict[str, float]]] = []

    def __call__(self, told: dict[str, Any]) -> None:
        if told["event"] == "train":
            self._logged.append((told["step"] - self._step, told["values"]))
        if told["event"] in ("start", "train"):
            self._step = told["step"]
        elif told["event"] == "val":
            splits = {"train": self._logged, "valid": [(1, told["values"])]}
            parts = [
                f"{split}-{word}: {_mean(lines, key):.4f}"
                for split, lines in splits.items()
                for word, key in (("acc", "top1"), ("loss", "loss"))
                if lines
            ]
            logger.info("%s", "  ".join(parts))
            self._logged = []


def _mean(lines: list[tuple[int, dict[str, float]]], key: str) -> float:
    """Steps that were all skipped log no value."""
    known = [(steps, values[key]) for steps, values in lines if values.get(key) is not None]
    total = sum(steps for steps, _ in known)
    return sum(steps * value for steps, value in known) / total if total else float("nan")
