"""Recognising which kind of data set a folder holds."""

from collections.abc import Sequence
from pathlib import Path

from samestep import InputError
from samestep.recipes.common.images import visible_entries
from samestep.recipes.segmentation.cityscapes import Cityscapes
from samestep.recipes.segmentation.coco import Coco
from samestep.recipes.segmentation.folders import FORMS, Folders, find_folders
from samestep.recipes.segmentation.sources import Layout
from samestep.recipes.segmentation.voc import Voc


def recognize(
    root: Path,
    train_split: str | None,
    val_split: str | None,
    classes: int | Sequence[str] | None,
    ignore_label: int | Sequence[int] | None,
    sbd: Path | bool,
) -> Layout:
    """The published sets bring their own classes and ignore label; the two options are for plain folders."""
    splits = [split for split in (train_split, val_split) if split]
    if not splits:
        raise InputError("options.train_split and options.val_split are both empty, so there is nothing to do.")
    if not root.is_dir():
        raise InputError(f"options.data: there is no folder {root}.")
    layout = Cityscapes.find(root) or Voc.find(root, sbd, val_split) or Coco.find(root)
    if isinstance(sbd, Path) and not isinstance(layout, Voc):
        raise InputError(f"options.sbd: SBD adds to PASCAL VOC, which {root} does not hold. Remove this key.")
    if layout is not None:
        return layout
    if any(find_folders(root, split) for split in splits):
        return Folders(root, classes, [ignore_label] if isinstance(ignore_label, int) else ignore_label or [])
    names = [entry.name for entry in visible_entries(root)]
    raise InputError(
        f"options.data: {root} is in no known layout. It holds {', '.join(names[:8]) or 'nothing'}"
        f"{' and more' if len(names) > 8 else ''}. Expected one of:\n"
        "  Cityscapes: leftImg8bit/ and gtFine/\n"
        "  PASCAL VOC: JPEGImages/, SegmentationClass/ and ImageSets/\n"
        "  COCO: images/ and annotations/instances_train2017.json\n"
        f"  plain folders: {FORMS.replace('SPLIT', splits[0])}"
    )
