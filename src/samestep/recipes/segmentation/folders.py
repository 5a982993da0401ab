"""Plain folders of images and masks, paired by stem."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from samestep import InputError
from samestep.kit import normal_name
from samestep.recipes.common.folders import PackedPaths
from samestep.recipes.common.images import image_files
from samestep.recipes.segmentation.masks import IGNORE, LabelMap
from samestep.recipes.segmentation.sources import MaskFiles, refuse_missing, require_images

logger = logging.getLogger(__name__)

_MASK_WORDS = ("masks", "labels", "annotations")
FORMS = "SPLIT/ with SPLITannot/ or SPLIT_masks/; SPLIT/images/ with SPLIT/masks/; or images/SPLIT/ with masks/SPLIT/"


def find_folders(root: Path, split: str) -> tuple[Path, Path] | None:
    """The folder of a split's images, and that of its masks."""
    candidates = [(split, f"{split}annot")]
    for word in _MASK_WORDS:
        candidates += [(split, f"{split}_{word}"), (f"{split}/images", f"{split}/{word}")]
        candidates += [(f"images/{split}", f"{word}/{split}")]
    return next(((root / a, root / b) for a, b in candidates if (root / a).is_dir() and (root / b).is_dir()), None)


class Folders:
    name = "plain folders"

    def __init__(self, root: Path, classes: int | Sequence[str] | None, ignored: Sequence[int]) -> None:
        self._root = root
        self.classes = _class_names(root, classes)
        count = len(self.classes)
        self.unscored = sorted({label for label in ignored if 0 <= label < count})
        for label in self.unscored:
            logger.warning(
                "options.ignore_label holds %d, so the pixels of class '%s' are ignored, and it is not scored.",
                label,
                self.classes[label],
            )
        advice = (
            f"options.classes gives the labels 0 to {count - 1}, "
            f"and options.ignore_label is {', '.join(map(str, ignored)) or 'empty'}"
        )
        self._label_map = LabelMap({label: label for label in range(count)}, ignored, advice)

    def split(self, name: str, *, training: bool) -> MaskFiles:
        if (folders := find_folders(self._root, name)) is None:
            option = "train_split" if training else "val_split"
            raise InputError(
                f"{self._root} has no images and masks of the split '{name}'. "
                f"Expected {FORMS.replace('SPLIT', name)}. options.{option} names another split, or null for none."
            )
        image_folder, mask_folder = folders
        files = require_images(image_folder)
        stems = [_stem(file, image_folder) for file in files]
        masks = _masks_by_stem(mask_folder)
        lacking = [(file, stem) for file, stem in zip(files, stems, strict=True) if stem not in masks]
        refuse_missing("mask", [(file, f"{mask_folder / stem}.png, or another extension") for file, stem in lacking])
        if spare := sorted(masks.keys() - set(stems)):
            logger.warning("Masks without an image are left out: %d, such as %s.", len(spare), masks[spare[0]])
        return MaskFiles(PackedPaths(files), PackedPaths(masks[stem] for stem in stems), self._label_map)


def _stem(file: str, folder: Path) -> str:
    return normal_name(file.removeprefix(f"{folder}{os.sep}").rpartition(".")[0])


def _masks_by_stem(folder: Path) -> dict[str, str]:
    masks: dict[str, str] = {}
    for file in image_files(folder):
        if (first := masks.setdefault(_stem(file, folder), file)) != file:
            raise InputError(f"{first} and {file} are masks of the same image. Remove one.")
    return masks


def _class_names(root: Path, classes: int | Sequence[str] | None) -> list[str]:
    if classes is None:
        raise InputError(
            f"this is needed, as {root} holds plain folders. Give the number of classes, or their "
            "names in the order of their labels, such as options.classes=[sky,road,car].",
            key="options.classes",
        )
    if not 2 <= (count := classes if isinstance(classes, int) else len(classes)) <= IGNORE:
        raise InputError(
            f"there must be 2 to {IGNORE} classes, background included, not {count}.", key="options.classes"
        )
    names = [str(label) for label in range(count)] if isinstance(classes, int) else list(classes)
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"'{twice[0]}' is there twice. Give each class its own name.", key="options.classes")
    return names
