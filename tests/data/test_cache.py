"""The cache of decoded samples."""

import functools
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import samestep
from harness import TASKS, assert_same_bits
from samestep.data.cache import SampleCache


@samestep.cached
def drawn(number, kind="float32"):
    CALLS.append(number)
    return np.random.default_rng(number).normal(size=(number % 5, 3)).astype(kind).T


CALLS = []


@given(
    st.lists(st.tuples(st.integers(0, 30), st.sampled_from(["uint8", "float64", "bool"]))),
    st.sampled_from([1, 5000, 10**6]),
)
def test_the_cache_never_changes_a_sample_and_keeps_to_its_size(requests, size):
    SampleCache.current = cache = SampleCache.create(size, b"x" * 16)
    try:
        for request in requests * 2:
            found = drawn(*request)
            np.testing.assert_array_equal(found, drawn.__wrapped__(*request), strict=True)
            found[...] = 1
        CALLS.clear()
        for request in requests:
            drawn(*request)
        assert Path(cache.address).stat().st_size <= max(size, 100) and not (size == 10**6 and CALLS)
    finally:
        SampleCache.current = None
        cache.close()


def test_only_what_follows_from_its_arguments_is_cached():
    with pytest.raises(samestep.InputError, match="top of a module"):
        samestep.cached(lambda: np.zeros(1))


def test_cached_functions_of_one_name_are_kept_apart(monkeypatch):
    def times(factor):
        return samestep.cached(functools.wraps(drawn)(lambda number: factor * np.full(1, number)))

    cache = SampleCache.create(10**5, b"x" * 16)
    monkeypatch.setattr(SampleCache, "current", cache)
    assert (times(2)(5), times(3)(5)) == (10, 15)
    cache.close()


def test_ranks_and_workers_share_one_cache(new_run, tmp_path):
    config = {
        "recipe": f"{TASKS / 'overlap.py'}:build",
        "epochs": 5,
        "batch_size": 10,
        "micro_batch_size": 5,
        "bitwise": True,
    }
    runs = {size: new_run(config, f"cache-{size}", cache=size) for size in ("1 MB", 0)}
    for size, run in runs.items():
        run.train("workers=1", nproc=2, env={"DECODE_LOG": tmp_path / f"{size}.txt"})
    decoded = {size: len((tmp_path / f"{size}.txt").read_text().split()) for size in runs}
    assert decoded[0] == 5 * 40 and 40 <= decoded["1 MB"] < 60  # two workers may meet at an epoch's end
    assert_same_bits(*runs.values())
