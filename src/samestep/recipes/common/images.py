"""Finding image files, and reading them as a viewer would show them."""

import contextlib
import io
import logging
import os
import re
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

import samestep
from samestep.kit import FileKind, Listing
from samestep.recipes.common.grey_levels import DARK, to_8_bits

_FORMAT_1_EXTENSIONS = (".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
IMAGE_EXTENSIONS = (*_FORMAT_1_EXTENSIONS, ".avif", ".gif", ".jfif", ".jp2", ".tga")
"""A file with another ending is judged by its content."""
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MAX_PIXELS = 128_000_000
"""Larger images are refused before they are decoded."""

# Content decides, as downloads are often misnamed. The usual formats go first, since a few others have no signature.
_USUAL_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF", "AVIF")
# Pillow only recognises these, or hands them to other programs.
_UNREAD_FORMATS = ("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF")
_IS_DEEP, _HAS_MORE = "samestep: 16 bits", "samestep: more frames"
_MOST_WARNINGS = 5
_doubted: set[str] = set()
# Only the first process shows what the logger "samestep" is told, and each process reads other files.
_every_process = logging.getLogger("samestep-files")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def _formats() -> list[str]:
    Image.init()
    return [
        name
        for name in dict.fromkeys([*_USUAL_FORMATS, *Image.ID])
        if name in Image.OPEN and name not in _UNREAD_FORMATS
    ]


def _is_image(file: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=_formats()):
            return True
    except Exception as error:  # Pillow's readers raise a dozen kinds
        return isinstance(error, Image.DecompressionBombError)


IMAGES = FileKind("image", IMAGE_EXTENSIONS, _FORMAT_1_EXTENSIONS, _is_image)


def list_images(folder: str | os.PathLike[str]) -> list[Path]:
    """The image files at any depth, in a fixed order. Links are followed, unless they lead back up."""
    return list(map(Path, image_files(folder)))


def image_files(folder: str | os.PathLike[str]) -> list[str]:
    """The same as text, which takes a fraction of the time and memory. Each starts with `folder` and a separator."""
    with Listing(IMAGES) as listing:
        return listing.files(folder)


class HeldImage(str):
    """Stands for a file's path, where the image is in memory. The text names it in messages."""

    content: bytes

    def __new__(cls, name: str, content: bytes) -> "HeldImage":
        (made := super().__new__(cls, name)).content = content
        return made

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """Its key in the sample cache."""
        return str, (f"{self} {zlib.crc32(self.content)}",)


def _opened(path: str | os.PathLike[str]) -> BinaryIO:
    return io.BytesIO(path.content) if isinstance(path, HeldImage) else Path(path).open("rb")


@contextlib.contextmanager
def decoded(path: str | os.PathLike[str], at_least: int | None = None) -> Iterator[Image.Image]:
    """A file's image as it is stored. Any failure, also in the block that uses it, becomes a `SampleError`."""
    try:
        with warnings.catch_warnings(action="ignore"), _opened(path) as stream:
            image = Image.open(stream, formats=_formats())
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if at_least is not None:
                image.draft(None, (at_least, at_least))
            image.info[_HAS_MORE] = image.format != "MPO" and getattr(image, "is_animated", False)  # MPO: previews
            image.info[_IS_DEEP] = any(re.search(";16[BLN]", str(tile[3])) for tile in image.tile[:1])
            image.load()
            yield image
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise a dozen kinds
        raise samestep.SampleError(path, _reason(error)) from None


def open_rgb(path: str | os.PathLike[str], *, at_least: int | None = None) -> Image.Image:
    """An upright 8-bit RGB image, with white behind whatever was transparent.

    Given `at_least`, a JPEG is decoded at 1/2, 1/4 or 1/8 of its size if both sides then keep that many pixels.
    """
    with decoded(path, at_least) as image:
        turn, (rgb, doubt) = turn_of(image), _as_rgb(image)
    if doubt:
        _warn_of(os.fspath(path), doubt)
    rgb = rgb.copy() if turn is None else rgb.transpose(turn)  # either way a plain image, tied to no file
    rgb.info = {}
    return rgb


@samestep.cached
def cached_rgb(path: str, at_least: int | None = None) -> np.ndarray:
    """`open_rgb` as an H×W×3 array. A run decodes it once, while its cache has room."""
    return np.asarray(open_rgb(path, at_least=at_least))


def encoded(image: Image.Image, kind: str, **settings: Any) -> bytes:
    image.save(stream := io.BytesIO(), kind, **settings)
    return stream.getvalue()


def _reason(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return f"the image is over the limit of {MAX_PIXELS:,} pixels"
    if isinstance(error, UnidentifiedImageError):
        return "the file is empty, damaged or not an image"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return f"the image is damaged ({error})"


def turn_of(image: Image.Image) -> Image.Transpose | None:
    """What makes it upright."""
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged EXIF data does not spoil the pixels
        return None


def _as_rgb(image: Image.Image) -> tuple[Image.Image, str | None]:
    """With what is doubtful about the result, if anything is."""
    doubt = "it has several pages or frames, and only the first is read" if image.info.get(_HAS_MORE) else None
    if image.mode.startswith(("I", "F")):
        image, of_range = to_8_bits(image)
        doubt = of_range or doubt
    elif image.info.get(_IS_DEEP) and (peak := int(np.asarray(image.convert("RGB")).max())) < DARK * 255:
        doubt = f"it has 16 bits a colour and stays below {256 * (peak + 1)}, so it is nearly black"
    if image.has_transparency_data:
        layered = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), layered)
        if image.getextrema() == ((255, 255),) * 4 and layered.getcolors(1) is None:
            doubt = "it is white wherever it is not transparent, and so is blank on its white background"
    return image if image.mode == "RGB" else image.convert("RGB"), doubt


def _warn_of(path: str, doubt: str) -> None:
    if path not in _doubted and len(_doubted) < _MOST_WARNINGS:
        _doubted.add(path)
        more = " Further files like it are not named." * (len(_doubted) == _MOST_WARNINGS)
        _every_process.warning("Warning: %s: %s. If that is wrong, save it as plain 8-bit RGB.%s", path, doubt, more)
