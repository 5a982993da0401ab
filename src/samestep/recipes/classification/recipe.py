"""The recipe's options, put together into a job."""

import logging
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import Field

import samestep
from samestep.recipes.classification import data as images
from samestep.recipes.classification.epoch_lines import EpochLines
from samestep.recipes.classification.folders import find_splits
from samestep.recipes.classification.networks import check_size, freeze_first_layers, make_network
from samestep.recipes.classification.pretrained import load_body
from samestep.recipes.classification.task import Classifier, Mixing

logger = logging.getLogger(__name__)

Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[float, Field(ge=0.01, le=1)]
Alpha = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Pixels = Annotated[int, Field(ge=32, le=4096)]


def build(
    data: Path,
    val_data: Path | None = None,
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
) -> samestep.Job:
    """An image classifier for the class folders in `data`. docs/classification.md describes each option."""
    splits = find_splits(data, val_data, val_share, split_seed)
    network = make_network(model, len(splits.classes), image_size)
    eval_size = eval_size or image_size
    if network.has_fixed_size and eval_size != image_size:
        raise samestep.InputError(
            f"'{model}' works at one size only, here {image_size}. Set options.eval_size=null.", key="options.eval_size"
        )
    check_size(network, image_size, "options.image_size")
    if eval_size != image_size:
        check_size(network, eval_size, "options.eval_size")
    if (freeze or freeze_batch_norm) and not (pretrained or weights):
        logger.warning(
            "The network is not pretrained, yet part of it is frozen. "
            "Unless init_from fills it, set options.freeze=0 and options.freeze_batch_norm=false."
        )
    freeze_first_layers(network, freeze)

    resize = round(eval_size / center_crop)
    if random_crop:
        train_crop = partial(images.random_crop, size=image_size, min_area=random_crop)
    else:
        train_crop = partial(images.center_crop, size=image_size, resize=round(image_size / center_crop))
    preprocessing = {"resize": resize, "crop": eval_size, "interpolation": "bilinear"}
    preprocessing |= {"mean": list(network.mean), "std": list(network.std)}
    return samestep.Job(
        Classifier(network, splits.classes, label_smoothing, Mixing(mixup, cutmix), freeze_batch_norm),
        train=images.Images(splits.train, train_crop, images.augmentations(flip, color_jitter, auto_augment)),
        val=images.Images(splits.val, partial(images.center_crop, size=eval_size, resize=resize)),
        metadata={"model": model, "classes": splits.classes, "preprocessing": preprocessing},
        observer=EpochLines() if epoch_lines else None,
        initialize=partial(load_body, network, weights) if pretrained or weights else None,
        harmless_options=["epoch_lines"],
    )
