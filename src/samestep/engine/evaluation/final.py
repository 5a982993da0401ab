"""A job's test set, which is scored once, when the run is over, with its best weights."""

import contextlib
import copy
import functools
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from samestep.checkpoint import store
from samestep.checkpoint.loading import load_matching
from samestep.checkpoint.reader import CheckpointReader
from samestep.data.assignment import DataAssignment, Split
from samestep.data.indexed import prepare
from samestep.data.streams.validation import as_map_style
from samestep.engine.evaluation.evaluator import Evaluation, Evaluator
from samestep.engine.flags import StepFlags
from samestep.job import Job, validation_sets
from samestep.parallel.shards import is_sharded
from samestep.parallel.world import World
from samestep.task import Task

logger = logging.getLogger(__name__)


def score_test_set(
    task: Task,
    data: Any,
    evaluator: Evaluator,
    best: Path | None,
    flags: StepFlags,
    world: World,
    most_batches: int | None = None,
) -> Evaluation | None:
    """A collective, which gives None if it is stopped. Without `best`, it takes the weights that validation would."""
    sets = {name: as_map_style(own) for name, own in validation_sets(Job(task, val=data)).items()}
    with world.watchdog.excusing("indexing the data"):
        for own in sets.values():
            prepare(own, world)
    tested = Job(task, val=sets)
    source = replace(
        evaluator.source,
        datasets=validation_sets(tested),
        assignment=DataAssignment(tested, world, Split()),
        most_batches=most_batches,
    )
    weights = CheckpointReader(world, {store.BEST: best}, source=0).read(store.BEST) if best else None
    evaluation = evaluator.on(source, functools.partial(_loaded, task, weights) if weights else None).run(flags)
    for sample in evaluation.bad_samples if evaluation else ():
        logger.warning("Skipped %s", sample._replace(dataset="test"))
    return evaluation


@contextlib.contextmanager
def _loaded(task: Task, weights: dict[str, Any]) -> Iterator[None]:
    own = task.state_dict()
    kept = copy.deepcopy({key: value for key, value in own.items() if key in weights})
    try:
        load_matching(task, {key: _laid_out_as(own.get(key), value) for key, value in weights.items()}, resizes=True)
        yield
    finally:
        load_matching(task, kept, resizes=True)


def _laid_out_as(own: Any, value: Any) -> Any:
    if not is_sharded(own):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, own.device_mesh, own.placements, src_data_rank=None)
