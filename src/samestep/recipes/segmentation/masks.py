"""Reading a mask's numbers, and turning them into classes."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from samestep import SampleError, cached
from samestep.recipes.common.extras import import_extra
from samestep.recipes.common.images import decoded, turn_of

IGNORE = 255
"""The label of a pixel that is neither trained on nor scored."""

_UNKNOWN = -1


@cached
def read_mask(file: str) -> np.ndarray:
    """The number stored for each pixel: the grey value, or the index in a palette."""
    if file.endswith(".mat"):
        return _read_sbd(file)
    with decoded(file) as image:
        if (turn := turn_of(image)) is not None:  # as its photograph is
            image = image.transpose(turn)
        values = np.asarray(image.getchannel(0) if image.mode in ("LA", "PA") else image)
    if image.mode in ("RGB", "RGBA") and (values[..., :2] == values[..., 1:3]).all():
        values = values[..., 0] if image.mode == "RGB" or (values[..., 3] == 255).all() else values
    if values.ndim != 2:
        raise SampleError(
            file,
            f"this is a colour mask ({image.mode}). Give each class its colour, "
            'as in options.palette={road: "#804080", sky: "#4682b4"}',
        )
    if values.dtype.kind == "f":
        raise SampleError(file, "the mask holds floating-point values, and class numbers are integers")
    return values.astype(np.uint8) if values.dtype == bool else values


def _read_sbd(file: str) -> np.ndarray:
    reader = import_extra("scipy.io", "Reading SBD's masks", "segmentation")
    try:
        with Path(file).open("rb") as stream:
            values = np.asarray(reader.loadmat(stream, variable_names=["GTcls"])["GTcls"]["Segmentation"][0, 0])
    except Exception as error:
        raise SampleError(file, f"this is no MATLAB file with the field GTcls.Segmentation ({error!r})") from None
    if values.ndim != 2 or values.dtype.kind not in "iu":
        raise SampleError(file, "GTcls.Segmentation is not a matrix of integers")
    return values


class MaskReader(Protocol):
    def read(self, file: str) -> np.ndarray:
        """Each pixel's class, or `IGNORE`."""

    def gives(self, label: int) -> bool: ...


class LabelMap:
    """From the numbers in a data set's masks to classes and `IGNORE`."""

    def __init__(
        self, classes: Mapping[int, int], ignored: Iterable[int], advice: str, *, takes_white: bool = False
    ) -> None:
        """With `takes_white`, a mask of 0 and 255 is one of 0 and 1."""
        self._takes_white = takes_white
        known = {**classes, **dict.fromkeys(ignored, IGNORE)}
        self._lowest = min(0, *known)
        self._table = np.full(max(255, *known) - self._lowest + 1, _UNKNOWN, np.int16)
        self._table[[number - self._lowest for number in known]] = list(known.values())
        self._advice = advice

    def gives(self, label: int) -> bool:
        return label in self._table

    def read(self, file: str) -> np.ndarray:
        values = read_mask(file)
        if self._takes_white and values.max() == 255 and not (values == 1).any():
            values = np.where(values == 255, 1, values)
        return self.apply(values, file)

    def apply(self, values: np.ndarray, file: str) -> np.ndarray:
        places = values.astype(np.int64) - self._lowest if self._lowest else values
        labels = self._table.take(places, mode="clip")
        if values.dtype != np.uint8:
            labels[(places < 0) | (places >= len(self._table))] = _UNKNOWN
        if labels.min() == _UNKNOWN:
            strays = np.unique(values[labels == _UNKNOWN]).tolist()
            more = f" (as are {len(strays) - 1} more, up to {strays[-1]})" if len(strays) > 1 else ""
            raise SampleError(file, f"the label {strays[0]} is out of range{more}: {self._advice}{_blur(file)}")
        return labels.astype(np.uint8)


class ColourMap:
    """From colours, as 0xRRGGBB, to classes and `IGNORE`. A grey value is a colour too."""

    def __init__(self, labels: Mapping[int, int], ignored_greys: Iterable[int]) -> None:
        """`ignored_greys` count only in greyscale files: in a coloured one, white is a colour as any other."""
        self._labels = dict(labels)
        self._grey_labels = {grey * 0x010101: IGNORE for grey in ignored_greys} | self._labels

    def gives(self, label: int) -> bool:
        return label in self._labels.values()

    def read(self, file: str) -> np.ndarray:
        return _read_colours(file, self._labels, self._grey_labels)


@cached
def _read_colours(file: str, labels: dict[int, int], grey_labels: dict[int, int]) -> np.ndarray:
    with decoded(file) as image:
        if (turn := turn_of(image)) is not None:
            image = image.transpose(turn)
        is_deep = image.mode.startswith(("I", "F")) and np.asarray(image).max() > 255
        channels = np.asarray(image.convert("RGB")).astype(np.int32)
    if is_deep:
        raise SampleError(file, "the mask has values over 255, which options.palette cannot name")
    colours = channels[..., 0] << 16 | channels[..., 1] << 8 | channels[..., 2]
    known, classes = np.array(sorted((labels if image.mode in ("RGB", "RGBA", "P") else grey_labels).items())).T
    places = known.searchsorted(colours).clip(max=len(known) - 1)
    if (is_stray := known[places] != colours).any():
        strays, counts = np.unique(colours[is_stray], return_counts=True)
        colour, more = strays[counts.argmax()], f", nor are {len(strays) - 1} more" * (len(strays) > 1)
        row, column = np.argwhere(colours == colour)[0]
        raise SampleError(
            file,
            f"the colour #{colour:06x} {tuple(channels[row, column].tolist())}, first at x={column}, y={row}, is not "
            f"in options.palette{more}. Add it there, or to options.ignore_label{_blur(file)}",
        )
    return classes.astype(np.uint8)[places]


def _blur(file: str) -> str:
    return ". JPEG blurs a mask's values, so save masks as PNG" if file.lower().endswith((".jpg", ".jpeg")) else ""
