import shutil

import pytest

from samestep.recipes.climate.synthetic import write_set


@pytest.fixture(scope="session")
def tiny_set(tmp_path_factory):
    """Three steps of climate/small make an epoch. Read only."""
    root = tmp_path_factory.mktemp("climate") / "data"
    write_set(root, {"train": 25, "validation": 5}, (32, 48))
    return root


@pytest.fixture
def own_set(tiny_set, tmp_path):
    """A copy to damage."""
    return shutil.copytree(tiny_set, tmp_path / "data")
