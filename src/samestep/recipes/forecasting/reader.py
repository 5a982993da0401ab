"""From one scene's files to a `Scene`, in three stages that the cache and the replays can enter between."""

from dataclasses import dataclass
from pathlib import Path

import samestep
from samestep.recipes.forecasting import av1_tracks, av2_files
from samestep.recipes.forecasting.av1_map import CityMap
from samestep.recipes.forecasting.records import AS_RECORDED, Lanes, Replay, Tracks
from samestep.recipes.forecasting.scene import Scene, make_scene
from samestep.recipes.forecasting.splits import scene_id
from samestep.recipes.forecasting.versions import AV1, AV2, Version

Parsed = tuple[Tracks, Lanes | str | None]
"""All tracks, with Argoverse 2's lanes or the name of Argoverse 1's city."""


@dataclass(frozen=True, eq=False)
class Reader:
    """A scene is named by the file of its tracks."""

    version: Version
    has_map: bool
    cities: dict[str, CityMap]

    def read(self, file: Path) -> Scene:
        return self.preprocess(file, self.parse(file, self.load(file)))

    def load(self, file: Path) -> list[bytes]:
        contents = [_read_bytes(file, "the scene's file")]
        if self.version == AV2 and self.has_map:
            contents.append(_read_bytes(_map_file(file), "the scene's map"))
        return contents

    def parse(self, file: Path, contents: list[bytes]) -> Parsed:
        if self.version == AV1:
            return av1_tracks.read_tracks(file, contents[0])
        tracks = av2_files.read_tracks(file, contents[0])
        return tracks, av2_files.read_lanes(_map_file(file), contents[1]) if self.has_map else None

    def preprocess(self, file: Path, parsed: Parsed, replay: Replay = AS_RECORDED) -> Scene:
        tracks, lanes, now = parsed[0].replayed(replay), parsed[1], self.version.observed_steps - 1
        if not tracks.real[0, now]:
            if replay != AS_RECORDED:  # the new present falls in a gap of the agent's history, which is no fault
                return self.preprocess(file, parsed)
            reason = f"the scene has no agent at its last observed step: track {tracks.ids[0]} has no row there"
            raise samestep.SampleError(file, reason)
        tracks = tracks.select(tracks.real[:, now])
        if isinstance(lanes, str):
            if self.has_map and lanes not in self.cities:
                reason = f"there is no map of its city {lanes}, only of {', '.join(self.cities)}"
                raise samestep.SampleError(file, reason)
            tracks = av1_tracks.near_agent(tracks)
            lanes = self.cities[lanes].around(tracks.positions[0, now]) if self.has_map else None
        elif lanes is not None:
            tracks = av2_files.near_lanes(tracks, lanes)
        return make_scene(self.version, tracks, lanes.backwards(self.version) if lanes and replay.backwards else lanes)


def _map_file(file: Path) -> Path:
    return file.with_name(f"log_map_archive_{scene_id(file)}.json")


def _read_bytes(path: Path, role: str) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise samestep.SampleError(path, f"{role} is missing") from None
    except OSError as error:
        raise samestep.SampleError(path, f"{role} cannot be read ({error.strerror})") from None
