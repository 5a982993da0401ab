"""The options of the `segmentation` recipe, and the job that they make."""

import inspect
import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field

import samestep
from samestep.recipes.common.leaks import warn_of_shared_files
from samestep.recipes.common.review import Notes
from samestep.recipes.segmentation.architecture import Architecture, Variant, choose_architecture
from samestep.recipes.segmentation.folders import Folders
from samestep.recipes.segmentation.labelling import MaskOptions
from samestep.recipes.segmentation.layers import Layers
from samestep.recipes.segmentation.layouts import other_validation, recognize
from samestep.recipes.segmentation.network import AutoDeepLab, Head, Widths
from samestep.recipes.segmentation.pyramid import Pyramid
from samestep.recipes.segmentation.review import (
    MaskReview,
    count_pixels,
    warn_of_empty_classes,
    warn_of_shifting_palettes,
)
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
_OF_BACKBONES = ("backbone_stride", "weights", "freeze", "class_prior")
_OF_AUTO_DEEPLAB = (
    "variant", "size", "network_path", "genotype", "block_multiplier", "stem_width", "aspp_width", "aspp_dilations",
    "aspp_pooling", "skip_width", "dropout", "drop_path_keep", "abn", "affine", "aspp_bn_momentum", "aspp_bn_eps",
)  # fmt: skip


def build(
    data: Path,
    *,
    val_data: Path | None = None,
    classes: int | list[str] | Literal["camvid"] | None = None,
    ignore_label: Label | str | list[Label | str] | None = 255,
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
    test_data: Path | None = None,
    palette: Annotated[dict[str, Any], Field(min_length=2)] | None = None,
    rare_crops: Share = 0.0,
    backbone: str | None = None,
    backbone_stride: Annotated[int, Field(ge=4)] = 32,
    pretrained: bool = True,
    weights: Path | None = None,
    freeze: Share = 0.0,
    class_prior: Share = 0.0,
    loss_stride: Count = 1,
) -> samestep.Job:
    """docs/segmentation.md describes each option."""
    options = dict(locals())  # `make_network` takes its own from these, as it does from a saved run's
    _check_network_options(options)
    architecture = None if backbone else choose_architecture(variant, network_path, genotype)
    if scale_range[0] > scale_range[1]:
        raise samestep.InputError(f"give the smaller scale first, not {list(scale_range)}.", key="options.scale_range")
    crop = (crop_size, crop_size) if isinstance(crop_size, int) else crop_size
    augmentation = Augmentation(crop, scale_range, base_size, flip, blur, jitter, rare_crops)

    ignored = ignore_label if isinstance(ignore_label, list) else [] if ignore_label is None else [ignore_label]
    masks = MaskOptions(classes, ignored, palette)
    layout = recognize(data, train_split, val_split, masks, sbd)
    sets: dict[str, Any] = {}
    if train_split:
        sets["train"] = TrainingSet(layout.split(train_split, training=True), augmentation)
    unscored = set(layout.unscored)
    for name, folder, split in (("val", val_data, val_split), ("test", test_data, None)):
        scored = layout
        if folder is not None:
            scored, split = other_validation(folder, split or name, layout, masks, f"options.{name}_data")
        if split:
            sets[name] = ValidationSet(scored.split(split, training=False), crop if eval_crop else None)
            unscored |= set(scored.unscored)
    logger.info("Found %s with %d classes.", layout.name, len(layout.classes))
    warn_of_shared_files({name: list(own.source.files) for name, own in sets.items()})
    if train_split and isinstance(layout, Folders):
        warn_of_empty_classes(sets["train"].source, layout, layout.labelling.advice)
        if palette is None:
            warn_of_shifting_palettes(sets["train"].source)

    objective = Objective(
        criterion, ohem_threshold, ohem_min_share, class_balance, dice_weight, drop_path_keep, loss_stride
    )
    pictured = {number * len(sets["val"]) // overlays for number in range(overlays)} if "val" in sets else set()
    scoring = Scoring(layout.classes, unscored, eval_scales, eval_flip, pictured)
    net, notes = make_network(options, architecture, len(layout.classes)), Notes()
    task = Segment(net, objective, scoring, freeze_bn=freeze_bn, notes=notes)
    metadata: dict[str, Any] = {"classes": list(layout.classes)}
    if architecture is not None:
        metadata |= {"network_path": architecture.path, "genotype": architecture.genotype}
    return samestep.Job(
        task,
        sets.get("train"),
        sets.get("val"),
        collate,
        test=sets.get("test"),
        metadata=metadata,
        observer=MaskReview(notes, metadata["classes"], sets),
        harmless_options=["overlays", "resume_from", "test_data"],
        **_weight_hooks(task, options, sets.get("train")),
    )


def _check_network_options(options: Mapping[str, Any]) -> None:
    """Each kind of network has options that the other would pass over."""
    defaults = inspect.signature(build).parameters
    others = _OF_AUTO_DEEPLAB if options["backbone"] else _OF_BACKBONES
    if not (idle := [name for name in others if options[name] != defaults[name].default]):
        return
    if not options["backbone"]:
        raise samestep.InputError(
            "this is for options.backbone, and there is none. Name one.", key=f"options.{idle[0]}"
        )
    # Only a warning, since a backbone may be put into a preset that has them.
    logger.warning("With options.backbone, Auto-DeepLab's options have no effect: %s.", ", ".join(idle))


def _weight_hooks(task: Segment, options: Mapping[str, Any], train: TrainingSet | None) -> dict[str, Any]:
    net, file = task.net, options["resume_from"]
    if isinstance(net, AutoDeepLab) and options["variant"] == "upstream":
        hooks = {"adapt_weights": partial(from_upstream, net)}
        return hooks | (AutoDeepLabCheckpoint(file, task, net).hooks() if file else {})
    if file is not None:
        raise samestep.InputError("only the upstream variant has such checkpoints.", key="options.resume_from")
    if not isinstance(net, Pyramid):
        return {}
    is_pretrained = options["pretrained"] or options["weights"]
    if not is_pretrained and (options["freeze"] or options["freeze_bn"]):
        logger.warning(
            "The backbone is not pretrained, yet part of it is frozen. Unless init_from fills it, set options.freeze=0."
        )

    def initialize() -> None:
        if is_pretrained:
            net.load_backbone(options["weights"])
        if train is not None:
            net.set_prior(torch.tensor(count_pixels(train.source)[: len(net.log_prior)]))

    return {"initialize": initialize}


def make_network(
    options: Mapping[str, Any], architecture: Architecture | None, num_classes: int
) -> AutoDeepLab | Pyramid:
    if architecture is None:
        sizes = (options[key] for key in ("decoder_width", "backbone_stride", "freeze", "bn_momentum", "class_prior"))
        return Pyramid(options["backbone"], num_classes, *sizes)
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
