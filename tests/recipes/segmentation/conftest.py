"""Small synthetic data in each layout: blocks of colour whose colour gives their class."""

import numpy as np
import pytest
from PIL import Image

from samestep.recipes.segmentation.recipe import build

TINY = {
    "size": 2,
    "network_path": [0, 1, 0],
    "stem_width": 4,
    "aspp_width": 4,
    "skip_width": 4,
    "decoder_width": 4,
    "crop_size": 33,
}


class Scenes:
    @staticmethod
    def save(file, values, mode=None):
        file.parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(np.asarray(values))
        if mode == "P":  # colours that have nothing to do with the indices
            image.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
        image.save(file)
        return file

    @classmethod
    def pair(cls, image, mask, labels=(0, 1, 2), size=(40, 48), seed=0, mode=None):
        """Writes both files, and returns the mask's values."""
        blocks = np.random.default_rng(seed).choice(labels, (-(-size[0] // 8), -(-size[1] // 8)))
        values = blocks.repeat(8, 0).repeat(8, 1)[: size[0], : size[1]].astype(np.uint8)
        cls.save(image, values[..., None] * np.array([90, 50, 170], np.uint8))
        if mask is not None:
            cls.save(mask, values, mode)
        return values

    @classmethod
    def folders(cls, root, train=4, val=3, **more):
        for split, count in (("train", train), ("val", val)):
            for number in range(count):
                cls.pair(root / split / f"{number}.png", root / f"{split}annot" / f"{number}.png", seed=number, **more)
        return root


@pytest.fixture(scope="session")
def scenes():
    return Scenes


@pytest.fixture
def folders(tmp_path):
    return Scenes.folders(tmp_path / "data")


@pytest.fixture
def tiny_job():
    return lambda data, **options: build(data, **{"classes": 3, **TINY, **options})


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
