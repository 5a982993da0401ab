"""Which images are trained on and which are scored, from folders or tables, and whether that is honest."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

import samestep
from samestep.kit import abridge, visible_entries
from samestep.recipes.classification import folders
from samestep.recipes.classification.folders import Samples, Splits
from samestep.recipes.classification.label_table import Columns, LabelTable, Target
from samestep.recipes.common.images import IMAGE_EXTENSIONS
from samestep.recipes.common.leaks import SIDES, warn_of_shared_files
from samestep.recipes.common.tables import is_table

logger = logging.getLogger(__name__)

_UNEVEN = 10


def find_data(
    data: Path, val_data: Path | None, test_data: Path | None, columns: Columns, val_share: float, split_seed: int
) -> tuple[Splits, Target]:
    others = {name: path for name, path in (("val", val_data), ("test", test_data)) if path is not None}
    _refuse_idle_options(columns, is_table(data), any(map(is_table, others.values())))
    table, groups = LabelTable(data, columns, "options.data") if is_table(data) else None, {}
    if table is not None:
        found = table.read()
        splits, groups = Splits(found.classes, found.samples, []), dict(found.groups)
    elif val_data is not None and is_table(val_data):
        splits = folders.training_only(data)
    else:
        splits = folders.find_splits(data, val_data, val_share, split_seed)
        others.pop("val", None)
    target = table.target if table else "class"

    for name, path in others.items():
        key = f"options.{name}_data"
        if is_table(path):
            found = LabelTable(path, columns if table else replace(columns, target="class"), key, table).read(
                splits.classes
            )
            samples = found.samples
            groups |= found.groups
        elif target == "class":
            samples = folders.scored_images(path, splits.classes, name)
        else:
            raise samestep.InputError(f"{path} is no table, and only a table can give {target}.", key=key)
        splits = replace(splits, val=samples) if name == "val" else replace(splits, test=samples)
    if not splits.val:
        splits = _hold_out(splits, target, groups, val_share, split_seed)
    if table is not None:
        _mention_unlisted(splits)
    elif test_data is None and val_data is None:
        folders.mention_unused_test(data)
    files = {split: [file for file, _ in own] for split in SIDES if (own := getattr(splits, split))}
    warn_of_shared_files(files)
    if groups:
        _warn_of_shared_groups(files, groups)
    return splits, target


def _refuse_idle_options(columns: Columns, trains_on_table: bool, scores_table: bool) -> None:
    for name, value in asdict(columns).items():
        needs_training = name in ("target", "group_column") or (name == "label_column" and not isinstance(value, str))
        if (
            value
            and (name, value) != ("target", "class")
            and not (trains_on_table or (scores_table and not needs_training))
        ):
            raise samestep.InputError(
                "this is for a table of labels, and options.data is a folder. Remove it, or name the table.",
                key=f"options.{name}",
            )


def _hold_out(splits: Splits, target: Target, groups: dict[str, str], share: float, seed: int) -> Splits:
    root = os.path.commonpath({os.path.dirname(file) for file, _ in splits.train})  # noqa: PTH120 (text is faster)
    if target == "class" and not groups:  # as from folders
        by_class: folders.ByClass = {name: [] for name in splits.classes}
        for file, label in splits.train:
            by_class[splits.classes[label]].append(file)
        held = {file for files in folders.hold_out(by_class, share, seed, Path(root))[1].values() for file in files}
    else:
        members: dict[str, Samples] = {}
        for sample in splits.train:
            members.setdefault(groups.get(sample[0]) or sample[0].removeprefix(root + os.sep), []).append(sample)
        ordered = [members[name] for name in sorted(members, key=lambda name: folders.lot(name, seed))]
        held = {file for group in _choose_groups(ordered, target, share) for file, _ in group}
        logger.info(
            "There is no validation data, so %d of the %d images are held out%s "
            "(options.val_share, options.split_seed).",
            *(len(held), len(splits.train), ", in whole groups" if groups else ""),
        )
    train, val = ([sample for sample in splits.train if (sample[0] in held) == side] for side in (False, True))
    if groups and target == "class" and (absent := set(splits.classes) - {splits.classes[label] for _, label in val}):
        logger.warning("No group with %s is held out, so there is no score of it.", abridge(map(repr, sorted(absent))))
    return replace(splits, train=train, val=val)


def _choose_groups(groups: list[Samples], target: Target, share: float) -> list[Samples]:
    """Takes each that brings the held-out counts nearer to their share, and leaves every class in training."""

    def count(samples: Iterable[tuple[str, object]]) -> Counter[int]:
        """Under -1 are all."""
        return Counter(label for _, value in samples for label in (-1, *_labels_in(value, target)))

    total, held = count(sample for group in groups for sample in group), Counter[int]()
    goal = {label: max(share * number, 1) for label, number in total.items()}
    chosen, possible = [], []
    for group in groups:
        own = count(group)
        if all(held[label] + number < total[label] for label, number in own.items()):
            possible.append(group)
            # The change in the sum of squared distances from the goals, each as a share of its goal.
            if sum(n * (2 * (held[label] - goal[label]) + n) / goal[label] for label, n in own.items()) < 0:
                chosen.append(group)
                held += own
    if not possible:
        raise samestep.InputError(
            "no image or group can be held out for validation, as training would be left without a class. "
            "Add images, or name validation data in options.val_data.",
            key="options.data",
        )
    return chosen or [min(possible, key=len)]


def _labels_in(value: object, target: Target) -> list[int]:
    return (
        [value] if isinstance(value, int) else np.flatnonzero(np.asarray(value)).tolist() if target == "labels" else []
    )


def _mention_unlisted(splits: Splits) -> None:
    listed = {file for file, _ in (*splits.train, *splits.val, *splits.test)}
    beside = (entry.path for folder in sorted(set(map(os.path.dirname, listed))) for entry in visible_entries(folder))
    if others := [file for file in beside if file not in listed and file.lower().endswith(IMAGE_EXTENSIONS)]:
        logger.info("%d image(s) beside the table's, such as %s, have no row and are not used.", len(others), others[0])


def _warn_of_shared_groups(files: dict[str, list[str]], groups: dict[str, str]) -> None:
    for first, second in itertools.combinations(files, 2):
        if shared := set(map(groups.get, files[first])) & set(map(groups.get, files[second])) - {None}:
            logger.warning(
                "%d group(s) are in both %s and %s, so the scores are too good: %s.",
                *(len(shared), SIDES[first], SIDES[second], abridge(sorted(map(repr, shared)))),
            )
    for split in (split for split, own in files.items() if own[0] not in groups):
        logger.warning(
            "The images of %s have no options.group_column, and may share groups with training.", SIDES[split]
        )


def class_counts(values: np.ndarray, num_classes: int) -> np.ndarray:
    return np.bincount(values, minlength=num_classes) if values.ndim == 1 else values.sum(0)


def balancing_weights(values: np.ndarray, num_classes: int) -> np.ndarray:
    """Each class is drawn equally often. An image with several labels counts as its rarest one."""
    rarity = 1 / class_counts(values, num_classes).clip(1)
    if values.ndim == 1:
        return rarity[values]
    weights = (values * rarity).max(1)
    return np.where(weights > 0, weights, 1 / (np.sum(weights == 0) or 1))  # having none is a class too


def point_out_uneven(values: np.ndarray, classes: Sequence[str]) -> None:
    counts = class_counts(values, len(classes))
    if counts.max() >= _UNEVEN * max(counts.min(), 1):
        logger.warning(
            "The classes are very uneven: training has %d images of '%s', and %d of '%s'. "
            "options.balance=true draws all classes equally often.",
            *(counts.max(), classes[int(counts.argmax())], counts.min(), classes[int(counts.argmin())]),
        )
