"""PASCAL VOC 2012, with the further training masks of the Semantic Boundaries Dataset (SBD)."""

from dataclasses import dataclass
from pathlib import Path

from samestep import InputError
from samestep.recipes.common.extras import import_extra
from samestep.recipes.common.folders import PackedPaths
from samestep.recipes.segmentation.masks import IGNORE, LabelMap
from samestep.recipes.segmentation.sources import MaskFiles, refuse_missing

CLASSES = (
    "background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor",
)  # fmt: skip

_Entries = dict[str, tuple[Path, Path, Path]]
"""By id: the list that names it, its image and its mask."""


def _find_sbd(folder: Path) -> Path | None:
    places = (folder / place for place in (".", "dataset", "benchmark_RELEASE/dataset"))
    return next((place for place in places if (place / "cls").is_dir() and (place / "img").is_dir()), None)


@dataclass(frozen=True)
class Voc:
    voc: Path | None
    sbd: Path | None
    val_split: str | None
    classes = CLASSES
    unscored = ()

    @property
    def name(self) -> str:
        return " with ".join(name for name, folder in (("PASCAL VOC", self.voc), ("SBD", self.sbd)) if folder)

    @classmethod
    def find(cls, root: Path, sbd: Path | bool, val_split: str | None) -> "Voc | None":
        """`sbd` is its folder, or whether to look for it in `root` and in VOC's own folder."""
        places = (root / place for place in (".", "VOC2012", "VOCdevkit/VOC2012"))
        voc = next((place for place in places if (place / "JPEGImages").is_dir()), None)
        if isinstance(sbd, Path):
            if (found := _find_sbd(sbd)) is None:
                raise InputError(f"{sbd} has no folders dataset/img and dataset/cls.", key="options.sbd")
            return cls(voc, found, val_split) if voc else None
        found = (_find_sbd(root) or _find_sbd(voc or root)) if sbd else None
        return cls(voc, found, val_split) if voc or found else None

    def split(self, name: str, *, training: bool) -> MaskFiles:
        entries = self._own(name)
        if training and self.voc and self.sbd:
            # Most of VOC's validation images are in SBD's lists too. VOC's own masks are the finer ones.
            excluded = entries.keys() | (self._own(self.val_split).keys() if self.val_split else set())
            extra = _sbd_entries(self.sbd, "train") | _sbd_entries(self.sbd, "val")
            entries |= {key: entry for key, entry in extra.items() if key not in excluded}
        rows = [entries[key] for key in sorted(entries)]
        refuse_missing("image", [(listing, image) for listing, image, _ in rows if not image.is_file()])
        refuse_missing("mask", [(image, mask) for _, image, mask in rows if not mask.is_file()])
        advice = f"PASCAL VOC has the labels 0 to {len(CLASSES) - 1}, and {IGNORE} for ignored pixels"
        label_map = LabelMap({label: label for label in range(len(CLASSES))}, [IGNORE], advice)
        return MaskFiles(PackedPaths(row[1] for row in rows), PackedPaths(row[2] for row in rows), label_map)

    def _own(self, split: str) -> _Entries:
        if self.voc is None:
            assert self.sbd is not None
            return _sbd_entries(self.sbd, split)
        listing = self.voc / "ImageSets" / "Segmentation" / f"{split}.txt"
        return {
            key: (listing, self.voc / "JPEGImages" / f"{key}.jpg", self.voc / "SegmentationClass" / f"{key}.png")
            for key in _read_ids(listing)
        }


def _sbd_entries(folder: Path, split: str) -> _Entries:
    import_extra("scipy.io", "Reading SBD's masks", "segmentation")
    listing = folder / f"{split}.txt"
    return {key: (listing, folder / "img" / f"{key}.jpg", folder / "cls" / f"{key}.mat") for key in _read_ids(listing)}


def _read_ids(listing: Path) -> list[str]:
    try:
        ids = listing.read_text("utf-8-sig").split()
    except (OSError, UnicodeError) as error:
        raise InputError(f"{listing}: cannot read this list of images: {getattr(error, 'strerror', error)}.") from None
    if not ids:
        raise InputError(f"{listing} lists no images.")
    return ids
