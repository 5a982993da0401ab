"""The counters that a checkpoint holds, the best score, and an early end."""

import dataclasses
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import samestep
from harness import ROOT
from samestep.config.schema import EvalSettings
from samestep.engine.progress import Progress

STORED = ROOT / "tests" / "fixtures" / "format-1" / "run" / "checkpoints" / "step-00000005" / "state.safetensors"

# As the first release wrote them. None is at its default.
RELEASED = {
    "step": 7,
    "samples_seen": 56,
    "logged_step": 6,
    "evaluated_step": 4,
    "last_val": {"loss": 0.5},
    "best": {"step": 2, "monitor": "loss", "value": 0.25},
    "patience_mark": 0.3,
    "evaluations_without_gain": 1,
    "bad_samples": {"training": [9, 3]},
    "skips_in_a_row": {"main": 2},
    "skipped_updates": 3,
    "unlogged_sums": {0: {"loss": [2.0, 4.0]}, 1: {"loss": [3.0, 4.0]}},
    "latest_values": {"lr": 0.1},
}


@pytest.mark.parametrize("read", [lambda: RELEASED, lambda: samestep.load_weights(STORED)["progress"]])
def test_what_a_release_stored_is_stored_again_under_the_same_keys(read):
    progress = Progress.from_state_dict(read(), keeps=lambda position: True)
    assert read().items() <= progress.state_dict(progress.unlogged_sums).items()


def test_no_field_is_left_out_of_a_checkpoint():
    progress = Progress(**{field.name: {0: field.name} for field in dataclasses.fields(Progress)})
    assert (
        Progress.from_state_dict(progress.state_dict(progress.unlogged_sums), keeps=lambda position: True) == progress
    )


def test_a_process_takes_the_sums_of_its_own_positions():
    assert Progress.from_state_dict(RELEASED, keeps={1, 2}.__contains__).unlogged_sums == {1: {"loss": [3.0, 4.0]}}


def evaluate(scores, **settings):
    """Until the scores run out, or the run is over."""
    progress, settings = Progress(), EvalSettings(monitor="score", **settings)
    for progress.step, score in enumerate(scores, 1):
        progress.note_evaluation({"score": score}, settings)
        if progress.is_over(100, settings):
            break
    return progress


@given(st.lists(st.sampled_from([-1.0, 0.0, 0.5, 2.0, math.nan, math.inf, -math.inf])), st.sampled_from([min, max]))
def test_the_best_is_the_first_of_the_best_finite_scores(scores, choose):
    best = choose(filter(math.isfinite, scores), default=None)
    wanted = None if best is None else {"step": scores.index(best) + 1, "monitor": "score", "value": best}
    assert evaluate(scores, mode=choose.__name__).best == wanted


@pytest.mark.parametrize(
    ("scores", "settings", "last"),
    [
        ([1, 2, 2, 3, 1, 1, 9], {"patience": 2}, 6),
        ([1, math.nan, math.nan, 9], {"patience": 2}, 3),
        ([1, 1.5, 2, 9], {"patience": 2, "min_delta": 1}, 3),
        ([1, 1.75, 2.5, 3.25, 4, 4, 4, 9], {"patience": 2, "min_delta": 1}, 7),  # small gains add up
        ([1, 2, 3, 4], {"target": 3}, 3),
        ([4, 3, 2, 1], {"target": 3, "mode": "min"}, 2),
    ],
)
def test_an_early_end(scores, settings, last):
    assert evaluate(scores, **settings).step == last
