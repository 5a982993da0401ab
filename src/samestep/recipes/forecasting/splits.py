"""A downloaded data folder: which data set it holds, and where its scenes are."""

import os
from dataclasses import dataclass
from pathlib import Path

import samestep
from samestep.recipes.forecasting.versions import AV1, AV2, Version

# Argoverse 1 unpacks into train/data, val/data and test_obs/data.
SPLIT_FOLDERS = {"train": ("train",), "val": ("val",), "test": ("test", "test_obs")}
_LAYOUTS = "<id>.csv files (Argoverse 1), or <id>/scenario_<id>.parquet (Argoverse 2)"


def scene_id(file: Path) -> str:
    return file.stem.removeprefix("scenario_") if file.suffix == ".parquet" else file.stem


@dataclass(frozen=True)
class Split:
    name: str
    version: Version
    folder: Path
    entries: list[str]
    """The names of its CSV files or scenario folders."""

    def tracks_file(self, index: int) -> Path:
        entry = self.entries[index]
        return self.folder / entry if self.version == AV1 else self.folder / entry / f"scenario_{entry}.parquet"


def list_split(name: str, folder: Path) -> Split:
    try:
        with os.scandir(folder) as listing:
            entries = [entry for entry in listing if not entry.name.startswith((".", "~", "__"))]
    except OSError as error:
        raise samestep.InputError(f"Cannot list {folder}: {error.strerror}.") from None
    folders = sorted(entry.name for entry in entries if entry.is_dir())
    if any((folder / entry / f"scenario_{entry}.parquet").is_file() for entry in folders):
        return Split(name, AV2, folder, folders)
    if tables := [entry.name for entry in entries if entry.name.lower().endswith(".csv")]:
        return Split(name, AV1, folder, sorted(tables, key=lambda table: (len(table), table)))
    if "data" in folders:
        return list_split(name, folder / "data")
    raise samestep.InputError(f"{folder} holds no scenes. Expected {_LAYOUTS}.")


def find_splits(data: Path, names: tuple[str, ...]) -> dict[str, Split]:
    """Those of the named splits that are there; at least one, and all of one data set."""
    if not data.is_dir():
        raise samestep.InputError(f"There is no data folder {data}.")
    splits = {}
    for name in names:
        if folder := next((data / entry for entry in SPLIT_FOLDERS[name] if (data / entry).is_dir()), None):
            splits[name] = list_split(name, folder)
    if not splits:
        wanted = " or ".join(f"{name}/" for name in names)
        raise samestep.InputError(f"{data} has no folder {wanted}. Give the folder above the splits, with {_LAYOUTS}.")
    if len({split.version for split in splits.values()}) > 1:
        found = ", ".join(f"{name} is {split.version.title}" for name, split in splits.items())
        raise samestep.InputError(f"{data} mixes two data sets: {found}.")
    return splits
