"""Made-up weather in the real format, to try the recipe without the 8.8 TB.

Each sample has two decoys: a cold storm with a cyclone's pressure and winds, and a still patch as damp as a river.
"""

import datetime
from collections.abc import Callable
from pathlib import Path

import numpy as np

from samestep.recipes.climate import layout
from samestep.recipes.climate.stats import write_stats

NOTICE = "Made-up data, written by `samestep climate synthesize`. It is no climate simulation."

# Each channel's typical value, and the size of one unit of anomaly, in CAM5's units.
_SCALES = {
    "TMQ": (40, 6), "U850": (2, 7), "V850": (0, 6), "UBOT": (0, 5), "VBOT": (0, 4), "QREFHT": (0.012, 0.0015),
    "PS": (98500, 700), "PSL": (101200, 700), "T200": (218, 2), "T500": (260, 3), "PRECT": (1e-7, 2e-8),
    "TS": (290, 5), "TREFHT": (289, 5), "Z1000": (120, 25), "Z200": (11900, 120), "ZBOT": (62, 1),
}  # fmt: skip
_CYCLONE, _RIVER = layout.CLASSES.index("cyclone"), layout.CLASSES.index("river")


class _Weather:
    """Anomalies and labels of one snapshot. Lengths are shares of the shorter side."""

    def __init__(self, height: int, width: int, random: np.random.Generator) -> None:
        self._random = random
        self._y, self._x = np.mgrid[:height, :width].astype(np.float32) / min(height, width)
        self.labels = np.zeros((height, width), np.int64)
        self.anomalies = {name: self._background() for name in layout.CHANNELS}

    def _background(self) -> np.ndarray:
        """A few long waves, and noise."""
        across, down, phase = self._random.uniform(-8, 8, (3, 4, 1))
        waves = np.sin(down * self._y[:, 0] + phase).T @ np.sin(across * self._x[0] - phase)
        return np.float32(0.3 * waves) + 0.15 * self._random.standard_normal(waves.shape, np.float32)

    def _offsets(self) -> tuple[np.ndarray, np.ndarray]:
        """From a random centre, away from the edges."""
        row, column = self._random.uniform(0.15, 0.85, 2)
        return self._y - row * self._y.max(), self._x - column * self._x.max()

    def _add(self, pattern: np.ndarray, **strengths: float) -> None:
        for name, strength in strengths.items():
            self.anomalies[name] += strength * pattern

    def add_storm(self, *, is_tropical: bool) -> None:
        radius = self._random.uniform(0.08, 0.13)
        dy, dx = (offset / radius for offset in self._offsets())
        core = 0.5 ** (dx**2 + dy**2)
        self._add(core, PS=-3, PSL=-3, Z1000=-3, PRECT=2)
        self._add(-dy * core, U850=4, UBOT=3)
        self._add(dx * core, V850=4, VBOT=3)
        if is_tropical:
            self._add(core, T200=3, T500=3, Z200=2, TMQ=2, QREFHT=2)
            self.labels[core > 0.5] = _CYCLONE
        else:
            self._add(core, T500=-1.5, TS=-1, TREFHT=-1)

    def add_moisture(self, *, is_river: bool) -> None:
        length, breadth = self._random.uniform((0.3, 0.06), (0.5, 0.09)) if is_river else (0.16, 0.12)
        angle, bend = self._random.uniform((-1, -0.8), (1, 0.8))
        dy, dx = self._offsets()
        along, across = dx * np.cos(angle) + dy * np.sin(angle), dy * np.cos(angle) - dx * np.sin(angle)
        band = 0.5 ** ((along / length) ** 4 + ((across - bend * along**2) / breadth) ** 2)
        self._add(band, TMQ=3, QREFHT=3)
        if is_river:
            self._add(band, PRECT=3, U850=3 * np.cos(angle), V850=3 * np.sin(angle), UBOT=2 * np.cos(angle))
            self.labels[band > 0.5] = _RIVER


def make_sample(height: int, width: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Fields (H×W×16) and labels (H×W). As in the real data, some samples have no cyclone."""
    weather = _Weather(height, width, random)
    weather.add_moisture(is_river=False)
    weather.add_storm(is_tropical=False)
    for _ in range(random.integers(1, 3)):
        weather.add_moisture(is_river=True)
    for _ in range(random.choice(3, p=(0.1, 0.5, 0.4))):
        weather.add_storm(is_tropical=True)
    fields = [_SCALES[name][0] + _SCALES[name][1] * weather.anomalies[name] for name in layout.CHANNELS]
    return np.stack(fields, 2).astype(np.float32), weather.labels


def write_set(
    root: Path,
    counts: dict[str, int],
    size: tuple[int, int],
    seed: int = 0,
    report: Callable[[int, int], None] | None = None,
) -> None:
    """`counts` gives each split's number of samples. stats.h5 comes last, so a set cut short is never trained on."""
    h5py, done = layout.require("h5py"), 0
    root.mkdir(parents=True, exist_ok=True)
    (root / "SYNTHETIC.txt").write_text(NOTICE + "\n")
    for run, (split, count) in enumerate(counts.items(), 1):
        (root / split).mkdir()
        for number in range(count):
            day = datetime.date(2000, 1, 1) + datetime.timedelta(number // 8)
            fields, labels = make_sample(*size, np.random.default_rng([seed, run, number]))
            with h5py.File(root / split / f"data-{day}-{number % 8:02d}-{run}.h5", "w", locking=False) as file:
                file[layout.FIELDS], file[layout.LABELS] = fields, labels
                file.attrs[layout.SYNTHETIC] = NOTICE
            done += 1
            if report is not None:
                report(done, sum(counts.values()))
    write_stats(root)
