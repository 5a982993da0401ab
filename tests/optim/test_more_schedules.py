"""`plateau`, `one_cycle` and `inverse_sqrt`, against PyTorch's and transformers' schedulers."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

import samestep
from harness import TASKS, Run, assert_same_bits
from samestep.optim.schedules import Plateau, rates_from_settings
from samestep.optim.settings import ScheduleSettings
from samestep.units import RunSize
from tasks.optimised import Regress, samples


def rates(total, **settings):
    schedule = rates_from_settings(ScheduleSettings(**settings), [0.5], RunSize(8, 10, total))
    return [schedule(step)[0] for step in range(total)]


def sgd():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)


def their_rates(scheduler, total):
    return [(scheduler.get_last_lr()[0], scheduler.optimizer.step(), scheduler.step())[0] for _ in range(total)]


@given(st.integers(8, 60), st.integers(20, 80), st.sampled_from([2, 25]))
def test_one_cycle_is_pytorchs(total, percent, divisor):
    theirs = OneCycleLR(sgd(), 0.5, total, pct_start=percent / 100, div_factor=divisor, cycle_momentum=False)
    mine = rates(total, name="one_cycle", peak_at=f"{percent}%", div_factor=divisor)
    assert mine == pytest.approx(their_rates(theirs, total))


@pytest.mark.slow
@pytest.mark.parametrize(("warmup", "timescale"), [(4, None), (4, 9), (0, 5)])
def test_inverse_sqrt_is_that_of_transformers_after_the_warmup(warmup, timescale):
    from transformers.optimization import get_inverse_sqrt_schedule

    theirs = their_rates(get_inverse_sqrt_schedule(sgd(), warmup, timescale), 30)
    assert rates(30, name="inverse_sqrt", warmup=warmup, timescale=timescale)[warmup:] == pytest.approx(theirs[warmup:])


@given(st.lists(st.integers(1, 9), max_size=30), st.integers(0, 2), st.integers(0, 2), st.sampled_from(["min", "max"]))
def test_plateau_is_pytorchs(scores, patience, cooldown, mode):
    shared = {"patience": patience, "cooldown": cooldown, "threshold": 0.13, "min_lr": 0.01}
    settings = ScheduleSettings(name="plateau", gamma=0.5, **shared)
    plateau, theirs = Plateau(settings, 0), ReduceLROnPlateau(sgd(), mode, 0.5, **shared)
    schedule = rates_from_settings(settings, [0.5], RunSize(8, 10, 100), plateau)
    for step, score in enumerate(scores):
        plateau.observe(step, score, mode == "min")
        theirs.step(score)
        assert schedule(step) == pytest.approx(theirs.get_last_lr())


PLATEAU = {"name": "plateau", "patience": 1, "gamma": 0.5, "threshold": 0.5}
CONFIG = {"steps": 12, "batch_size": 9, "micro_batch_size": 3, "workers": 0, "schedule": PLATEAU, "log": {"every": 1}}


def fit(out, val=9, **config):
    job = samestep.Job(Regress(), samples(20), samples(val) if val else None)
    samestep.Trainer(job, CONFIG | {"eval": {"every": 2}} | config, out).fit()
    return [line["lr"] for line in Run(out).metrics("train")]


def test_plateau_follows_the_evaluations_also_when_a_finished_run_is_extended(tmp_path):
    fit(tmp_path, steps=3), fit(tmp_path, steps=8)
    assert fit(tmp_path) == [1e-3] * 6 + [5e-4] * 4 + [2.5e-4] * 2
    with pytest.raises(samestep.InputError, match=r"would change its result:\n  eval\.every"):
        fit(tmp_path, eval={"every": 3})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"val": 0}, "need a validation set"),
        ({"eval": {"every": None}}, "follows the evaluations"),
        ({"schedule": "inverse_sqrt"}, "needs a warmup or a timescale"),
        ({"schedule": {"name": "one_cycle", "warmup": 2}}, "rises by itself"),
    ],
)
def test_mistakes(tmp_path, config, message):
    with pytest.raises(samestep.InputError, match=message):
        fit(tmp_path, **config)


@pytest.mark.slow
def test_plateau_has_the_same_bits_on_any_process_count(new_run, unbroken):
    config = CONFIG | {"recipe": f"{TASKS / 'optimised.py'}:build", "eval": {"every": 2}, "bitwise": True}
    run = new_run(config).train("--stop-at", 5, nproc=3, status=75).train("--stop-at", 8, nproc=2, status=75).train()
    assert_same_bits(run, unbroken(config))
    assert run.metrics("train")[-1]["lr"] < 1e-3
