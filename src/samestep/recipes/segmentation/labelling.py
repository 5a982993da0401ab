"""What the masks of plain folders mean: the options `classes`, `ignore_label` and `palette`, taken together."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import ImageColor

from samestep import InputError
from samestep.kit import abridge
from samestep.recipes.segmentation.masks import IGNORE, ColourMap, LabelMap, MaskReader

logger = logging.getLogger(__name__)

_CAMVID = ("sky", "building", "pole", "road", "pavement", "tree", "sign", "fence", "car", "pedestrian", "bicyclist")


@dataclass(frozen=True)
class MaskOptions:
    classes: int | str | Sequence[str] | None
    ignored: Sequence[int | str]
    palette: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Labelling:
    classes: list[str]
    unscored: list[int]
    reader: MaskReader
    advice: str
    """For a class that has no pixels."""


def make_labelling(options: MaskOptions) -> Labelling:
    classes, ignored, palette = options.classes, list(options.ignored), options.palette
    if isinstance(classes, str):  # camvid, whose twelfth label marks what was left unlabelled
        is_replaced = palette is not None and not set(_CAMVID) <= set(palette)
        classes, ignored = (None, ignored) if is_replaced else (_CAMVID, [*ignored, len(_CAMVID)])
    names = _class_names(classes, palette)
    # A palette's other names are numbered on after the classes.
    numbered = [*names, *(name for name in palette or () if name not in names)]
    numbers = [
        label if isinstance(label, int) else numbered.index(label)
        for label in ignored
        if isinstance(label, int) or label in numbered
    ]
    colours = [label for label in ignored if isinstance(label, str) and label not in numbered]
    if colours and palette is None:
        raise InputError(f"'{colours[0]}' is no class, and a colour needs options.palette.", key="options.ignore_label")
    reader, advice = (
        _by_number(names, numbers) if palette is None else _by_colour(names, numbered, numbers, colours, palette)
    )
    unscored = [label for label in range(len(names)) if not reader.gives(label)]
    for label in unscored:
        logger.warning(
            "options.ignore_label holds %d, so the pixels of class '%s' are ignored, and it is not scored.",
            *(label, names[label]),
        )
    return Labelling(names, unscored, reader, advice)


def _class_names(classes: int | Sequence[str] | None, palette: Mapping[str, Any] | None) -> list[str]:
    if palette is not None:
        if isinstance(classes, int) and classes <= len(palette):
            classes = list(palette)[:classes]
        elif isinstance(classes, int) or classes is None or not set(classes) <= set(palette):
            if classes is not None:
                logger.warning(
                    "options.classes does not fit options.palette, whose classes are used: %s.", abridge(palette)
                )
            classes = list(palette)
    if classes is None:
        raise InputError(
            "this is needed for plain folders. Give the number of classes, or their names in the order of their "
            "labels, such as options.classes=[sky,road,car]; or for coloured masks, give options.palette.",
            key="options.classes",
        )
    if not 2 <= (count := classes if isinstance(classes, int) else len(classes)) <= IGNORE:
        raise InputError(
            f"there must be 2 to {IGNORE} classes, background included, not {count}.", key="options.classes"
        )
    names = [str(label) for label in range(count)] if isinstance(classes, int) else list(classes)
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"'{twice[0]}' is there twice. Give each class its own name.", key="options.classes")
    return names


def _by_number(names: list[str], ignored: list[int]) -> tuple[MaskReader, str]:
    told = (
        f"options.classes gives the labels 0 to {len(names) - 1}, "
        f"and options.ignore_label is {', '.join(map(str, ignored)) or 'empty'}"
    )
    advice = f"Its masks should hold each class's number: {told}. options.palette gives classes other values."
    if len(names) == 2 and 255 in ignored:
        advice = (
            f"255 is the ignored label. If the masks are black and white, and 255 is '{names[1]}', "
            "set options.ignore_label=null."
        )
    labels = {label: label for label in range(len(names))}
    return LabelMap(
        labels,
        ignored,
        f"{told}. For other values, give options.palette",
        takes_white=len(names) == 2 and 255 not in ignored,
    ), advice


def _by_colour(
    names: list[str], numbered: list[str], ignored: list[int], ignored_colours: list[str], palette: Mapping[str, Any]
) -> tuple[MaskReader, str]:
    labels: dict[int, int] = {}
    left_out = {_colour(colour, "options.ignore_label") for colour in ignored_colours}
    for label, name in enumerate(numbered):
        for colour in colours_of(palette, name):
            if labels.setdefault(colour, label) != label:
                text = f"#{colour:06x} is the colour of both '{numbered[labels[colour]]}' and '{name}'."
                raise InputError(text, key="options.palette")
            if label in ignored:
                left_out.add(colour)
            if label >= len(names) and colour not in left_out:
                text = f"'{name}' is not among options.classes. Add it there, or to options.ignore_label."
                raise InputError(text, key="options.palette")
    greys = [number for number in ignored if len(numbered) <= number <= 255]
    return ColourMap(labels | dict.fromkeys(left_out, IGNORE), greys), "Check its colour in options.palette."


def colours_of(palette: Mapping[str, Any], name: str) -> list[int]:
    """Each as 0xRRGGBB."""
    given = palette[name]
    is_one = not isinstance(given, list) or not given or (len(given) == 3 and all(type(part) is int for part in given))
    return [_colour(colour, f"options.palette.{name}") for colour in ([given] if is_one else given)]


def _colour(given: Any, key: str) -> int:
    try:
        parts = ImageColor.getrgb(given)[:3] if isinstance(given, str) else [given] * 3 if type(given) is int else given
        red, green, blue = bytes(parts)
    except (ValueError, TypeError):
        raise InputError(
            f'{given!r} is no colour. Write it as "#804080", with the quotation marks; '
            "as [128, 64, 128]; or as a grey value.",
            key=key,
        ) from None
    return red << 16 | green << 8 | blue
