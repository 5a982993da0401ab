"""Opening a job's data at a start: its indexes, its order, the run's length, and where a stored run goes on."""

import copy
import logging
import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from samestep.checkpoint.encoding import encode
from samestep.checkpoint.tensor_file import check_storable
from samestep.config.schema import Config
from samestep.data import indexed
from samestep.data.assignment import DataAssignment
from samestep.data.order import shrunk
from samestep.data.reading import refuse_known_fault
from samestep.data.sequences import Arrangement
from samestep.data.settings import ShuffleSettings
from samestep.data.source import BatchSource, IndexedSource, LoaderOptions, ValidationSource
from samestep.data.streams.lanes import stream_length
from samestep.data.streams.source import StreamSource
from samestep.data.streams.splitting import choose_lanes
from samestep.data.streams.validation import ReadThrough
from samestep.engine.run import RunSpec
from samestep.errors import InputError
from samestep.job import Job, is_stream, validation_sets
from samestep.pace import ENDLESS, Pace, Stage
from samestep.parallel.parallelism import FullySharded, Parallelism
from samestep.parallel.world import World
from samestep.settings import flatten
from samestep.units import RunSize

logger = logging.getLogger(__name__)


class Data(NamedTuple):
    assignment: DataAssignment
    batches: BatchSource
    validation: ValidationSource
    size: RunSize


