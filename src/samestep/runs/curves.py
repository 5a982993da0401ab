"""A run's log as curves, thinned to what a chart can show."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from samestep.fileio.json_lines import parse_line
from samestep.runs.charts import Curve, Values

_MOST_POINTS = 400
_CHUNK_BYTES = 1 << 20


def _chunks(path: Path) -> Iterator[list[dict[str, Any]]]:
    """Many lines in one call of the parser take a third of the time."""
    if path.is_file():
        with path.open("rb") as file:
            while lines := file.readlines(_CHUNK_BYTES):
                try:
                    records = json.loads(b"[" + b",".join(lines) + b"]")
                except ValueError:  # a line that is being written, or that a kill cut short
                    records = map(parse_line, lines)
                yield [record for record in records if type(record) is dict]


def _numbers(values: list[Any]) -> Values:
    try:
        return np.array(values, dtype=np.float64).reshape(len(values))
    except (TypeError, ValueError):
        return np.array([value if isinstance(value, int | float) else np.nan for value in values], dtype=np.float64)


def read_series(metrics: Path, axis: str) -> dict[tuple[str, str], tuple[Values, Values]]:
    """For each split and name, the finite values and their places on the axis."""
    pieces: dict[tuple[str, str], list[Values]] = {}
    for chunk, split in ((chunk, split) for chunk in _chunks(metrics) for split in ("val", "train")):
        lines = [line for line in chunk if line.get("split") == split]
        places = _numbers([line.get(axis) for line in lines])
        for name in dict.fromkeys(itertools.chain.from_iterable(lines)):
            if name not in ("step", "split", "samples_seen"):
                both = np.stack([places, _numbers([line.get(name) for line in lines])])
                pieces.setdefault((split, name), []).append(both[:, (np.abs(both) < 1e300).all(0)])
    joined = {key: np.concatenate(own, 1) for key, own in pieces.items()}
    return {key: (both[0], both[1]) for key, both in joined.items() if both.size}


def thinned(label: str, number: int, x: Values, y: Values) -> Curve:
    """The mean of each stretch, with its range, so that a single spike still shows."""
    starts = np.unique(np.linspace(0, len(x), _MOST_POINTS, endpoint=False).astype(int))
    ends = np.r_[starts[1:], len(x)]
    means = np.add.reduceat(y, starts) / (ends - starts)
    return Curve(label, number, x[ends - 1], means, np.minimum.reduceat(y, starts), np.maximum.reduceat(y, starts))
