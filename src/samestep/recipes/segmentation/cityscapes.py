"""Cityscapes with its fine annotations."""

from dataclasses import dataclass
from pathlib import Path

from samestep import InputError
from samestep.recipes.common.folders import PackedPaths
from samestep.recipes.segmentation.masks import LabelMap
from samestep.recipes.segmentation.sources import MaskFiles, refuse_missing, require_images

_NAMES = {
    7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole", 19: "traffic light",
    20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky", 24: "person", 25: "rider", 26: "car",
    27: "truck", 28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle",
}  # fmt: skip


@dataclass(frozen=True)
class Cityscapes:
    root: Path
    name = "Cityscapes"
    classes = tuple(_NAMES.values())
    unscored = ()

    @classmethod
    def find(cls, root: Path) -> "Cityscapes | None":
        return cls(root) if (root / "leftImg8bit").is_dir() else None

    def split(self, name: str, *, training: bool) -> MaskFiles:
        folder = self.root / "leftImg8bit" / name
        if not folder.is_dir():
            raise InputError(f"Cityscapes has no split '{name}': there is no folder {folder}.")
        files = list(map(Path, require_images(folder)))
        masks = [
            (self.root / "gtFine" / name / file.relative_to(folder)).with_name(
                f"{file.stem.removesuffix('_leftImg8bit')}_gtFine_labelIds.png"
            )
            for file in files
        ]
        refuse_missing("mask", [(file, mask) for file, mask in zip(files, masks, strict=True) if not mask.is_file()])
        classes = {number: label for label, number in enumerate(_NAMES)}
        others = set(range(-1, 256)) - set(classes)
        label_map = LabelMap(classes, others, "Cityscapes' label ids fit in 8 bits")
        return MaskFiles(PackedPaths(files), PackedPaths(masks), label_map)
