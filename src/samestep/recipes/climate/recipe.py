"""The climate recipe's options, and the job that they give."""

import logging
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import Field

import samestep
from samestep.recipes.climate import layout
from samestep.recipes.climate.data import Scaling, Snapshots, collate
from samestep.recipes.climate.mlperf_log import MlperfLog, now_ms
from samestep.recipes.climate.mlperf_settings import Submission
from samestep.recipes.climate.network import DeepCam
from samestep.recipes.climate.stats import read_range
from samestep.recipes.climate.task import ClimateSegmentation
from samestep.recipes.climate.upstream import DeepCamCheckpoint, from_upstream

logger = logging.getLogger(__name__)

_OPEN_SUBMISSION = Submission()


def build(
    data: Path,
    channels: list[int | str] | None = None,
    width: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1.0,
    middle_blocks: Annotated[int, Field(ge=0)] = 16,
    mlperf: Submission | None = _OPEN_SUBMISSION,
    resume_from: Path | None = None,
    resume_accumulation: Annotated[int, Field(ge=1)] = 1,
) -> samestep.Job:
    """`channels` holds names or numbers, in any order; left out, all 16. `mlperf=None` writes no MLPerf log."""
    started_ms, data = now_ms(), Path(data)
    layout.require("h5py")
    chosen = _channel_numbers(channels)
    splits = [layout.list_samples(data, split) for split in ("train", "validation")]
    low, high = read_range(data)
    scaling = Scaling(chosen, low[chosen], high[chosen])
    train, val = (Snapshots(files, scaling) for files in splits)
    is_synthetic = train.is_synthetic or val.is_synthetic
    if is_synthetic:
        logger.info("The data is synthetic: its scores say nothing about real climate data.")
    if constant := [layout.CHANNELS[number] for number in chosen if low[number] == high[number]]:
        logger.warning("These channels never change in the training set, and are fed as 0: %s.", ", ".join(constant))
    facts = {
        "train_samples": len(train),
        "eval_samples": len(val),
        "synthetic_data": is_synthetic,
        "published_network": (len(chosen), width, middle_blocks) == (len(layout.CHANNELS), 1, 16),
    }
    net = DeepCam(len(chosen), width, middle_blocks)
    task = ClimateSegmentation(net)
    hooks = DeepCamCheckpoint(resume_from, task, net, resume_accumulation).hooks() if resume_from else {}
    return samestep.Job(
        task,
        train,
        val,
        collate,
        metadata={"classes": list(layout.CLASSES), **scaling.as_metadata()},
        observer=None if mlperf is None else MlperfLog(mlperf, facts, started_ms),
        adapt_weights=partial(from_upstream, net),
        harmless_options=["mlperf", "resume_from", "resume_accumulation"],
        **hooks,
    )


def _channel_numbers(channels: list[int | str] | None) -> list[int]:
    if channels is None:
        return list(range(len(layout.CHANNELS)))
    known = {key: number for number, name in enumerate(layout.CHANNELS) for key in (str(number), name)}
    for channel in channels:
        if str(channel).upper() not in known:
            names = ", ".join(layout.CHANNELS)
            text = f"there is no channel {channel!r}. Give numbers from 0 to 15, or their names: {names}."
            raise samestep.InputError(text, key="options.channels")
    numbers = [known[str(channel).upper()] for channel in channels]
    if not numbers or len(set(numbers)) < len(numbers):
        raise samestep.InputError(f"name at least one channel and none twice, not {channels}.", key="options.channels")
    return numbers
