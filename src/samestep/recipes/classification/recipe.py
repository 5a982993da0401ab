"""The recipe's options, put together into a job."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, WrapValidator

import samestep
from samestep.kit import is_url
from samestep.recipes.classification import data as images
from samestep.recipes.classification.epoch_lines import EpochLines
from samestep.recipes.classification.in_shards import find_in_shards, is_shards
from samestep.recipes.classification.label_table import Columns, Target
from samestep.recipes.classification.networks import Network, check_size, freeze_first_layers, make_network
from samestep.recipes.classification.other_targets import Labeller, Regressor
from samestep.recipes.classification.pretrained import load_body
from samestep.recipes.classification.review import ImageReview
from samestep.recipes.classification.splits import balancing_weights, find_data, point_out_uneven
from samestep.recipes.classification.task import Classifier, Mixing
from samestep.recipes.common.review import Notes
from samestep.recipes.common.tables import is_table

logger = logging.getLogger(__name__)

Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[float, Field(ge=0.01, le=1)]
Alpha = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Side = Annotated[int, Field(ge=32, le=4096)]
Pixels = Side | tuple[Side, Side]
# A URL, which can name shards, stays text.
Place = Annotated[Path, WrapValidator(lambda given, as_path: given if is_url(str(given)) else as_path(given))]

_MONITORS = {"class": "top1", "labels": "map", "number": "r2"}


def build(
    data: Place,
    val_data: Place | None = None,
    val_share: Annotated[float, Field(gt=0, lt=1)] = 0.1,
    split_seed: int = 0,
    model: str = "mobilenetv2",
    pretrained: bool = True,
    weights: Path | None = None,
    freeze: Share = 0.0,
    freeze_batch_norm: bool = False,
    image_size: Pixels = 224,
    eval_size: Pixels | None = None,
    center_crop: PositiveShare = 0.875,
    random_crop: PositiveShare | None = None,
    flip: bool = False,
    color_jitter: Share = 0.0,
    auto_augment: images.Policy | None = None,
    label_smoothing: Share = 0.0,
    mixup: Alpha = 0.0,
    cutmix: Alpha = 0.0,
    epoch_lines: bool = False,
    *,
    test_data: Place | None = None,
    image_column: str | None = None,
    label_column: str | Annotated[list[str], Field(min_length=1)] | None = None,
    target: Target | None = None,
    group_column: str | None = None,
    image_folder: Path | None = None,
    match_case: bool = False,
    balance: bool = False,
    fit: images.Fit = "crop",
    all_scores: bool | None = None,
) -> samestep.Job:
    """A network for the class folders, the table or the shards in `data`. docs/classification.md has the options."""
    columns = Columns(image_column, label_column, target, group_column, image_folder, match_case)
    classes, found, target = _find(data, val_data, test_data, columns, val_share, split_seed)
    size = _plain(image_size)
    scored_size = _scored_size(size, _plain(eval_size or image_size))
    network = _network(model, len(classes), size, scored_size)
    if (freeze or freeze_batch_norm) and not (pretrained or weights):
        logger.warning(
            "The network is not pretrained, yet part of it is frozen. "
            "Unless init_from fills it, set options.freeze=0 and options.freeze_batch_norm=false."
        )
    freeze_first_layers(network, freeze)
    if label_smoothing and target == "number":
        logger.info("options.label_smoothing does not apply to numbers.")
    if center_crop < 1 and fit != "crop":
        logger.info("With options.fit=%s the whole image is used, so options.center_crop does not apply.", fit)

    trained, scored = (images.Geometry.make(each, fit, center_crop, network.mean) for each in (size, scored_size))
    train_crop = partial(trained.random, min_area=random_crop) if random_crop else trained.central
    sets = {"train": found.pop("train")(train_crop, images.augmentations(flip, color_jitter, auto_augment))}
    sets |= {name: make(scored.central) for name, make in found.items()}
    truth = sets["train"].labels

    metadata = {
        "model": model,
        "classes": classes,
        "preprocessing": scored.description() | {"std": list(network.std)},
    }
    metadata |= _about_target(target, truth)
    all_scores = not is_shards(data) and is_table(data) if all_scores is None else all_scores
    task = make_task(network, metadata, label_smoothing, Mixing(mixup, cutmix), freeze_batch_norm, Notes(), all_scores)
    return samestep.Job(
        task,
        train=sets["train"],
        val=sets["val"],
        test=sets.get("test"),
        collate=images.collate,
        sample_weights=_sample_weights(target, truth, classes, balance),
        metadata=metadata,
        observer=ImageReview(task, sets, then=EpochLines() if epoch_lines else None),
        initialize=partial(load_body, network, weights) if pretrained or weights else None,
        harmless_options=["epoch_lines", "all_scores", "test_data"],
        monitor_in_place_of={"top1": _MONITORS[target]},
    )


def _find(
    data: Path, val_data: Path | None, test_data: Path | None, columns: Columns, val_share: float, split_seed: int
) -> tuple[list[str], dict[str, Callable[..., Any]], Target]:
    """The classes; and for each split, what makes its data set from a crop and augmentations."""
    places = {name: own for name, own in (("train", data), ("val", val_data), ("test", test_data)) if own is not None}
    if any(map(is_shards, places.values())):
        classes, sets = find_in_shards(places, columns, val_share, split_seed)
        return classes, {name: own.prepared_by for name, own in sets.items()}, "class"
    splits, target = find_data(data, val_data, test_data, columns, val_share, split_seed)
    samples = {"train": splits.train, "val": splits.val, "test": splits.test}
    return splits.classes, {name: partial(images.Images, own) for name, own in samples.items() if own}, target


def make_task(network: Network, metadata: dict[str, Any], *settings: Any) -> Classifier:
    if (target := metadata.get("target")) == "number":
        return Regressor(network, metadata["classes"], *settings).scaled_by(**metadata["numbers"])
    return (Labeller if target == "labels" else Classifier)(network, metadata["classes"], *settings)


def _plain(size: images.Size) -> images.Size:
    height, width = images.sides(size)
    return height if height == width else [height, width]


def _scored_size(size: images.Size, eval_size: images.Size) -> images.Size:
    """One number is the shorter side of an image in training's shape."""
    if isinstance(size, int) or not isinstance(eval_size, int):
        return eval_size
    height, width = (round(side * eval_size / min(size)) for side in size)
    if [height, width] != size:
        logger.info("Validation and prediction use %d×%d px, as options.eval_size is %d.", height, width, eval_size)
    return [height, width]


