"""COCO 2017's instances, painted as masks of PASCAL VOC's classes."""

import contextlib
import json
import logging
import warnings
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from samestep import InputError, SampleError, cached
from samestep.kit import cache_path, save_cache
from samestep.recipes.common.extras import import_extra
from samestep.recipes.common.folders import PackedPaths
from samestep.recipes.common.images import cached_rgb
from samestep.recipes.segmentation import voc
from samestep.recipes.segmentation.sources import refuse_missing, size_text

logger = logging.getLogger(__name__)

_CATEGORIES = (5, 2, 16, 9, 44, 6, 3, 17, 62, 21, 67, 18, 19, 4, 1, 64, 20, 63, 7, 72)
_LABELS = {category: label for label, category in enumerate(_CATEGORIES, start=1)}
_FEW_PIXELS = 1000
_CACHE_VERSION = 1


class _Record(NamedTuple):
    file_name: str
    height: int
    width: int
    instances: list[tuple[int, str]]
    """Each one's label and run-length code, in the order of the annotations."""


def _codec() -> ModuleType:
    return import_extra("pycocotools.mask", "Reading COCO's masks", "segmentation")


@dataclass(frozen=True)
class Coco:
    root: Path
    name = "COCO"
    classes = voc.CLASSES
    unscored = ()

    @classmethod
    def find(cls, root: Path) -> "Coco | None":
        return cls(root) if any(root.glob("annotations/instances_*2017.json")) else None

    def split(self, name: str, *, training: bool) -> "CocoImages":
        _codec()
        split = f"{name.removesuffix('2017')}2017"
        annotations = self.root / "annotations" / f"instances_{split}.json"
        if not annotations.is_file():
            raise InputError(f"COCO has no split '{name}': there is no file {annotations}.")
        records = _cached_records(annotations)
        if not records:
            raise InputError(f"{annotations}: no image has over {_FEW_PIXELS:,} pixels of PASCAL VOC's classes.")
        folder = self.root / split if (self.root / split).is_dir() else self.root / "images" / split
        files = [folder / record.file_name for record in records]
        refuse_missing("image", [(annotations, file) for file in files if not file.is_file()])
        return CocoImages(PackedPaths(files), records)


@dataclass(frozen=True)
class CocoImages:
    files: PackedPaths
    records: list[_Record]

    def labels(self, index: int) -> np.ndarray:
        return _painted(*self.records[index][1:])

    def read(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        pixels, (_, height, width, instances) = cached_rgb(self.files[index]), self.records[index]
        if pixels.shape[:2] != (height, width):
            reason = f"the image is {size_text(pixels)}, but its annotations are for {width}×{height}"
            raise SampleError(self.files[index], reason)
        return pixels, _painted(height, width, instances)


@cached
def _painted(height: int, width: int, instances: list[tuple[int, str]]) -> np.ndarray:
    labels = np.zeros((height, width), np.uint8)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # pycocotools on NumPy 2
        for label, code in reversed(instances):  # the earlier instance is painted over the later
            labels[_codec().decode({"size": [height, width], "counts": code}) != 0] = label
    return labels


def _cached_records(annotations: Path) -> list[_Record]:
    """The cache spares every later run, and every other process of this one, the large annotation file."""
    status = annotations.stat()
    key = repr((_CACHE_VERSION, str(annotations.resolve()), status.st_size, status.st_mtime_ns))
    cache = cache_path("segmentation/coco-", key.encode())
    with contextlib.suppress(OSError, ValueError, TypeError):
        return [_Record(*row) for row in json.loads(cache.read_bytes())]
    logger.info("Reading %s; the result is cached in %s.", annotations, cache.parent)
    records = _read_records(annotations)
    save_cache(cache, records)
    return records


def _read_records(annotations: Path) -> list[_Record]:
    try:
        content = json.loads(annotations.read_bytes())
        images = sorted(content["images"], key=lambda image: image["id"])
        instances: dict[int, list[dict[str, Any]]] = {}
        for instance in content["annotations"]:
            if instance["category_id"] in _LABELS:
                instances.setdefault(instance["image_id"], []).append(instance)
        records = [_record(image, instances.get(image["id"], [])) for image in images]
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{annotations}: these are no COCO instance annotations: {cause}.") from None
    return [record for record in records if record is not None]


def _record(image: dict[str, Any], instances: list[dict[str, Any]]) -> _Record | None:
    codec, height, width = _codec(), image["height"], image["width"]
    coded = [(_LABELS[instance["category_id"]], _encode(instance, height, width)) for instance in instances]
    kept = [(label, code) for label, code in coded if code is not None]
    if not kept or codec.area(codec.merge([code for _, code in kept])) <= _FEW_PIXELS:
        return None
    return _Record(image["file_name"], height, width, [(label, code["counts"].decode()) for label, code in kept])


def _encode(instance: dict[str, Any], height: int, width: int) -> dict[str, Any] | None:
    codec, shape = _codec(), instance["segmentation"]
    if isinstance(shape, list):
        polygons = [polygon for polygon in shape if len(polygon) >= 6]  # four numbers would be taken for a box
        return codec.merge(codec.frPyObjects(polygons, height, width)) if polygons else None
    counts = shape["counts"]
    if list(shape["size"]) != [height, width] or (isinstance(counts, list) and sum(counts) != height * width):
        raise ValueError(f"the mask of annotation {instance.get('id')} has another size than its image")
    if isinstance(counts, list):
        return codec.frPyObjects(shape, height, width)
    return {"size": [height, width], "counts": counts.encode()}
