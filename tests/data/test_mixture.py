import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import samestep
from harness import Run
from samestep.data.sequences import Arrangement
from samestep.data.settings import ShuffleSettings
from tasks.sampled import Numbers, Plain, fit, mixture


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 9)), min_size=1, max_size=4), st.sampled_from([None, 4]))
def test_shares_hold_in_every_stretch_and_a_source_is_gone_through_before_it_repeats(sources, block):
    names = "abcd"[: len(sources)]
    lengths, weights = map(np.array, zip(*sources, strict=True))
    mixed = samestep.Mixture(dict(zip(names, map(range, lengths), strict=True)), dict(zip(names, weights, strict=True)))
    indices = mixed.sequence(Arrangement(0, ShuffleSettings(block=block), np.array([0, 0, 1]))).at(np.arange(600))
    owners = np.searchsorted(np.cumsum(lengths), indices, side="right")
    for owner, length in enumerate(lengths):
        drift = np.cumsum(owners == owner) - np.arange(1, 601) * weights[owner] / weights.sum()
        assert np.abs(drift).max() <= len(sources) / 2
        own = [mixed[index] for index in indices[owners == owner]]
        passes = [own[start : start + length] for start in range(0, len(own) - length + 1, length)]
        assert all(sorted(each) == list(range(length)) for each in passes)
        assert length < 10 or len(passes) < 2 or passes[0] != passes[1]


def test_the_log_counts_samples_and_passes_and_validation_takes_each_sample_once(tmp_path):
    task = fit(tmp_path, mixture(), job={"val": mixture()}, steps=20)
    assert [sum(number >= 100 for number in step) for step in task.steps()] == [3] * 20
    line = Run(tmp_path).metrics("train")[-1]
    assert (line["data/few/samples"], line["data/many/samples"], line["data/many/passes"]) == (60, 140, 2)
    assert Run(tmp_path).summary()["val"]["count"] == 79


def test_under_new_weights_each_source_goes_on_where_it_was(tmp_path):
    def train(weight, **more):
        data = samestep.Mixture({"a": Numbers(60), "b": Numbers(60, 100)}, {"a": weight, "b": 1 - weight})
        return fit(tmp_path, data, steps=12, **more).samples()

    seen = train(0.8, stop_at=6)
    with pytest.raises(samestep.InputError, match=r"a\.share: 0\.8 -> 0\.2"):
        train(0.2)
    seen += train(0.2, stop_at=9, accept_changes=True) + train(0.2)
    assert sorted(seen) == [*range(60), *range(100, 160)]


@pytest.mark.parametrize(
    ("sources", "weights", "message"),
    [
        ([range(3)], None, "takes two dicts"),
        ({"a": range(3)}, {"b": 1}, "but weights for b"),
        ({"a": range(3)}, {"a": float("nan")}, "finite number"),
        ({"a": range(3)}, {"a": 0}, "All weights"),
        ({"a": Plain(3)}, None, "needs map-style"),
        ({"a": Numbers(30), "b": []}, {"a": 1, "b": 1}, "'b' is empty"),
    ],
)
def test_bad_mixtures_are_named(sources, weights, message, tmp_path):
    with pytest.raises(samestep.InputError, match=message):
        fit(tmp_path, samestep.Mixture(sources, weights))
