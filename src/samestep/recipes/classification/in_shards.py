"""Labelled images in WebDataset tar files, or in parquet files that hold the images themselves."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

import samestep
from samestep.kit import Selection, abridge, as_text, class_names, normal_name, read_column, suggest
from samestep.recipes.classification.data import Sample, Step, make_sample
from samestep.recipes.classification.label_table import Columns
from samestep.recipes.common.images import IMAGE_EXTENSIONS, HeldImage

logger = logging.getLogger(__name__)

_LABEL_NAMES = ("cls", "label", "labels", "class", "fine_label")
_TAR = re.compile(r"\.(tar(\.\w+)?|tgz)$", re.IGNORECASE)


def is_shards(place: Path | str | None) -> bool:
    """A parquet file that only names its images is a table."""
    if not isinstance(place, Path):
        return place is not None
    if not place.exists():
        return bool(re.search(r"[*?\[{]", str(place)))
    if place.is_file() and place.suffix.lower() == ".parquet":
        try:
            import pyarrow.parquet

            return any("binary" in str(kind) for kind in pyarrow.parquet.read_schema(place).types)
        except (ImportError, OSError, ValueError):  # reading it as a table says what is wrong
            return False
    return place.is_file() and bool(_TAR.search(place.name))


def _content(value: Any) -> bytes | None:
    value = value.get("bytes") if isinstance(value, dict) else value  # as `datasets` stores an image
    return value if isinstance(value, bytes) else None


def _name(label: Any) -> str | None:
    return None if label is None else normal_name(as_text(label).strip()) or None


class LabelledShards:
    def __init__(self, place: Path | str, columns: Columns, key: str) -> None:
        self.shards = samestep.Shards(place, dict)
        if not len(self.shards):
            raise samestep.InputError(f"{place} holds no samples.", key=key)
        first = self._first_sample(key)
        self._is_tar = "__key__" in first
        self._image = self._column(first, columns.image_column, "image", self._image_columns(first))
        assert isinstance(columns.label_column, str | None)
        self._label = self._column(first, columns.label_column, "label", [n for n in _LABEL_NAMES if n in first])
        if isinstance(first[self._label], list | dict | float):
            raise samestep.InputError(
                f"'{self._label}' is {first[self._label]!r:.40}, and a class is a name or a whole number.",
                key="options.label_column",
            )
        self._any_image = self._is_tar and columns.image_column is None  # some may be JPEG and some PNG
        self._meanings = {str(n): name for n, name in enumerate(class_names(self.shards, self._label) or ())}
        self._found: dict[str | None, int] = {}
        labels = (self._class_of(label) for label in read_column(place, self._label))
        self._codes = np.fromiter((self._found.setdefault(name, len(self._found)) for name in labels), np.int32)

    def _first_sample(self, key: str) -> dict[str, Any]:
        """The fullest of the first few that can be read."""
        samples, fault = [], None
        for index in range(min(len(self.shards), 8)):
            try:
                samples.append(self.shards[index])
            except samestep.SampleError as error:
                fault = fault or error
        if not samples:
            raise samestep.InputError(f"cannot read {fault}", key=key)
        return max(samples, key=len)

    def _image_columns(self, sample: dict[str, Any]) -> list[str]:
        held = [name for name, value in sample.items() if _content(value) is not None]
        return [name for name in held if f".{name}".endswith(IMAGE_EXTENSIONS)] if self._is_tar else held

    def _column(self, sample: dict[str, Any], given: str | None, role: str, likely: list[str]) -> str:
        names = [name for name in sample if name != "__key__"]
        if given in names or (given is None and likely):
            return given or likely[0]
        problem = f"it is not clear which holds the {role}" if given is None else f"there is no '{given}'"
        raise samestep.InputError(
            f"in {self.shards.locate(0)}, {problem}. {suggest(given or '', names)}", key=f"options.{role}_column"
        )

    def _class_of(self, label: Any) -> str | None:
        name = _name(label)
        return self._meanings.get(name or "") if self._meanings else name

    def classes(self) -> list[str]:
        """Numbers keep their order, and any that `datasets` has named keep their places."""
        names = [name for name in self._found if name is not None]
        if self._meanings:
            return list(dict.fromkeys(self._meanings.values()))
        return sorted(names, key=int) if all(map(str.isdecimal, names)) else sorted(names)

    def labels(self, classes: list[str], key: str) -> np.ndarray:
        """A sample without one counts for the first class, and fails when it is read."""
        self._numbers = {name: number for number, name in enumerate(classes)}
        if unknown := [name for name in self._found if name is not None and name not in self._numbers]:
            raise samestep.InputError(
                f"it has the class {abridge(map(repr, unknown))}, which training lacks. "
                f"Those are {abridge(map(repr, classes), 8)}.",
                key=key,
            )
        return np.array([self._numbers.get(name or "", 0) for name in self._found], np.int32)[self._codes]

    def read(self, index: int) -> tuple[HeldImage, int]:
        sample, name = self.shards[index], self.shards.locate(index)
        column = next(iter(self._image_columns(sample)), self._image) if self._any_image else self._image
        if (content := _content(sample.get(column))) is None:
            raise samestep.SampleError(name, f"it has no image in '{column}'")
        if (label := self._class_of(sample.get(self._label))) is None:
            raise samestep.SampleError(name, f"it has no class in '{self._label}'")
        return HeldImage(name, content), self._numbers[label]


class _Names:
    def __init__(self, images: Selection) -> None:
        self._images = images

    def __getitem__(self, index: int) -> str | None:
        return self._images.locate(index)


class ShardImages(Selection):
    """As `Images`."""

    def __init__(self, source: LabelledShards, labels: np.ndarray, chosen: np.ndarray | None = None) -> None:
        super().__init__(source.shards, None if chosen is None else np.flatnonzero(chosen))
        self._read, self.files = source.read, _Names(self)
        self.labels = labels if chosen is None else labels[chosen]

    def prepared_by(self, crop: Callable[[str], np.ndarray], augment: Sequence[Step] = ()) -> "ShardImages":
        self._crop, self._augment = crop, augment
        return self

    def __getitem__(self, index: int) -> Sample:
        image, label = self._read(self.in_source(index))
        return make_sample(self._crop(image), self._augment, label, (index, str(image)))


def find_in_shards(
    places: Mapping[str, Path | str], columns: Columns, val_share: float, split_seed: int
) -> tuple[list[str], dict[str, ShardImages]]:
    """The classes, and the images of each split. `places` has train, and perhaps val and test."""
    keys = {split: "options.data" if split == "train" else f"options.{split}_data" for split in places}
    for name, value in asdict(columns).items():
        if value and not (name in ("image_column", "label_column") and isinstance(value, str)) and value != "class":
            raise samestep.InputError(
                "shards have one class for each image. This is for a table.", key=f"options.{name}"
            )
    for split in (split for split, place in places.items() if not is_shards(place)):
        raise samestep.InputError("where one split is in shards, all must be.", key=keys[split])
    sources = {split: LabelledShards(place, columns, keys[split]) for split, place in places.items()}
    if len(classes := sources["train"].classes()) < 2:
        raise samestep.InputError(f"it has only the classes {classes}, and a classifier needs two.", key="options.data")
    labels = {split: source.labels(classes, keys[split]) for split, source in sources.items()}
    sets = {split: ShardImages(source, labels[split]) for split, source in sources.items()}
    if "val" not in sets:
        held = _held_out(labels["train"], val_share, split_seed)
        sets["train"], sets["val"] = (ShardImages(sources["train"], labels["train"], own) for own in (~held, held))
    return classes, {split: sets[split] for split in ("train", "val", "test") if split in sets}


def _held_out(labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """The same share of every class."""
    order = np.random.RandomState(seed % 2**32).permutation(len(labels))  # NumPy keeps this generator as it is
    order, held = order[np.argsort(labels[order], kind="stable")], np.zeros(len(labels), bool)
    for own in np.split(order, np.cumsum(np.bincount(labels))[:-1]):
        held[own[: min(max(round(share * len(own)), 1), len(own) - 1)]] = True
    logger.info(
        "There is no validation data, so %d of the %d images are held out (options.val_share, options.split_seed).",
        *(held.sum(), len(held)),
    )
    return held
