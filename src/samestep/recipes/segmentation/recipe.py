"""The options of the `segmentation` recipe, and the job that they make."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

import samestep
from samestep.recipes.segmentation.architecture import Architecture, Variant, choose_architecture
from samestep.recipes.segmentation.layers import Layers
from samestep.recipes.segmentation.layouts import other_validation, recognize
from samestep.recipes.segmentation.network import AutoDeepLab, Head, Widths
from samestep.recipes.segmentation.samples import Augmentation, TrainingSet, ValidationSet, collate
from samestep.recipes.segmentation.task import Objective, Scoring, Segment
from samestep.recipes.segmentation.upstream import AutoDeepLabCheckpoint, from_upstream

logger = logging.getLogger(__name__)

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[float, Field(gt=0, le=1)]
Label = Annotated[int, Field(ge=-(2**15), lt=2**16)]

FILTERS = {"S": 20, "M": 32, "L": 48}


def build(
    data: Path,
    *,
    val_data: Path | None = None,
    classes: int | list[str] | None = None,
    ignore_label: Label | list[Label] | None = 255,
    train_split: str | None = "train",
    val_split: str | None = "val",
    sbd: bool | Path = True,
    variant: Variant = "upstream",
    size: Literal["S", "M", "L"] | Count = "M",
    network_path: Path | list[int] | None = None,
    genotype: Path | list[tuple[int, int]] | None = None,
    block_multiplier: Annotated[int, Field(ge=1, le=7)] = 5,
    stem_width: Annotated[int, Field(ge=2)] = 128,
    aspp_width: Count = 256,
    aspp_dilations: tuple[Count, ...] = (6, 12, 18),
    aspp_pooling: bool = True,
    skip_width: Count = 48,
    decoder_width: Count = 256,
    dropout: tuple[Share, Share] = (0.5, 0.1),
    drop_path_keep: PositiveShare = 1.0,
    abn: bool | None = None,
    affine: bool | None = None,
    bn_momentum: PositiveShare | None = None,
    aspp_bn_momentum: PositiveShare | None = None,
    freeze_bn: bool = False,
    criterion: Literal["ohem", "cross_entropy"] = "ohem",
    ohem_threshold: Share = 0.7,
    ohem_min_share: Share = 1 / 16,
    class_balance: Share = 0.0,
    dice_weight: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0,
    crop_size: Count | tuple[Count, Count] = 769,
    scale_range: tuple[Positive, Positive] = (0.5, 2.0),
    base_size: Count | None = None,
    flip: bool = True,
    blur: Share = 0.0,
    jitter: Share = 0.0,
    eval_scales: Annotated[tuple[Positive, ...], Field(min_length=1)] = (1.0,),
    eval_flip: bool = True,
    eval_crop: bool = False,
    overlays: Annotated[int, Field(ge=0)] = 4,
    aspp_bn_eps: Positive | None = None,
    resume_from: Path | None = None,
) -> samestep.Job:
    """docs/segmentation.md describes each option."""
    options = dict(locals())  # `make_network` takes its own from these, as it does from a saved run's
    architecture = choose_architecture(variant, network_path, genotype)
    if scale_range[0] > scale_range[1]:
        raise samestep.InputError(f"give the smaller scale first, not {list(scale_range)}.", key="options.scale_range")
    crop = (crop_size, crop_size) if isinstance(crop_size, int) else crop_size
    augmentation = Augmentation(crop, scale_range, base_size, flip, blur, jitter)

    ignored = [ignore_label] if isinstance(ignore_label, int) else ignore_label or []
    layout = recognize(data, train_split, val_split, classes, ignored, sbd)
    train = TrainingSet(layout.split(train_split, training=True), augmentation) if train_split else None
    scored = layout
    if val_data is not None:
        scored, val_split = other_validation(val_data, val_split or "val", layout, ignored)
    val = ValidationSet(scored.split(val_split, training=False), crop if eval_crop else None) if val_split else None
    logger.info("Found %s with %d classes.", layout.name, len(layout.classes))

    objective = Objective(criterion, ohem_threshold, ohem_min_share, class_balance, dice_weight, drop_path_keep)
    pictured = {number * len(val) // overlays for number in range(overlays)} if val else set()
    scoring = Scoring(layout.classes, {*layout.unscored, *scored.unscored}, eval_scales, eval_flip, pictured)
    task = Segment(make_network(options, architecture, len(layout.classes)), objective, scoring, freeze_bn=freeze_bn)
    metadata = {"classes": list(layout.classes), "network_path": architecture.path, "genotype": architecture.genotype}
    hooks: dict[str, Any] = {"adapt_weights": partial(from_upstream, task.net)} if variant == "upstream" else {}
    if resume_from is not None:
        if variant != "upstream":
            raise samestep.InputError("only the upstream variant has such checkpoints.", key="options.resume_from")
        hooks |= AutoDeepLabCheckpoint(resume_from, task, task.net).hooks()
    harmless = ["overlays", "resume_from"]
    return samestep.Job(task, train, val, collate, metadata=metadata, harmless_options=harmless, **hooks)


def make_network(options: Mapping[str, Any], architecture: Architecture, num_classes: int) -> AutoDeepLab:
    layers = choose_layers(*(options[key] for key in ("variant", "abn", "affine", "bn_momentum")))
    filters = FILTERS.get(options["size"], options["size"])
    parts = (options[f"{part}_width"] for part in ("stem", "aspp", "skip", "decoder"))
    keys = ("aspp_dilations", "aspp_pooling", "aspp_bn_momentum", "dropout", "aspp_bn_eps")
    head = Head(*map(options.get, keys))  # type: ignore[arg-type]
    return AutoDeepLab(architecture, layers, Widths(filters, options["block_multiplier"], *parts), num_classes, head)


def choose_layers(
    variant: Variant, abn: bool | None = None, affine: bool | None = None, momentum: float | None = None
) -> Layers:
    """What is left out is the variant's own."""
    if variant == "upstream":
        return Layers(official=False, abn=abn is not False, affine=bool(affine), eps=1e-5, momentum=momentum or 0.1)
    if abn:
        raise samestep.InputError(
            "only the upstream variant has activated batch norm. Remove this key.", key="options.abn"
        )
    return Layers(official=True, abn=False, affine=affine is not False, eps=1e-3, momentum=momentum or 3e-4)
