"""The recipe: a data folder and options in, a job out."""

import logging
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import Field

import samestep
from samestep.kit import allow_numpy_floats
from samestep.recipes.forecasting.augment import Augmentation
from samestep.recipes.forecasting.batch import collate
from samestep.recipes.forecasting.dataset import Scenes
from samestep.recipes.forecasting.design import DEFAULT_MAX_TOKENS, Design, NetworkName
from samestep.recipes.forecasting.fusion import HEADS
from samestep.recipes.forecasting.source import Source
from samestep.recipes.forecasting.task import Forecasting
from samestep.recipes.forecasting.upstream import SimplCheckpoint, from_upstream
from samestep.recipes.forecasting.versions import OutputForm

logger = logging.getLogger(__name__)

Share = Annotated[float, Field(ge=0, le=1)]


def build(
    data: Path,
    maps: Path | None = None,
    use_map: bool = True,
    cache: Path | None = None,
    max_tokens: Annotated[int, Field(ge=1)] = DEFAULT_MAX_TOKENS,
    min_travel: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0,
    output: OutputForm | None = None,
    network: NetworkName = "simpl",
    width: Annotated[int, Field(ge=HEADS, multiple_of=HEADS)] = 128,
    fusion_layers: Annotated[int, Field(ge=1)] = 4,
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1,
    yaw_loss: bool | None = None,
    focal_weight: Annotated[float, Field(ge=1, allow_inf_nan=False)] = 1.0,
    mirror: Share = 0.3,
    reverse: Share = 0.0,
    shift: Annotated[int, Field(ge=0, le=20)] = 0,
    zoom: Annotated[float, Field(ge=1, allow_inf_nan=False)] = 1.0,
    pictures: Annotated[int, Field(ge=0)] = 4,
    resume_from: Path | None = None,
) -> samestep.Job:
    """`output` and `yaw_loss` follow the data set if they are left out. docs/forecasting.md describes each option."""
    source = Source(Path(data), ("train", "val"), maps=maps, use_map=use_map, cache_folder=cache)
    version = source.version
    if yaw_loss and not version.has_headings:
        raise samestep.InputError(
            f"it needs headings, and {version.title} has none. Leave it out.", key="options.yaw_loss"
        )
    counts = ", ".join(f"{len(split.entries):,} {name}" for name, split in source.splits.items())
    logger.info("%s scenes: %s.", version.title, counts)
    if use_map and not source.has_map:
        logger.warning(
            "There are no city maps in %s, so the model trains on actors alone. options.maps names their folder.",
            Path(data) / "map_files",
        )

    design = Design(
        version.name,
        output or version.output,
        network=network,
        width=width,
        fusion_layers=fusion_layers,
        uses_map=source.has_map,
        max_tokens=max_tokens,
        min_travel=min_travel,
    )
    with_yaw = version.has_headings if yaw_loss is None else yaw_loss
    task = Forecasting(design, dropout=dropout, yaw_loss=with_yaw, focal_weight=focal_weight, pictures=pictures)
    augmentations = {"train": Augmentation(mirror, reverse, shift, zoom), "val": None}
    sets = {name: Scenes(source, name, design, augmentations[name]) for name in source.splits}
    allow_numpy_floats()  # for init_from: the script's files may hold some
    convert = partial(from_upstream, task.net)
    return samestep.Job(
        task,
        sets.get("train"),
        sets.get("val"),
        collate,
        metadata=design.as_metadata(),
        adapt_weights=convert,
        harmless_options=["cache", "pictures", "resume_from"],
        **(SimplCheckpoint(resume_from, task, convert).hooks() if resume_from else {}),
    )
