import pytest

from tasks import sharded


@pytest.fixture(scope="package", autouse=True)
def _caches_of_their_own(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder := tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_DATASETS_CACHE", str(folder))
        patch.setenv("HF_DATASETS_OFFLINE", "1")
        yield


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """The same 95 samples in each format."""
    return sharded.write_all(tmp_path_factory.mktemp("shards"))
