"""A run's weights as a whole state dict, also where its files leave out the frozen base."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from samestep.checkpoint import base
from samestep.checkpoint.loading import rebuild_from
from samestep.checkpoint.settings import InitSettings
from samestep.checkpoint.weights import read_weights
from samestep.engine.meta import MetaWeights
from samestep.job import Job
from samestep.parallel.world import World
from samestep.processes import RankInfo
from samestep.randomness import seed_generators
from samestep.runs.saved_run import SavedRun


def initialize(job: Job, run: SavedRun) -> None:
    """As the run's first start did."""
    if job.initialize is not None:
        seed_generators(run.config.get("seed", 0), "initialize")
        job.initialize()


@contextlib.contextmanager
def filling(job: Job, run: SavedRun) -> Iterator[None]:
    """Around code that loads weights. A task on the meta device then gets them, and the rest as at its first start."""
    meta = MetaWeights(job.task, World(RankInfo(), torch.device("cpu")))
    with meta.recording():
        yield
    meta.materialize(job.fill, functools.partial(seed_generators, run.config.get("seed", 0)), None)


def whole_weights(file: Path, run: SavedRun, build: Callable[[], Job]) -> dict[str, Any]:
    weights = read_weights(file)
    if not base.left_out(weights):
        return weights
    with filling(job := build(), run):
        initialize(job, run)
        if init_from := run.config.get("init_from"):
            rebuild_from(job.task, InitSettings.model_validate(init_from), job.adapt_weights)
    return base.fill_in(weights, job.task.state_dict())
