"""Recognising which kind of data set a folder holds."""

import logging
from dataclasses import replace
from pathlib import Path

from samestep import InputError
from samestep.kit import visible_entries
from samestep.recipes.segmentation.cityscapes import Cityscapes
from samestep.recipes.segmentation.coco import Coco
from samestep.recipes.segmentation.folders import FORMS, Folders, find_folders
from samestep.recipes.segmentation.labelling import MaskOptions, make_labelling
from samestep.recipes.segmentation.sources import Layout
from samestep.recipes.segmentation.voc import Voc

logger = logging.getLogger(__name__)


def recognize(
    root: Path,
    train_split: str | None,
    val_split: str | None,
    masks: MaskOptions,
    sbd: Path | bool,
) -> Layout:
    """The published sets bring their own classes and ignore label; the options on `masks` are for plain folders."""
    splits = [split for split in (train_split, val_split) if split]
    if not splits:
        raise InputError("options.train_split and options.val_split are both empty, so there is nothing to do.")
    if not root.is_dir():
        raise InputError(f"there is no folder {root}.", key="options.data")
    layout = Cityscapes.find(root) or Voc.find(root, sbd, val_split) or Coco.find(root)
    if isinstance(sbd, Path) and not isinstance(layout, Voc):
        raise InputError(f"SBD adds to PASCAL VOC, which {root} does not hold. Remove this key.", key="options.sbd")
    if layout is not None:
        if masks.palette is not None:
            raise InputError(f"{layout.name} has its own masks and classes. Remove this key.", key="options.palette")
        if masks.classes is not None or list(masks.ignored) != [255]:
            logger.info(
                "%s has its own classes, so options.classes and options.ignore_label do not apply.", layout.name
            )
        return layout
    if any(find_folders(root, split) for split in splits):
        return Folders(root, make_labelling(masks))
    raise _unknown("options.data", root, splits[0])


def other_validation(
    folder: Path, split: str, trained: Layout, masks: MaskOptions, key: str = "options.val_data"
) -> tuple[Layout, str]:
    """The layout and split in `folder`: a data set that has the split, or a split's own folder of a plain layout."""
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}.", key=key)
    if published := Cityscapes.find(folder) or Voc.find(folder, True, split) or Coco.find(folder):
        if list(published.classes) != list(trained.classes):
            raise InputError(
                f"{folder} holds {published.name}, whose {len(published.classes)} classes are not "
                f"the {len(trained.classes)} of options.data. Give it data with the same classes.",
                key=key,
            )
        return published, split
    for root, name in ((folder, split), (folder.parent, folder.name), (folder.parent.parent, folder.name)):
        if (found := find_folders(root, name)) and found[0].is_relative_to(folder):
            if isinstance(trained, Folders):
                return Folders(root, trained.labelling), name
            return Folders(root, make_labelling(replace(masks, classes=trained.classes))), name
    raise _unknown(key, folder, split)


def _unknown(key: str, root: Path, split: str) -> InputError:
    names = [entry.name for entry in visible_entries(root)]
    return InputError(
        f"{root} is in no known layout. It holds {', '.join(names[:8]) or 'nothing'}"
        f"{' and more' if len(names) > 8 else ''}. Expected one of:\n"
        "  Cityscapes: leftImg8bit/ and gtFine/\n"
        "  PASCAL VOC: JPEGImages/, SegmentationClass/ and ImageSets/\n"
        "  COCO: images/ and annotations/instances_train2017.json\n"
        f"  plain folders: {FORMS.replace('SPLIT', split)}",
        key=key,
    )
