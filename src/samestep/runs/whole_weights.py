"""A run's weights as a whole state dict, also where its files leave out the frozen base."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from samestep.checkpoint import base
from samestep.checkpoint.loading import rebuild_from
from samestep.checkpoint.settings import InitSettings
from samestep.checkpoint.weights import read_weights
from samestep.randomness import seed_generators
from samestep.runs.saved_run import SavedRun
from samestep.task import Job


def initialize(job: Job, run: SavedRun) -> None:
    """As the run's first start did."""
    if job.initialize is not None:
        seed_generators(run.config.get("seed", 0), "initialize")
        job.initialize()


def whole_weights(file: Path, run: SavedRun, build: Callable[[], Job]) -> dict[str, Any]:
    weights = read_weights(file)
    if not base.left_out(weights):
        return weights
    initialize(job := build(), run)
    if init_from := run.config.get("init_from"):
        rebuild_from(job.task, InitSettings.model_validate(init_from), job.adapt_weights)
    return base.fill_in(weights, job.task.state_dict())
