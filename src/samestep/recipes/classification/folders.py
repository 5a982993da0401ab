"""From folders as people have them to class names and labelled files."""

import hashlib
import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import samestep
from samestep.kit import Listing, is_folder, normal_name, visible_entries
from samestep.recipes.common.images import IMAGE_EXTENSIONS, IMAGES

logger = logging.getLogger(__name__)

ByClass = dict[str, list[str]]
Samples = list[tuple[str, Any]]

_TRAIN_NAMES = ("train", "training")
_VAL_NAMES = ("val", "valid", "validation")
_TEST_NAMES = ("test", "testing")
_SPLIT_NAMES = (*_TRAIN_NAMES, *_VAL_NAMES, *_TEST_NAMES)
_LAYOUT = "It should hold a folder for each class, with that class's images inside."


@dataclass(frozen=True)
class Splits:
    classes: list[str]
    train: Samples
    val: Samples
    test: Samples = field(default_factory=list)


def find_splits(data: Path, val_data: Path | None, val_share: float, split_seed: int) -> Splits:
    _require_folder(data, "options.data")
    train_folder = _train_folder(data)
    if val_data is not None:
        val_folder: Path | None = _split_in(val_data, "val")
    else:
        val_folder = None if train_folder == data else _only(_named(data, _VAL_NAMES), "options.val_data")
    train = _training_classes(train_folder, val_folder)
    if val_folder is None:
        train, val = hold_out(train, val_share, split_seed, train_folder)
    else:
        val = _scored_classes(val_folder, list(train), "options.val_data" if val_data else "options.data")
    classes = sorted(train)
    return Splits(classes, _labelled(train, classes), _labelled(val, classes))


def training_only(data: Path) -> Splits:
    _require_folder(data, "options.data")
    train = _training_classes(_train_folder(data), None)
    return Splits(sorted(train), _labelled(train, sorted(train)), [])


def scored_images(folder: Path, classes: list[str], split: str) -> Samples:
    """`split` is val or test."""
    return _labelled(_scored_classes(_split_in(folder, split), classes, f"options.{split}_data"), classes)


def mention_unused_test(data: Path) -> None:
    if _train_folder(data) != data and (found := _named(data, _TEST_NAMES)):
        logger.info("%s is not used. To score it at the end, name it in options.test_data.", found[0])


def _split_in(folder: Path, split: str) -> Path:
    """A data set's own folder stands for its split."""
    _require_folder(folder, f"options.{split}_data")
    found = [inner for inner in _named(folder, _VAL_NAMES if split == "val" else _TEST_NAMES) if _subfolders(inner)]
    return found[0] if len(found) == 1 else folder


def _require_folder(folder: Path, key: str) -> None:
    if not os.path.isdir(folder):  # noqa: PTH112 (never raises)
        problem = f"{folder} is not a folder" if os.path.lexists(folder) else f"there is no folder {folder}"
        raise samestep.InputError(f"{problem}. Point it at the images' folder, or at a table of labels.", key=key)


def _subfolders(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in visible_entries(folder) if is_folder(entry)]


def _named(folder: Path, names: tuple[str, ...]) -> list[Path]:
    return [inner for inner in _subfolders(folder) if inner.name.lower() in names]


def _only(folders: list[Path], key: str) -> Path | None:
    if len(folders) > 1:
        raise samestep.InputError(
            f"{folders[0].parent} holds both '{folders[0].name}' and '{folders[1].name}'. "
            f"Name the one to use in {key}.",
            key="options.data",
        )
    return folders[0] if folders else None


def _train_folder(data: Path) -> Path:
    train = _only(_named(data, _TRAIN_NAMES), "options.data")
    if train is None:
        return data
    # Beside `bus` and `car`, a `train` without folders of its own is a class.
    has_other_classes = any(folder.name.lower() not in _SPLIT_NAMES for folder in _subfolders(data))
    return data if has_other_classes and not _subfolders(train) and not _named(data, _VAL_NAMES) else train


