"""What is fixed for a whole run, and shared by the parts of the engine."""

import contextlib
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from samestep.cluster import resources
from samestep.config.schema import Config
from samestep.data.order import DataOrder
from samestep.data.reading import BatchReader
from samestep.engine.layout import Layout, Split
from samestep.parallel import tree
from samestep.parallel.world import World
from samestep.randomness import seed_generators
from samestep.stopwatch import Stopwatch
from samestep.task import Job, Task
from samestep.units import RunSize

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_FULL_PRECISION = contextlib.nullcontext()


@dataclass(frozen=True)
class Setup:
    job: Job
    config: Config
    world: World
    layout: Layout
    order: DataOrder | None
    """None for a job that is only evaluated."""
    size: RunSize
    workers: int
    threads: int
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    @property
    def task(self) -> Task:
        return self.job.task

    @property
    def sharding(self) -> str:
        return self.config.sharding if self.world.size > 1 else "none"

    @cached_property
    def own_positions(self) -> range:
        """This process's micro-batches in every step."""
        return tree.share(len(self.config.micro_batch_sizes), self.world.rank, self.world.size)

    def seed(self, *position: int | str) -> None:
        seed_generators(self.config.seed, *position, device=self.world.device)

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = _HALF_TYPES.get(self.config.precision)
        return _FULL_PRECISION if dtype is None else torch.autocast(self.world.device.type, dtype)

    def reader(self, dataset: Any, name: str, *, training: bool) -> BatchReader:
        skip_bad = self.config.bad_samples == "skip"
        return BatchReader(dataset, name, self.job.collate, self.config.seed, skip_bad, replace_bad=training)


def choose_resources(config: Config, world: World) -> tuple[int, int]:
    """Workers and threads."""
    cores = resources.cores_for(world.member)
    workers = config.workers
    if workers is None:
        workers = resources.choose_workers(cores, config.threads, world.device.type == "cpu")
    return workers, config.threads or resources.choose_threads(cores, workers)


def make_setup(job: Job, config: Config, world: World, split: Split) -> Setup:
    """A collective."""
    layout = Layout(job, world, split)
    order, size = None, RunSize(config.batch_size, 1, 0)
    if job.train is not None:
        with world.together():
            order = layout.training_order(config.micro_batch_sizes, config.seed)
        total_steps = config.steps or (config.epochs or 1) * order.steps_per_epoch
        size = RunSize(config.batch_size, order.steps_per_epoch, total_steps)
    return Setup(job, config, world, layout, order, size, *choose_resources(config, world))
