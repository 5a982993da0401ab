"""The checkpoint before a skipped update or a spike outlasts pruning."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import samestep
from harness import Run
from samestep.logs.spikes import SpikeWatch, find_spikes
from small_tasks import DATA, Fit


class Stumbling(Fit):
    def loss(self, batch):
        return super().loss(batch) * {5: np.nan, 13: np.nan, 14: np.nan, 21: np.nan, 32: 100}.get(self.step, 1)


@pytest.mark.parametrize(
    ("settings", "saved"),
    [({}, [12, 20, 44]), ({"keep_before_skips": 0, "keep_before_spikes": 1}, [28, 44])],
    ids=["skips", "spikes"],
)
def test_the_latest_are_spared_also_across_a_resume_and_in_a_mirror(settings, saved, tmp_path):
    checkpoint = {"every": 4, "keep": 1, "mirror": str(tmp_path / "mirror"), **settings}
    config = {"steps": 44, "batch_size": 8, "workers": 0, "log": {"every": 3}, "checkpoint": checkpoint}
    for stop_at in (24, 40, None):
        samestep.Trainer(samestep.Job(Stumbling(), DATA), config, tmp_path / "run").fit(stop_at=stop_at)
    # The last line is at step 44, so nothing is undecided. A mirror that is slow passes some checkpoints over.
    assert Run(tmp_path / "run").saved_steps() == saved
    assert 44 in (mirrored := Run(tmp_path / "mirror").saved_steps()) and len(mirrored) > 1


@given(st.lists(st.sampled_from([1.0, 1.01, 1.02, 0.99, 1.5, 3.0, 40.0]), max_size=80))
def test_a_run_and_its_report_see_the_same_spikes(losses):
    watch = SpikeWatch()
    live = [place for place, loss in enumerate(losses) if watch.is_spike({"loss": loss})]
    assert live == [place for place, _ in find_spikes(np.array(losses))]


def test_noise_is_no_spike():
    losses = 2 + np.exp(-np.arange(20_000) / 3000) + np.random.default_rng(0).normal(0, 0.03, 20_000)
    losses[12_345] += 0.6
    assert [place for place, _ in find_spikes(losses)] == [12_345]
