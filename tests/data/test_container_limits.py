"""Loader workers under real limits on open files, shared memory and processes."""

import os

import pytest

from harness import NOISY, TASKS, Command, assert_same_bits

BITWISE = {**NOISY, "bitwise": True}
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="setting this limit needs root")


def confined(run, *arguments, **limits):
    return Command(["train", run.config, *arguments, "--out", run.out], run.out.parent, limits, TASKS / "confined.py")


def test_a_step_with_more_tensors_than_open_files_keeps_its_workers(new_run, unbroken):
    settings = {"steps": 2, "batch_size": 90, "micro_batch_size": 1}
    run = new_run(BITWISE, **settings)
    assert "without loader workers" not in confined(run, "workers=1", OPEN_FILES=128).expect(0).output
    assert_same_bits(run, unbroken(BITWISE, **settings))


@pytest.mark.parametrize(
    ("limits", "workers", "advice"),
    [
        ({"OPEN_FILES": 64}, 20, "ulimit -n"),
        pytest.param({"SHARED_MEMORY": "16k"}, 2, "--shm-size", marks=[needs_root, pytest.mark.cluster]),
        pytest.param({"PROCESSES": 12}, 12, "room for 0 loader", marks=[needs_root, pytest.mark.cluster]),
        pytest.param({"PROCESSES": 24}, 12, "room for 1 loader", marks=[needs_root, pytest.mark.cluster]),
    ],
)
def test_the_same_batches_are_read_without_the_workers_that_do_not_fit(limits, workers, advice, new_run, unbroken):
    run = new_run(BITWISE)
    output = confined(run, f"workers={workers}", "timeout=20", **limits).expect(0, advice).output
    assert "Traceback" not in output, output
    assert_same_bits(run, unbroken(BITWISE))