def open_data(
    spec: RunSpec,
    job: Job,
    config: Config,
    stored: dict[str, Any],
    decisions: dict[str, Any],
    workers: int,
    parallelism: Parallelism,
) -> Data:
    """A collective. `stored` is the content of a checkpoint's state file, or empty."""
    world = parallelism.world
    options = LoaderOptions(
        collate=job.collate,
        seed=config.seed,
        skip_bad=config.bad_samples == "skip",
        workers=workers,
        pin_memory=world.device.type == "cuda",
        bitwise=config.bitwise,
        pads=isinstance(parallelism, FullySharded),
        deals_in_turn=parallelism.deals_in_turn,
    )
    with world.together():
        known_length = stream_length(job.train) if is_stream(job.train) else None
        _check_settings(job, config, spec.split.train)
    with world.watchdog.excusing("indexing the data"):
        job = _prepared(job, spec, options, world)
    assignment = DataAssignment(job, world, spec.split, known_length)
    validation = ValidationSource(
        validation_sets(job),
        assignment,
        config.eval.batch_size or 1,
        options,
        lambda: job.task.step,
        config.eval.max_batches,
    )
    sizes, step = config.micro_batch_sizes, stored["progress"]["step"] if stored else 0
    if job.train is None:
        return Data(
            assignment, BatchSource(0, len(sizes), options, world), validation, RunSize(config.batch_size, 1, 0)
        )

    own = decisions["data"] = copy.deepcopy(decisions.get("data", {}))
    if step and not own:  # a run from before these were stored
        earlier = Config.model_validate(stored["config"])
        own |= {"stages": [[0, earlier.batch_size]], "first_sizes": earlier.micro_batch_sizes}
    batches: BatchSource
    with world.together():
        length = assignment.epoch_length(sizes) if assignment.train_length else None
        if config.overfit and length and config.overfit > length:
            raise InputError(f"the training set has only {length} samples.", "overfit")
        pace = _pace(config, length, own, step)
    if is_stream(job.train):
        with world.watchdog.excusing("trying the stream"):
            own["stream"] = choose_lanes(job.train, config.lanes, len(sizes), config.seed, own.get("stream"), world)
        batches = StreamSource(job.train, length, pace, sizes, own["stream"], _can_store, options, world)
        batches.go_on_from(stored.get("cursors"), accept_changes=spec.accept_changes)
    else:
        # The lanes of the first start stay, or a new batch size would shuffle an epoch that has begun.
        first_sizes = own.setdefault("first_sizes", sizes)
        lanes = np.repeat(np.arange(len(first_sizes)), first_sizes)
        shuffle, taken = config.shuffle or ShuffleSettings(), pace.place(step).seen
        with world.together():
            arrangement = Arrangement(config.seed, shuffle, lanes, taken, own.setdefault("sequence", {}))
            order = assignment.training_order(sizes, pace, arrangement, config.overfit)
        batches = IndexedSource(job.train, assignment.train_length or 0, order, len(sizes), options, world)
    total_steps = config.steps or pace.step_at(config.epochs or 1)
    size = RunSize(config.batch_size, pace.length // config.batch_size or 1, total_steps)
    return Data(assignment, batches, validation, size if pace.is_steady else replace(size, pace=pace))


def _prepared(job: Job, spec: RunSpec, options: LoaderOptions, world: World) -> Job:
    """With its data indexed, and each validation stream counted."""
    val = {
        name: ReadThrough(data, options.seed) if is_stream(data) else data
        for name, data in validation_sets(job).items()
    }
    sets = [(ValidationSource.label(name), data, spec.split.val) for name, data in val.items()]
    for label, data, is_split in [("training", job.train, spec.split.train), *sets]:
        if isinstance(data, indexed.IndexedData):
            if not is_split:
                data.prepare(world)
            with world.together():
                if len(data) == 0:
                    raise InputError(f"The {label} set is empty.")
                if not options.skip_bad:
                    refuse_known_fault(data, label)
    return replace(job, val=val or None)


def _check_settings(job: Job, config: Config, is_split: bool) -> None:
    """None of these may be accepted and then have no effect."""
    if job.train is None:
        return
    if config.overfit and (is_stream(job.train) or is_split):
        raise InputError("it needs a map-style training set, of which every host sees all. Remove it.", "overfit")
    shuffle = config.shuffle or ShuffleSettings()
    if config.sort_window and job.sort_key is None:
        raise InputError("it needs something to sort by. Give the job a sort_key, or remove this.", "sort_window")
    if job.sample_weights is not None and not shuffle.enabled:
        raise InputError("the job's sample_weights draw at random. Remove them, or this.", "shuffle")
    warmup = config.batch_warmup
    if warmup and config.shared_batch_norm and 0 in shrunk(config.micro_batch_sizes, warmup.start):
        text = "it leaves micro-batches empty, and shared_batch_norm needs all of them. Give each two samples or more."
        raise InputError(text, "batch_warmup.start")
    given: dict[str, Any] = {
        "batch_warmup": config.batch_warmup,
        "sort_window": config.sort_window,
        "a stream": is_stream(job.train),
    }
    if is_split and (names := [name for name, value in given.items() if value]):
        raise InputError(
            f"The platform has split the data among the hosts, and {names[0]} needs each to see all of it."
        )
    if not is_stream(job.train):
        if config.lanes:
            raise InputError("it is for streams, and the training set is map-style. Remove it.", "lanes")
        return
    given = {"sort_key": job.sort_key, "sample_weights": job.sample_weights, "shuffle": shuffle.asks_for_blocks or None}
    if names := [name for name, value in given.items() if value is not None]:
        raise InputError(
            f"The training set is a stream, which has its own order, so {names[0]} cannot apply. "
            "Remove that, or read the files with samestep.Shards."
        )
    if stream_length(job.train) is None:
        if config.steps is None:
            raise InputError("The training set is a stream without a length, so the run needs one: set `steps`.")
        settings = flatten({key: value for key, value in config.plain().items() if key != "options"})
        for key, value in settings.items():
            if (" epoch'" in repr(value) or " epochs'" in repr(value)) and (key, value) != ("eval.every", "1 epoch"):
                raise InputError("the training set is a stream without a length. Give this in steps or samples.", key)
        if settings.get("eval.every") == "1 epoch" and validation_sets(job):
            logger.info("The stream has no length, so it is evaluated at the end alone. eval.every=N steps does more.")


def _pace(config: Config, length: int | None, decisions: dict[str, Any], step: int) -> Pace:
    """The stored run's sizes up to `step`, and the present ones from there. Without a `length`, all is one epoch."""
    size = RunSize(config.batch_size, (length or 0) // config.batch_size, config.steps or 0)
    size = size if config.steps else replace(size, total_steps=(config.epochs or 1) * size.steps_per_epoch)
    now = Stage(step, config.batch_size, sort_steps=config.sort_window.steps(size) if config.sort_window else 1)
    if (warmup := config.batch_warmup) is not None:
        in_samples = warmup.over.unit != "steps" and not (warmup.over.unit == "percent" and config.steps)
        over = math.ceil(warmup.over.exact_steps(size) * (config.batch_size if in_samples else 1))
        now = now._replace(warmup_start=warmup.start, warmup_length=over, warmup_in_samples=in_samples)
    stages = [Stage(*fields) for fields in decisions.get("stages", ()) if fields[0] < step]
    stages += [] if stages and stages[-1][1:] == now[1:] else [now]
    decisions["stages"] = list(map(list, stages))
    return Pace(length or max(Pace(ENDLESS, stages).place(size.total_steps).seen, config.batch_size), stages)


def _can_store(state: Any) -> bool:
    try:
        check_storable(encode({"state": state}))
    except InputError:
        return False
    return True