def _by_class(folder: Path, key: str, leave_out: Path | None = None) -> ByClass:
    found: ByClass = {}
    with Listing(IMAGES) as listing:
        for inner in _subfolders(folder):
            if leave_out is not None and inner.samefile(leave_out):
                continue
            if inner.name.lower() in _SPLIT_NAMES and _subfolders(inner):
                raise samestep.InputError(
                    f"{inner} looks like a split, but stands where a class should. Point options.data at a folder "
                    "with train/ and val/, or options.data and options.val_data each at a folder of classes.",
                    key=key,
                )
            found.setdefault(normal_name(inner.name), []).extend(listing.files(inner))
    loose = sum(e.name.lower().endswith(IMAGE_EXTENSIONS) and not is_folder(e) for e in visible_entries(folder))
    if not any(found.values()):
        problem = "has images, but none in a class folder" if loose else f"has no images ({' '.join(IMAGE_EXTENSIONS)})"
        tables = [file for place in (folder, folder.parent) for file in sorted(place.glob("*.csv"))]
        hint = f" If the labels are in a table, such as {tables[0]}, name that." if tables and loose else ""
        raise samestep.InputError(f"{folder} {problem}. {_LAYOUT}{hint}", key=key)
    if loose:
        logger.warning("%d image(s) in %s are in no class folder, and are not used.", loose, folder)
    return found


def _training_classes(folder: Path, val_folder: Path | None) -> ByClass:
    found = _by_class(folder, "options.data", leave_out=val_folder)
    if empty := [name for name, files in found.items() if not files]:
        raise samestep.InputError(
            f"in {folder}, there are no images of {_quoted(empty)}. Add some, or remove the folder.", key="options.data"
        )
    if len(found) < 2:
        raise samestep.InputError(
            f"{folder} has only the class {_quoted(list(found))}, and a classifier needs two. {_LAYOUT}",
            key="options.data",
        )
    return found


def _scored_classes(folder: Path, train: list[str], key: str) -> ByClass:
    found = {name: files for name, files in _by_class(folder, key).items() if files}
    if unknown := [name for name in found if name not in train]:
        raise samestep.InputError(
            f"{folder} has the class {_quoted(unknown)}, which training lacks. "
            f"Rename or remove it, or add it to the training classes: {_quoted(sorted(train))}.",
            key=key,
        )
    if absent := [name for name in train if name not in found]:
        logger.warning("There are no %s images of %s.", "test" if "test" in key else "validation", _quoted(absent))
    return found


def lot(name: str, seed: int) -> bytes:
    name = normal_name(name.replace(os.sep, "/"))
    return hashlib.blake2b(f"{seed}/{name}".encode(errors="surrogatepass"), digest_size=8).digest()


def hold_out(images: ByClass, share: float, seed: int, root: Path) -> tuple[ByClass, ByClass]:
    """The same share of every class. Names decide, so neither a move nor a few new files reshuffle the split."""
    prefix = f"{root}{os.sep}"
    train: ByClass = {}
    val: ByClass = {}
    for name, files in images.items():
        count = min(max(round(share * len(files)), 1), len(files) - 1)
        chosen = set(sorted(files, key=lambda file: lot(file.removeprefix(prefix), seed))[:count])
        train[name] = [file for file in files if file not in chosen]
        val[name] = [file for file in files if file in chosen]
    if not (held := sum(map(len, val.values()))):
        raise samestep.InputError(
            f"{root} has one image of each class, so none can be held out for validation. "
            "Add images, or name a validation folder in options.val_data.",
            key="options.data",
        )
    logger.info(
        "There is no validation data, so %d of the %d images are held out (options.val_share, options.split_seed).",
        held,
        sum(map(len, images.values())),
    )
    return train, val


def _labelled(images: ByClass, classes: list[str]) -> Samples:
    return [(file, label) for label, name in enumerate(classes) for file in images.get(name, ())]


def _quoted(names: list[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(f"'{name}'" for name in names[:most]) + more
