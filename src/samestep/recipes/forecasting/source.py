"""A data folder's scenes, read through the cache."""

import logging
from pathlib import Path

import samestep
from samestep.recipes.forecasting import av2_files, cache
from samestep.recipes.forecasting.av1_map import find_maps, refuse_unused_maps
from samestep.recipes.forecasting.memo import Memo
from samestep.recipes.forecasting.reader import Reader
from samestep.recipes.forecasting.records import AS_RECORDED, Replay
from samestep.recipes.forecasting.scene import Scene
from samestep.recipes.forecasting.splits import SPLIT_FOLDERS, Split, find_splits, scene_id
from samestep.recipes.forecasting.versions import AV1, AV2

logger = logging.getLogger(__name__)


class Source:
    def __init__(
        self,
        data: Path,
        splits: tuple[str, ...] = tuple(SPLIT_FOLDERS),
        *,
        maps: Path | None = None,
        use_map: bool = True,
        cache_folder: Path | None = None,
    ) -> None:
        self.splits = find_splits(data, splits)
        self.version = next(iter(self.splits.values())).version
        refuse_unused_maps(maps, self.version, use_map)
        if self.version == AV2:
            av2_files.import_arrow()
        cities = find_maps(maps, data) if self.version == AV1 and use_map else {}
        self.has_map = use_map and (self.version == AV2 or bool(cities))
        self._reader = Reader(self.version, self.has_map, cities)
        self._settings = repr((self.version, {name: city.digest() for name, city in cities.items()}))
        self._cache_folder = cache_folder
        self._has_warned = False
        self._parsed = Memo(max(len(split.entries) for split in self.splits.values()))
        if cache_folder is not None:
            try:
                cache_folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise samestep.InputError(f"Cannot make the cache folder {cache_folder}: {error.strerror}.") from None

    def read(self, split: Split, index: int, replay: Replay = AS_RECORDED, *, must_cache: bool = False) -> Scene:
        reader, file = self._reader, split.tracks_file(index)
        if replay != AS_RECORDED:  # a scene has too many replays for the cache, and they share the parsing
            parsed = self._parsed.get(file, lambda: reader.parse(file, reader.load(file)))
            return reader.preprocess(file, parsed, replay)
        if self._cache_folder is None:
            return reader.read(file)
        contents = reader.load(file)
        kind = self.version.name if self.has_map else f"{self.version.name}-actors"
        entry = self._cache_folder / kind / split.name / f"{scene_id(file)}.safetensors"
        key = cache.make_key(f"{kind} {self._settings}", contents)
        if (scene := cache.load(entry, key)) is not None:
            return scene
        scene = reader.preprocess(file, reader.parse(file, contents))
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
