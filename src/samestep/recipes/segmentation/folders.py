"""Plain folders of images and masks, paired by stem."""

import logging
import os
from pathlib import Path

from samestep import InputError
from samestep.kit import normal_name
from samestep.recipes.common.folders import PackedPaths
from samestep.recipes.common.images import image_files
from samestep.recipes.segmentation.labelling import Labelling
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

    def __init__(self, root: Path, labelling: Labelling) -> None:
        self._root, self.labelling = root, labelling
        self.classes, self.unscored = labelling.classes, labelling.unscored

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
        return MaskFiles(PackedPaths(files), PackedPaths(masks[stem] for stem in stems), self.labelling.reader)


def _stem(file: str, folder: Path) -> str:
    return normal_name(file.removeprefix(f"{folder}{os.sep}").removesuffix(Path(file).suffix))


def _masks_by_stem(folder: Path) -> dict[str, str]:
    masks: dict[str, str] = {}
    for file in image_files(folder):
        if (first := masks.setdefault(_stem(file, folder), file)) != file:
            raise InputError(f"{first} and {file} are masks of the same image. Remove one.")
    return masks