def _network(model: str, outputs: int, size: images.Size, eval_size: images.Size) -> Network:
    network = make_network(model, outputs, size)
    if network.has_fixed_size and eval_size != size:
        raise samestep.InputError(
            f"'{model}' works at one size only, here {size}. Set options.eval_size=null.", key="options.eval_size"
        )
    check_size(network, size, "options.image_size")
    if eval_size != size:
        check_size(network, eval_size, "options.eval_size")
    return network


def _about_target(target: Target, truth: np.ndarray) -> dict[str, Any]:
    """Nothing for classes, as in stored runs."""
    if target != "number":
        return {} if target == "class" else {"target": target}
    # Rounded, since a resume compares them, and another machine may add in another order.
    mean, std = ([float(f"{value:.9g}") for value in values] for values in (truth.mean(0), truth.std(0)))
    return {"target": target, "numbers": {"mean": mean, "std": np.where(np.ptp(truth, axis=0) > 0, std, 1).tolist()}}


def _sample_weights(target: Target, truth: np.ndarray, classes: list[str], balance: bool) -> np.ndarray | None:
    if balance and target == "number":
        raise samestep.InputError("numbers have no classes to even out. Remove this key.", key="options.balance")
    if not balance and target != "number":
        point_out_uneven(truth, classes)
    return balancing_weights(truth, len(classes)) if balance else None
