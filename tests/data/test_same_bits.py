"""Each way of sampling, and each kind of stream, on any number of processes and through resumes."""

import pytest

from harness import assert_close, assert_same_bits
from in_stages import alone, result, run_all, through_three_resumes
from tasks import sampled


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    return through_three_resumes(sampled, sampled.CASES, tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize("name", sampled.CASES)
def test_the_same_bits_through_three_resumes_on_other_processes_and_workers(name, resumed, tmp_path):
    assert_same_bits(result(resumed, name), alone(sampled, name, tmp_path, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("processes", [1, 2, 3])
def test_the_same_bits_unbroken(processes, workers, tmp_path):
    run_all(sampled, sampled.CASES, tmp_path, tmp_path / "several", processes, workers=workers)
    for name in sampled.CASES:
        assert_same_bits(result(tmp_path / "several", name), alone(sampled, name, tmp_path, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["none", "full"])
def test_the_same_result_without_bitwise(sharding, tmp_path):
    run_all(sampled, sampled.CASES, tmp_path, tmp_path / "several", 3, bitwise=False, sharding=sharding)
    for name in sampled.CASES:
        assert_close(result(tmp_path / "several", name), alone(sampled, name, tmp_path, tmp_path, bitwise=False))
