"""Argoverse 1's vector maps: one XML file for each city."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

import samestep
from samestep.recipes.forecasting.av1_tracks import RADIUS_METRES
from samestep.recipes.forecasting.geometry import Polylines
from samestep.recipes.forecasting.records import Lanes
from samestep.recipes.forecasting.versions import AV1, LANE_SHAPE_CHANNELS, Version

_MAP_PATTERN = "pruned_argoverse_*_vector_map.xml"
_MAP_NAME = re.compile(r"pruned_argoverse_(([A-Za-z]+)_\d+)_vector_map\.xml")
_HALF_LANE_METRES = 1.9


@dataclass(frozen=True, eq=False)
class CityMap:
    lanes: Lanes
    boxes: np.ndarray
    """A row (xmin, ymin, xmax, ymax) for each lane."""

    def around(self, point: np.ndarray) -> Lanes:
        meets = (self.boxes[:, :2] <= point + RADIUS_METRES) & (self.boxes[:, 2:] >= point - RADIUS_METRES)
        return self.lanes.select(meets.all(1))

    def digest(self) -> str:
        lines = self.lanes.centrelines
        arrays = (lines.points, lines.counts, self.lanes.attributes, self.boxes)
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def refuse_unused_maps(given: Path | None, version: Version, uses_map: bool) -> None:
    if given is not None and (version != AV1 or not uses_map):
        why = "each Argoverse 2 scenario brings its own map" if uses_map else "the model takes actors alone"
        raise samestep.InputError(f"The maps in {given} would not be used: {why}. Leave that setting out.")


def find_maps(given: Path | None, *otherwise: Path) -> dict[str, CityMap]:
    """By city. A folder that was given must hold them."""
    for root in [given] if given else otherwise:
        for folder in (root / "map_files", root / "hd_maps" / "map_files", root / "maps", root):
            if cities := _read_maps(folder):
                return cities
    if given is not None:
        raise samestep.InputError(f"There is no map in {given}. Expected files named {_MAP_PATTERN}.")
    return {}


def _read_maps(folder: Path) -> dict[str, CityMap]:
    matches = [match for file in sorted(folder.glob(_MAP_PATTERN)) if (match := _MAP_NAME.fullmatch(file.name))]
    return {match[2].upper(): _read_city(folder / match[0], folder / match[1]) for match in matches}


def _read_city(file: Path, stem: Path) -> CityMap:
    try:
        ways = list(_ways(file))
    except (OSError, ElementTree.ParseError, ValueError) as error:
        raise samestep.InputError(f"Cannot read the map {file}: {error}.") from None
    except KeyError as error:
        raise samestep.InputError(f"Cannot read the map {file}: it lacks the attribute, tag or node {error}.") from None
    points = np.array([point for _, line, _ in ways for point in line], np.float64).reshape(-1, 2)
    if not np.isfinite(points).all():
        raise samestep.InputError(f"Cannot read the map {file}: a node's x or y is not a finite number.")
    lines = Polylines(points, np.array([len(line) for _, line, _ in ways], np.int64))
    attributes = np.array([flags for _, _, flags in ways], np.float32).reshape(
        -1, AV1.lane_channels - LANE_SHAPE_CHANNELS
    )
    low, high = np.minimum.reduceat(points, lines.firsts), np.maximum.reduceat(points, lines.firsts)
    boxes = np.concatenate([low - _HALF_LANE_METRES, high + _HALF_LANE_METRES], 1)
    listed = _listed_boxes(stem)
    for row, (lane_id, _, _) in enumerate(ways):
        boxes[row] = listed.get(lane_id, boxes[row])
    return CityMap(Lanes(lines, attributes), boxes)


def _ways(file: Path) -> Iterator[tuple[str, list[tuple[float, float]], list[bool]]]:
    nodes = {}
    for _, element in ElementTree.iterparse(file):
        if element.tag == "node":
            nodes[element.attrib["id"]] = (float(element.attrib["x"]), float(element.attrib["y"]))
            element.clear()
        elif element.tag == "way":
            tags = {tag.attrib["k"]: tag.attrib["v"] for tag in element.iterfind("tag")}
            flags = [
                *(tags["turn_direction"] == side for side in ("LEFT", "RIGHT")),
                *(tags[key] == "True" for key in ("has_traffic_control", "is_intersection")),
                *(tags[key] != "None" for key in ("l_neighbor_id", "r_neighbor_id")),
            ]
            if line := [nodes[child.attrib["ref"]] for child in element.iterfind("nd")]:
                yield element.attrib["lane_id"], line, flags
            element.clear()


def _listed_boxes(stem: Path) -> dict[str, np.ndarray]:
    """The download's own boxes by lane id, if its two files for them are there."""
    table, index = Path(f"{stem}_halluc_bbox_table.npy"), Path(f"{stem}_tableidx_to_laneid_map.json")
    if not (table.is_file() and index.is_file()):
        return {}
    try:
        boxes = np.load(table, allow_pickle=False).astype(np.float64)
        return {str(lane_id): boxes[int(row)].reshape(4) for row, lane_id in json.loads(index.read_bytes()).items()}
    except (OSError, ValueError, EOFError, IndexError, AttributeError) as error:
        raise samestep.InputError(
            f"Cannot read the lane boxes in {table} and {index.name}: {error}. Download them again, or remove them."
        ) from None
