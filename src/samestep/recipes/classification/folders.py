"""From folders as people have them to class names and labelled files."""

import hashlib
import logging
import os
from dataclasses import dataclass
from pathlib import Path

import samestep
from samestep.kit import is_folder, normal_name, visible_entries
from samestep.recipes.common.images import IMAGE_EXTENSIONS, image_files

logger = logging.getLogger(__name__)

ByClass = dict[str, list[str]]
Samples = list[tuple[str, int]]

_TRAIN_NAMES = ("train", "training")
_VAL_NAMES = ("val", "valid", "validation")
_SPLIT_NAMES = (*_TRAIN_NAMES, *_VAL_NAMES, "test", "testing")
_LAYOUT = "It should hold a folder for each class, with that class's images inside."


@dataclass(frozen=True)
class Splits:
    classes: list[str]
    train: Samples
    val: Samples


def find_splits(data: Path, val_data: Path | None, val_share: float, split_seed: int) -> Splits:
    _require_folder(data, "options.data")
    train_folder = _train_folder(data)
    if val_data is not None:
        _require_folder(val_data, "options.val_data")
        # Another data set's own folder stands for its validation split.
        splits = [inner for inner in _named(val_data, _VAL_NAMES) if _subfolders(inner)]
        val_folder: Path | None = splits[0] if len(splits) == 1 else val_data
    else:
        val_folder = None if train_folder == data else _only(_named(data, _VAL_NAMES), "options.val_data")
    train = _training_classes(train_folder, val_folder)
    if val_folder is None:
        train, val = _hold_out(train, val_share, split_seed, train_folder)
    else:
        val = _validation_classes(val_folder, train, "options.val_data" if val_data else "options.data")
        if val_folder.samefile(train_folder):
            logger.warning("The validation folder is the training folder, so the scores are those of seen images.")
    classes = sorted(train)
    return Splits(classes, _labelled(train, classes), _labelled(val, classes))


def _require_folder(folder: Path, key: str) -> None:
    if not os.path.isdir(folder):  # noqa: PTH112 (never raises)
        problem = f"{folder} is not a folder" if os.path.lexists(folder) else f"there is no folder {folder}"
        raise samestep.InputError(f"{problem}. Point it at the folder that holds the images.", key=key)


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
    for inner in _subfolders(folder):
        if leave_out is not None and inner.samefile(leave_out):
            continue
        if inner.name.lower() in _SPLIT_NAMES and _subfolders(inner):
            raise samestep.InputError(
                f"{inner} looks like a split, but stands where a class should. Point options.data at a folder "
                "with train/ and val/, or options.data and options.val_data each at a folder of classes.",
                key=key,
            )
        found.setdefault(normal_name(inner.name), []).extend(image_files(inner))
    loose = sum(e.name.lower().endswith(IMAGE_EXTENSIONS) and not is_folder(e) for e in visible_entries(folder))
    if not any(found.values()):
        problem = "has images, but none in a class folder" if loose else f"has no images ({' '.join(IMAGE_EXTENSIONS)})"
        raise samestep.InputError(f"{folder} {problem}. {_LAYOUT}", key=key)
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


def _validation_classes(folder: Path, train: ByClass, key: str) -> ByClass:
    found = {name: files for name, files in _by_class(folder, key).items() if files}
    if unknown := [name for name in found if name not in train]:
        raise samestep.InputError(
            f"{folder} has the class {_quoted(unknown)}, which training lacks. "
            f"Rename or remove it, or add it to the training classes: {_quoted(sorted(train))}.",
            key=key,
        )
    if absent := [name for name in train if name not in found]:
        logger.warning("There are no validation images of %s.", _quoted(absent))
    return found


def _hold_out(images: ByClass, share: float, seed: int, root: Path) -> tuple[ByClass, ByClass]:
    """The same share of every class. Names decide, so neither a move nor a few new files reshuffle the split."""
    prefix = f"{root}{os.sep}"

    def lot(file: str) -> bytes:
        name = normal_name(file.removeprefix(prefix).replace(os.sep, "/"))
        return hashlib.blake2b(f"{seed}/{name}".encode(errors="surrogatepass"), digest_size=8).digest()

    train: ByClass = {}
    val: ByClass = {}
    for name, files in images.items():
        count = min(max(round(share * len(files)), 1), len(files) - 1)
        chosen = set(sorted(files, key=lot)[:count])
        train[name] = [file for file in files if file not in chosen]
        val[name] = [file for file in files if file in chosen]
    if not (held := sum(map(len, val.values()))):
        raise samestep.InputError(
            f"{root} has one image of each class, so none can be held out for validation. "
            "Add images, or name a validation folder in options.val_data.",
            key="options.data",
        )
    logger.info(
        "There is no validation folder, so %d of the %d images are held out (options.val_share, options.split_seed).",
        held,
        sum(map(len, images.values())),
    )
    return train, val


def _labelled(images: ByClass, classes: list[str]) -> Samples:
    return [(file, label) for label, name in enumerate(classes) for file in images.get(name, ())]


def _quoted(names: list[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(f"'{name}'" for name in names[:most]) + more
