"""An Argoverse 1 scene's CSV file."""

from pathlib import Path

import numpy as np

import samestep
from samestep.recipes.forecasting.geometry import length
from samestep.recipes.forecasting.records import Tracks, spread
from samestep.recipes.forecasting.table import Table, read_table
from samestep.recipes.forecasting.versions import AV1

RADIUS_METRES = 80.0
_COLUMNS = ("TIMESTAMP", "TRACK_ID", "OBJECT_TYPE", "X", "Y", "CITY_NAME")
_RANKS = {"AGENT": 0, "AV": 1, "OTHERS": 2}


def read_tracks(path: Path, content: bytes) -> tuple[Tracks, str]:
    """All tracks in the order agent, AV, others, and the city."""
    try:
        table = read_table(content, _COLUMNS)
        cities = sorted({city.upper() for city in set(table.texts("CITY_NAME").tolist())})
        if len(cities) > 1:
            raise ValueError(f"CITY_NAME must be the same in every row, but it is {' and '.join(cities[:3])}")
        return _tracks(table), cities[0]
    except ValueError as error:
        raise samestep.SampleError(path, str(error)) from None


def _tracks(table: Table) -> Tracks:
    numbers = table.numbers("TIMESTAMP", "X", "Y")
    times, step = np.unique(numbers[0], return_inverse=True)
    ids, track = np.unique(table.texts("TRACK_ID"), return_inverse=True)
    ranks = _ranks(table, ids, track)
    _check_times(times, step[track == ranks.argmin()])

    points, shape = numbers[1:].T, (len(ids), AV1.steps)
    real, positions = spread(np.ones(len(step), bool), track, step, shape), spread(points, track, step, shape)
    if (clashes := (positions[track, step] != points).any(1)).any():
        row = int(clashes.argmax())
        raise ValueError(f"line {table.lines[row]}: track {ids[track[row]]} has another position at the same time")
    return Tracks(ids, real, positions, scored=ranks == 0).select(np.argsort(ranks, kind="stable"))


def near_agent(tracks: Tracks) -> Tracks:
    present = tracks.positions[:, AV1.observed_steps - 1]
    return tracks.select(length(present - present[0]) <= RADIUS_METRES)


def _ranks(table: Table, ids: np.ndarray, track: np.ndarray) -> np.ndarray:
    """Each track's place in the order of types."""
    kinds = table.texts("OBJECT_TYPE").tolist()
    row_ranks = np.array([_RANKS.get(kind.upper(), -1) for kind in kinds])
    if row_ranks.min() < 0:
        row = int(row_ranks.argmin())
        raise ValueError(f"line {table.lines[row]}: OBJECT_TYPE is {kinds[row]!r}, not AGENT, AV or OTHERS")
    ranks = np.full(len(ids), _RANKS["OTHERS"])
    np.minimum.at(ranks, track, row_ranks)
    agents = ids[ranks == 0]
    if len(agents) == 0:
        raise ValueError("the scene has no agent: no row has the OBJECT_TYPE AGENT")
    if len(agents) > 1:
        raise ValueError(f"the scene must have one AGENT, but {agents[0]} and {agents[1]} both have that type")
    return ranks


def _check_times(times: np.ndarray, agent_steps: np.ndarray) -> None:
    """A step is the rank of its time, so one time too many or too few would shift the present."""
    if len(times) in (AV1.observed_steps, AV1.steps):
        return
    if len(times) < len(agent_steps) and len(times) < AV1.steps:
        raise ValueError(
            f"the AGENT has {len(agent_steps)} rows, but TIMESTAMP has only {len(times)} distinct values, such as "
            f"{times[0]}. The timestamps were probably rounded, as a spreadsheet does. "
            "Use the original file, or save that column with all its decimals"
        )
    raise ValueError(
        f"TIMESTAMP has {len(times)} distinct values, but a scene has {AV1.steps}, "
        f"or {AV1.observed_steps} without its future"
    )
