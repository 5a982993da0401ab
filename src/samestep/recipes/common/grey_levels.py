"""From 16 or 32 bits a pixel to 8. Pillow's own conversion clips at 255, which turns a 16-bit image white."""

import numpy as np
from PIL import ExifTags, Image

DARK = 1 / 16
"""An image that stays below this share of white looks black."""

_OVERSHOOT = 1.5  # resampling and sharpening leave values above white


def to_8_bits(image: Image.Image) -> tuple[Image.Image, str | None]:
    """With what is doubtful about the result, if anything is."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    low, peak = float(values.min()), float(values.max())
    white, is_usual = _white(image, values, peak)
    grey = np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    is_cut = peak > _OVERSHOOT * white or low < -DARK * white
    if is_usual and not is_cut and (low == peak == 0 or peak >= DARK * white):
        return Image.fromarray(grey), None
    return Image.fromarray(grey), f"its values run from {low:g} to {peak:g}; 0 is read as black, and {white:g} as white"


def _white(image: Image.Image, values: np.ndarray, peak: float) -> tuple[float, bool]:
    """The value that stands for white, and whether it is a usual one for this kind of file."""
    if image.mode != "F" and peak <= _OVERSHOOT * 65535:
        if getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (12,):
            return 4095, True
        # An image of 8 bits in a wider file would be wholly black. Any other keeps the scale of its neighbours.
        return (255, False) if 1 < peak <= 255 else (65535, True)
    # Floats state no range. A few hot pixels must not choose it.
    bright = float(np.quantile(values[values > 0], 0.99)) if peak > 1 else peak
    usual = next((level for level in (1, 255, 65535) if bright <= _OVERSHOOT * level), None)
    return (peak, False) if usual is None or (usual > 1 and peak < DARK * usual) else (usual, True)
