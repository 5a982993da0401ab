"""Each kind of data and of sampling, on any number of processes and through resumes."""

import pytest

from harness import assert_close, assert_same_bits
from in_stages import alone, result, run_all, through_three_resumes
from tasks import sampled, sharded

NAMES = [*sampled.CASES, *sharded.CASES]
ALL_NAMES = [*NAMES, *sharded.STREAMS]
USUAL = ["warmup", "plain_stream", "split_stream", "stateful_stream", "weighted", "sorted_blocks", "parquet"]
USUAL += ["mixture_of_packed"]


@pytest.fixture(scope="module")
def resumed(written, tmp_path_factory):
    return through_three_resumes(sharded, USUAL, written, tmp_path_factory.mktemp("resumed"))


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("name", USUAL)
def test_the_same_bits_through_three_resumes_on_other_processes_and_workers(name, resumed, written, tmp_path):
    assert_same_bits(result(resumed, name), alone(sharded, name, written, tmp_path))


@pytest.mark.slow
def test_so_do_all_the_others(written, tmp_path):
    names = [name for name in ALL_NAMES if name not in USUAL]
    resumed = through_three_resumes(sharded, names, written, tmp_path / "resumed")
    for name in names:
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
