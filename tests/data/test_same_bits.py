"""Each kind of data and of sampling, on any number of processes and through resumes."""

import pytest

from harness import assert_close, assert_same_bits
from in_stages import alone, result, run_all, through_three_resumes
from tasks import sampled, sharded

NAMES = [*sampled.CASES, *sharded.CASES]
ALL_NAMES = [*NAMES, *sharded.STREAMS]


@pytest.fixture(scope="module")
def resumed(written, tmp_path_factory):
    return through_three_resumes(sharded, NAMES, written, tmp_path_factory.mktemp("resumed"))


@pytest.mark.parametrize("name", NAMES)
def test_the_same_bits_through_three_resumes_on_other_processes_and_workers(name, resumed, written, tmp_path):
    assert_same_bits(result(resumed, name), alone(sharded, name, written, tmp_path))


@pytest.mark.slow
def test_so_do_the_streams_of_webdataset_and_datasets(written, tmp_path):
    resumed = through_three_resumes(sharded, sharded.STREAMS, written, tmp_path / "resumed")
    for name in sharded.STREAMS:
        assert_same_bits(result(resumed, name), alone(sharded, name, written, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("processes", [1, 2, 3])
def test_the_same_bits_unbroken(processes, workers, written, tmp_path):
    run_all(sharded, ALL_NAMES, written, tmp_path / "several", processes, workers=workers)
    for name in ALL_NAMES:
        assert_same_bits(result(tmp_path / "several", name), alone(sharded, name, written, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["none", "full"])
def test_the_same_result_without_bitwise(sharding, written, tmp_path):
    run_all(sharded, NAMES, written, tmp_path / "several", 3, bitwise=False, sharding=sharding)
    for name in NAMES:
        assert_close(result(tmp_path / "several", name), alone(sharded, name, written, tmp_path, bitwise=False))
