"""Reading a mask's numbers, and turning them into classes."""

from collections.abc import Iterable, Mapping
from pathlib import Path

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
    if values.ndim != 2:
        raise SampleError(
            file,
            f"this is a colour mask ({image.mode}). A mask holds one class number a pixel: "
            "convert it to a greyscale or palette PNG",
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


class LabelMap:
    """From the numbers in a data set's masks to classes and `IGNORE`."""

    def __init__(self, classes: Mapping[int, int], ignored: Iterable[int], advice: str) -> None:
        known = {**classes, **dict.fromkeys(ignored, IGNORE)}
        self._lowest = min(0, *known)
        self._table = np.full(max(255, *known) - self._lowest + 1, _UNKNOWN, np.int16)
        self._table[[number - self._lowest for number in known]] = list(known.values())
        self._advice = advice

    def apply(self, values: np.ndarray, file: str) -> np.ndarray:
        places = values.astype(np.int64) - self._lowest if self._lowest else values
        labels = self._table.take(places, mode="clip")
        if values.dtype != np.uint8:
            labels[(places < 0) | (places >= len(self._table))] = _UNKNOWN
        if labels.min() == _UNKNOWN:
            strays = np.unique(values[labels == _UNKNOWN]).tolist()
            more = f" (as are {len(strays) - 1} more, up to {strays[-1]})" if len(strays) > 1 else ""
            raise SampleError(file, f"the label {strays[0]} is out of range{more}: {self._advice}")
        return labels.astype(np.uint8)
