"""Finding image files, and reading them as a viewer would show them."""

import contextlib
import io
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

import samestep
from samestep.kit import list_files

IMAGE_EXTENSIONS = (".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MAX_PIXELS = 128_000_000
"""Larger images are refused before they are decoded."""

# Content decides, as downloads are often misnamed. Formats that Pillow hands to other programs, such as EPS, are out.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF", "AVIF")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def list_images(folder: str | os.PathLike[str]) -> list[Path]:
    """The image files at any depth, in a fixed order. Links are followed, unless they lead back up."""
    return list(map(Path, image_files(folder)))


def image_files(folder: str | os.PathLike[str]) -> Iterator[str]:
    """The same as text, which takes a fraction of the time and memory. Each starts with `folder` and a separator."""
    return list_files(folder, IMAGE_EXTENSIONS)


@contextlib.contextmanager
def decoded(path: str | os.PathLike[str], at_least: int | None = None) -> Iterator[Image.Image]:
    """A file's image as it is stored. Any failure, also in the block that uses it, becomes a `SampleError`."""
    Image.init()
    try:
        with warnings.catch_warnings(action="ignore"), Path(path).open("rb") as stream:
            image = Image.open(stream, formats=[name for name in _FORMATS if name in Image.OPEN])
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if at_least is not None:
                image.draft(None, (at_least, at_least))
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
        turn, rgb = turn_of(image), _as_rgb(image)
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


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    # Floats and 32-bit integers have no stated range: take the smallest usual one that holds them.
    usual = (1, 255, 65535) if image.mode == "F" else (65535,)
    peak = float(values.max())
    white = next((level for level in usual if peak <= level), peak)
    grey = np.rint(values.clip(0) * (255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
