"""A downloaded data folder: which data set it holds, where its scenes are, and how one is read."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

import samestep
from samestep.recipes.forecasting import av1_map, av1_tracks, av2_files, cache
from samestep.recipes.forecasting.memo import Memo
from samestep.recipes.forecasting.records import AS_RECORDED, Lanes, Replay, Tracks, read_bytes
from samestep.recipes.forecasting.scene import Scene, make_scene
from samestep.recipes.forecasting.versions import AV1, AV2, Version

logger = logging.getLogger(__name__)

# Argoverse 1 unpacks into train/data, val/data and test_obs/data.
_SPLIT_FOLDERS = {"train": ("train",), "val": ("val",), "test": ("test", "test_obs")}
_LAYOUTS = "<id>.csv files (Argoverse 1), or <id>/scenario_<id>.parquet (Argoverse 2)"

Parsed = tuple[Tracks, Lanes | str | None]
"""All tracks, with Argoverse 2's lanes or the name of Argoverse 1's city."""


@dataclass(frozen=True)
class Split:
    name: str
    version: Version
    folder: Path
    entries: list[str]
    """The names of its CSV files or scenario folders."""

    def scene_id(self, index: int) -> str:
        return self.entries[index][: -len(".csv")] if self.version == AV1 else self.entries[index]

    def tracks_file(self, index: int) -> Path:
        entry = self.entries[index]
        return self.folder / entry if self.version == AV1 else self.folder / entry / f"scenario_{entry}.parquet"

    def map_file(self, index: int) -> Path:
        return self.folder / self.entries[index] / f"log_map_archive_{self.entries[index]}.json"


def _list_split(name: str, folder: Path) -> Split | None:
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
    return _list_split(name, folder / "data") if "data" in folders else None


def find_splits(data: Path, names: tuple[str, ...]) -> dict[str, Split]:
    """Those of the named splits that are there; at least one, and all of one data set."""
    if not data.is_dir():
        raise samestep.InputError(f"There is no data folder {data}.")
    splits = {}
    for name in names:
        if folder := next((data / entry for entry in _SPLIT_FOLDERS[name] if (data / entry).is_dir()), None):
            if (split := _list_split(name, folder)) is None:
                raise samestep.InputError(f"{folder} holds no scenes. Expected {_LAYOUTS}.")
            splits[name] = split
    if not splits:
        wanted = " or ".join(f"{name}/" for name in names)
        raise samestep.InputError(f"{data} has no folder {wanted}. Give the folder above the splits, with {_LAYOUTS}.")
    if len({split.version for split in splits.values()}) > 1:
        found = ", ".join(f"{name} is {split.version.title}" for name, split in splits.items())
        raise samestep.InputError(f"{data} mixes two data sets: {found}.")
    return splits


class Source:
    """Reads the scenes of `splits`, through the cache if there is one."""

    def __init__(
        self,
        data: Path,
        splits: tuple[str, ...] = tuple(_SPLIT_FOLDERS),
        *,
        maps: Path | None = None,
        use_map: bool = True,
        cache_folder: Path | None = None,
    ) -> None:
        self.splits = find_splits(data, splits)
        self.version = next(iter(self.splits.values())).version
        if maps is not None and (self.version == AV2 or not use_map):
            why = "each Argoverse 2 scenario brings its own map" if use_map else "the map is switched off"
            raise samestep.InputError(f"The maps in {maps} would not be used: {why}. Leave that setting out.")
        if self.version == AV2:
            av2_files.import_arrow()
        self._cities = _find_maps(data, maps) if self.version == AV1 and use_map else {}
        self.has_map = use_map and (self.version == AV2 or bool(self._cities))
        self._settings = repr((self.version, {name: city.digest() for name, city in self._cities.items()}))
        self._cache_folder = cache_folder
        self._has_warned = False
        self._parsed = Memo(max(len(split.entries) for split in self.splits.values()))
        if cache_folder is not None:
            try:
                cache_folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise samestep.InputError(f"Cannot make the cache folder {cache_folder}: {error.strerror}.") from None

    def read(self, split: Split, index: int, replay: Replay = AS_RECORDED, *, must_cache: bool = False) -> Scene:
        if replay != AS_RECORDED:  # a scene has too many replays for the cache, and they share the parsing
            parsed = self._parsed.get((split.name, index), lambda: self._parse(split, index, self._load(split, index)))
            return self._preprocess(split, index, parsed, replay)
        contents = self._load(split, index)
        if self._cache_folder is None:
            return self._preprocess(split, index, self._parse(split, index, contents), replay)
        kind = self.version.name if self.has_map else f"{self.version.name}-actors"
        entry = self._cache_folder / kind / split.name / f"{split.scene_id(index)}.safetensors"
        key = cache.make_key(f"{kind} {self._settings}", contents)
        if (scene := cache.load(entry, key)) is not None:
            return scene
        scene = self._preprocess(split, index, self._parse(split, index, contents), replay)
        try:
            cache.save(entry, key, scene)
        except OSError as error:
            problem = f"Cannot write to the cache {self._cache_folder}: {error.strerror}."
            if must_cache:
                raise samestep.RunError(problem) from None
            if not self._has_warned:
                logger.warning("%s Scenes that it lacks are preprocessed each time.", problem)
            self._has_warned = True
        return scene

    def _load(self, split: Split, index: int) -> list[bytes]:
        contents = [read_bytes(split.tracks_file(index), "the scene's file")]
        if self.version == AV2 and self.has_map:
            contents.append(read_bytes(split.map_file(index), "the scene's map"))
        return contents

    def _parse(self, split: Split, index: int, contents: list[bytes]) -> Parsed:
        if self.version == AV1:
            return av1_tracks.read_tracks(split.tracks_file(index), contents[0])
        tracks = av2_files.read_tracks(split.tracks_file(index), contents[0])
        return tracks, av2_files.read_lanes(split.map_file(index), contents[1]) if self.has_map else None

    def _preprocess(self, split: Split, index: int, parsed: Parsed, replay: Replay) -> Scene:
        tracks, lanes, now = parsed[0].replayed(replay), parsed[1], self.version.observed_steps - 1
        if not tracks.real[0, now]:
            reason = f"the scene has no agent at its last observed step: track {tracks.ids[0]} has no row there"
            raise samestep.SampleError(split.tracks_file(index), reason)
        tracks = tracks.select(tracks.real[:, now])
        if isinstance(lanes, str):
            if self.has_map and lanes not in self._cities:
                reason = f"there is no map of its city {lanes}, only of {', '.join(self._cities)}"
                raise samestep.SampleError(split.tracks_file(index), reason)
            tracks = av1_tracks.near_agent(tracks)
            lanes = self._cities[lanes].around(tracks.positions[0, now]) if self.has_map else None
        elif lanes is not None:
            tracks = av2_files.near_lanes(tracks, lanes)
        return make_scene(self.version, tracks, lanes.backwards(self.version) if lanes and replay.backwards else lanes)


def _find_maps(data: Path, given: Path | None) -> dict[str, av1_map.CityMap]:
    root = given or data
    for folder in (root / "map_files", root / "hd_maps" / "map_files", root / "maps", root):
        if cities := av1_map.read_maps(folder):
            return cities
    if given is not None:
        raise samestep.InputError(f"There is no map in {given}. Expected files named {av1_map.MAP_PATTERN}.")
    return {}
