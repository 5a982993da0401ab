"""A segmentation run's data and worst images, for the report and for `samestep eval`."""

import contextlib
import logging
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

import samestep
from samestep.kit import abridge
from samestep.recipes.common.images import decoded
from samestep.recipes.common.review import Notes, Part, Review, as_jpeg, short_names
from samestep.recipes.segmentation.masks import IGNORE
from samestep.recipes.segmentation.overlays import PALETTE, overlay, tinted
from samestep.recipes.segmentation.samples import TrainingSet, ValidationSet
from samestep.recipes.segmentation.sources import Layout, MaskFiles, Source
from samestep.recipes.segmentation.task import ImageResult

logger = logging.getLogger(__name__)

_MOST_IMAGES, _HEIGHT = 6, 240
_MASKS_TO_COUNT, _MASKS_TO_SEARCH, _PALETTES = 100, 500, 20


def _pixel_counts(source: Source, most: int) -> Iterator[np.ndarray]:
    """Of each label, in each of some evenly spread masks. One that cannot be read is named when it is used."""
    total = len(source.files)
    for number in range(count := min(most, total)):
        with contextlib.suppress(samestep.SampleError):
            yield np.bincount(source.labels(number * total // count).ravel(), minlength=IGNORE + 1)


def count_pixels(source: Source) -> list[int]:
    return sum(_pixel_counts(source, _MASKS_TO_COUNT), np.zeros(IGNORE + 1, int)).tolist()


def warn_of_empty_classes(source: Source, layout: Layout, advice: str) -> None:
    absent, seen = set(range(len(layout.classes))) - set(layout.unscored), 0
    for counts in _pixel_counts(source, _MASKS_TO_SEARCH):
        seen += 1
        if not (absent := absent - set(np.flatnonzero(counts).tolist())):
            return
    if seen:
        where = (
            "any training mask" if seen == len(source.files) else f"{seen} of the {len(source.files)} training masks"
        )
        names = abridge(f"'{layout.classes[label]}'" for label in sorted(absent))
        logger.warning("No pixel of the class %s was found in %s, so it would not be learnt. %s", names, where, advice)


def warn_of_shifting_palettes(source: MaskFiles) -> None:
    """An image editor numbers each file's colours anew, so one index then stands for different classes."""
    first: dict[bytes, tuple[int, str]] = {}
    for file in map(source.masks.__getitem__, range(0, len(source.masks), -(-len(source.masks) // _PALETTES))):
        with contextlib.suppress(samestep.SampleError), decoded(file) as image:
            if image.mode != "P":
                continue
            table, used = bytes(image.getpalette() or ()), np.unique(np.asarray(image)).tolist()
            for colour, index in {table[3 * index : 3 * index + 3]: index for index in used}.items():
                earlier, other = first.setdefault(colour, (index, file))
                if earlier != index and table[3 * earlier : 3 * earlier + 3] != colour:
                    logger.warning(
                        "The colour #%s is read as label %d in %s, but as %d in %s. "
                        "If the colours tell the classes, give options.palette.",
                        *(colour.hex(), earlier, other, index, file),
                    )
                    return


class MaskReview(Review):
    def __init__(self, notes: Notes, classes: list[str], sets: Mapping[str, TrainingSet | ValidationSet]) -> None:
        super().__init__(notes)
        self._classes, self._sets = classes, sets

    def of_data(self) -> Part:
        counts = {split: count_pixels(own.source) for split, own in self._sets.items()}
        return {
            "classes": [*self._classes, "(ignored)"],
            "unit": "pixels",
            "caption": f", in up to {_MASKS_TO_COUNT} masks of each split",
            "counts": {split: [*own[: len(self._classes)], own[IGNORE]] for split, own in counts.items()},
        }

    def of_batch(self, batch: tuple[Tensor, Tensor]) -> Part:
        pairs = (torch.cat([image, tinted(image, labels)], dim=-2) for image, labels in zip(*batch, strict=True))
        pictures = [{"jpeg": as_jpeg(pair.movedim(0, -1).numpy(), 2 * _HEIGHT), "lines": []} for pair in pairs]
        return {"pictures": pictures, "legend": self._legend()}

    def _legend(self) -> list[tuple[str, int]]:
        return [
            (name, int.from_bytes(bytes(PALETTE[n].round().byte().tolist()))) for n, name in enumerate(self._classes)
        ]

    def of_results(self, results: tuple[Tensor, list[ImageResult]], split: str) -> Part:
        confusion, images = results
        worst = sorted((image for image in images if image.accuracy < 1), key=lambda image: image.accuracy)[
            :_MOST_IMAGES
        ]
        names = short_names([image.file for image in worst], [image.file for image in images])
        pictures = [
            {
                "jpeg": self._picture(split, image),
                "name": name,
                "lines": [f"{1 - image.accuracy:.1%} of its pixels are wrong"],
            }
            for image, name in zip(worst, names, strict=True)
        ]
        return {
            "classes": self._classes,
            "unit": "pixels",
            "confusion": [[a, b, int(confusion[a, b])] for a, b in confusion.nonzero().tolist()],
            "caption": "The worst images, each with the prediction and then the truth. Ignored pixels are dark.",
            "pictures": pictures,
            "legend": self._legend(),
            "is_wide": True,
        }

    def _picture(self, split: str, result: ImageResult) -> str | None:
        """Where the data is split among hosts, this one may have another image at that index, or none."""
        data = self._sets[split]
        if result.index >= len(data) or data.source.files[result.index] != result.file:
            return None
        try:
            sample = data[result.index]
        except samestep.SampleError:
            return None
        image, labels = (torch.tensor(sample[key][:: result.stride, :: result.stride]) for key in ("image", "label"))
        predicted = torch.frombuffer(bytearray(zlib.decompress(result.predicted)), dtype=torch.uint8).view(labels.shape)
        return as_jpeg(overlay(image.movedim(-1, 0), predicted, labels).movedim(0, -1).numpy(), _HEIGHT)

    def rows(self, results: tuple[Tensor, list[ImageResult]]) -> list[dict[str, Any]]:
        return [
            {"input": image.file, **{key: round(value, 6) for key, value in image.scores.items()}}
            for image in results[1]
        ]
