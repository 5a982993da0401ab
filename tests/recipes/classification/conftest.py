import csv

import numpy as np
import pytest
from PIL import Image

COLOURS = {"blue": (30, 60, 200), "dark red": (150, 20, 20), "grün": (40, 180, 60)}


@pytest.fixture
def pictures(tmp_path):
    """Eight noisy pictures of each of three colours, in `images/`. A row is a file's name and its colour."""
    rng, rows = np.random.default_rng(0), []
    (tmp_path / "images").mkdir()
    for number in range(24):
        name = list(COLOURS)[number % 3]
        pixels = rng.normal(COLOURS[name], 30, (40, 56, 3)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(tmp_path / "images" / f"{number:03d}.png")
        rows.append([f"images/{number:03d}.png", name])
    return rows


@pytest.fixture
def table(tmp_path):
    def write(rows, header=("file", "label"), name="labels.csv"):
        with (tmp_path / name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header, *rows])
        return tmp_path / name

    return write
