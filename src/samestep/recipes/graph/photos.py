"""A folder of photos as a training and a validation set, and an image as a prediction."""

import io
import logging
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

import samestep
from samestep.kit import is_folder, normal_name, visible_entries
from samestep.recipes.common.images import IMAGE_EXTENSIONS, list_images, open_rgb
from samestep.recipes.graph.hold_out import count_held_out, shuffle_key
from samestep.serving import Answer

logger = logging.getLogger(__name__)

_TRAIN_NAMES = ("train", "training")
_VAL_NAMES = ("val", "valid", "validation")


@dataclass(frozen=True)
class Photos:
    root: Path
    files: list[Path]
    """In an order that their names alone decide, and in which any first few are a fair sample."""


def find_photos(data: Path, training: bool, hold_out: bool, val_share: float) -> Photos:
    """`hold_out` says that `data` is to supply both sets."""
    if not os.path.isdir(data):  # noqa: PTH112 (never raises)
        raise samestep.InputError(f"there is no folder {data}. Name the folder that holds the images.", key="data")
    train, val = _split_folders(data)
    if val is not None and not training:
        return _listed(val)
    photos = _listed(train, leave_out=val)
    if val is not None or not hold_out:
        return photos
    if (total := len(photos.files)) < 2:
        raise samestep.InputError(
            f"{train} has one image, so none can be held out. Add images, or give options.val_data.", key="data"
        )
    count = count_held_out(total, val_share)
    if not training:
        logger.info("There is no validation folder, so %d of the %d images are held out.", count, total)
    return Photos(train, photos.files[count:] if training else photos.files[:count])


def _split_folders(data: Path) -> tuple[Path, Path | None]:
    inside = {entry.name.lower(): data / entry.name for entry in visible_entries(data) if is_folder(entry)}
    train, val = (
        next((inside[name] for name in names if name in inside), None) for names in (_TRAIN_NAMES, _VAL_NAMES)
    )
    # Beside `bus` and `car`, `train` is a class.
    is_split = val is not None or set(inside) <= {*_TRAIN_NAMES, "test", "testing"}
    return train if train is not None and is_split else data, val


def _listed(root: Path, leave_out: Path | None = None) -> Photos:
    files = [file for file in list_images(root) if leave_out is None or not file.is_relative_to(leave_out)]
    if not files:
        raise samestep.InputError(f"{root} has no images ({' '.join(IMAGE_EXTENSIONS)}).", key="data")
    skip = len(root.parts)
    return Photos(root, sorted(files, key=lambda file: shuffle_key(normal_name("/".join(file.parts[skip:])))))


@samestep.cached
def read_pixels(path: str, least_side: int, most_side: int | None) -> np.ndarray:
    """H×W×3 uint8, resized only as far as it takes to bring the shorter side within the limits."""
    image = open_rgb(path, at_least=most_side)
    shorter = min(image.size)
    if (wanted := max(min(shorter, most_side or shorter), least_side)) != shorter:
        width, height = (round(side * wanted / shorter) for side in image.size)
        image = image.resize((width, height), Image.Resampling.BICUBIC)
    return np.array(image)


def as_answer(pixels: np.ndarray) -> Answer:
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=3)
    return Answer({"width": pixels.shape[1], "height": pixels.shape[0]}, {".png": file.getvalue()})
