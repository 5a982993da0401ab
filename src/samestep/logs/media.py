"""Pictures, histograms and text that a task logs."""

import contextlib
import io
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.errors import InputError
from samestep.task import Task, context_of

_MOST_IMAGES = 64
_BINS = 64
_MOST_CHARACTERS = 100_000

Media = dict[tuple[str, str], Any]
"""By kind and name."""


class MediaBuffer:
    """Keeps the first of each name, so that what is logged does not depend on which process saw what."""

    def __init__(self) -> None:
        self._media: Media = {}

    def __bool__(self) -> bool:
        return bool(self._media)

    def add(self, kind: str, name: str, values: Any) -> None:
        if (kind, name) not in self._media:
            self._media[kind, name] = _ENCODERS[kind](name, values)

    def take(self) -> Media:
        media, self._media = self._media, {}
        return media

    @contextlib.contextmanager
    def attached_to(self, task: Task) -> Iterator[None]:
        context = context_of(task)
        earlier, context.media_sink = context.media_sink, self.add
        try:
            yield
        finally:
            context.media_sink = earlier


def first_of_each(earlier: Media, later: Media) -> Media:
    return earlier | {key: item for key, item in later.items() if key not in earlier}


def encode_png(name: str, images: Tensor) -> bytes:
    from PIL import Image

    batch = torch.as_tensor(images).detach()
    batch = batch.reshape((1,) * (4 - batch.dim()) + batch.shape) if 2 <= batch.dim() <= 4 else batch
    if batch.dim() != 4 or batch.shape[1] not in (1, 3, 4) or batch.numel() == 0:
        raise InputError(
            f"log_image('{name}') got a tensor of shape {tuple(images.shape)}. "
            "It takes H×W, C×H×W or N×C×H×W with 1, 3 or 4 channels."
        )
    batch = batch[:_MOST_IMAGES].cpu()
    if batch.dtype != torch.uint8:
        batch = batch.float().nan_to_num().clamp(0, 1).mul(255).round().to(torch.uint8)
    count, channels, height, width = batch.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    grid = np.zeros((rows * (height + 2) - 2, columns * (width + 2) - 2, channels), np.uint8)
    for number, image in enumerate(batch.permute(0, 2, 3, 1).numpy()):
        top, left = number // columns * (height + 2), number % columns * (width + 2)
        grid[top : top + height, left : left + width] = image
    file = io.BytesIO()
    Image.fromarray(grid[..., 0] if channels == 1 else grid).save(file, "PNG", compress_level=3)
    return file.getvalue()


def plain_text(name: str, given: Any) -> dict[str, str]:
    parts = list(given) if isinstance(given, list | tuple) else [given]
    if odd := [part for part in parts if not isinstance(part, str)]:
        raise InputError(f"log_text('{name}') got a {type(odd[0]).__name__}. It takes text, or a list of texts.")
    text = "\n\n".join(parts).encode(errors="backslashreplace").decode()  # a model may emit half a character
    return {"text": text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "…"}


def histogram(values: Tensor) -> dict[str, Any]:
    numbers = torch.as_tensor(values).detach().flatten().cpu().double().numpy()
    finite = numbers[np.isfinite(numbers)]
    try:
        counts, edges = np.histogram(finite, bins=_BINS)
    except ValueError:  # a range too narrow for its magnitude to be divided
        counts, edges = np.array([len(finite)]), np.array([finite.min(), finite.max()])
    return {"edges": edges.tolist(), "counts": counts.tolist(), "non_finite": len(numbers) - len(finite)}


_ENCODERS: dict[str, Callable[[str, Any], Any]] = {
    "image": encode_png,
    "histogram": lambda name, values: histogram(values),
    "text": plain_text,
}
