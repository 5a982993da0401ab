"""LAMB and the schedules, against MLPerf's formulas."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from samestep.config.check import check_config
from samestep.config.draft import read_source
from samestep.config.schema import Config
from samestep.optim.lamb import Lamb
from samestep.optim.schedules import make_schedule
from samestep.optim.settings import ScheduleSettings
from samestep.recipes.climate.mlperf_settings import closed_division_faults, describe_settings
from samestep.units import RunSize


def described_lamb(weights, gradients_by_step, rates, decays):
    weights = [weight.copy() for weight in weights]
    m, v = ([np.zeros_like(weight) for weight in weights] for _ in range(2))
    for t, (gradients, rate) in enumerate(zip(gradients_by_step, rates, strict=True), 1):
        norm = math.sqrt(sum((g**2).sum() for g in gradients))
        for i, decay in enumerate(decays):
            g = gradients[i] / max(1, norm)
            m[i], v[i] = 0.9 * m[i] + 0.1 * g, 0.999 * v[i] + 0.001 * g**2
            r = m[i] / (1 - 0.9**t) / (np.sqrt(v[i] / (1 - 0.999**t)) + 1e-6) + decay * weights[i]
            own, move = np.linalg.norm(weights[i]), np.linalg.norm(r)
            weights[i] -= rate * (own / move if own and move and decay else 1) * r
    return weights


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 2e-5)])
@pytest.mark.parametrize("decays", [(0.01, 0.01), (0, 0), (0.1, 0)])
def test_lamb_follows_its_description(dtype, tolerance, decays):
    random = np.random.default_rng(0)
    # Also a tensor that starts at zero, one whose gradient stays zero, and one with both.
    start = [random.normal(size=(4, 3, 3, 3)), np.zeros(5), random.normal(size=7), np.zeros(2), random.normal(size=3)]
    used = (1, 1, 0, 0, 1)
    sizes = [10, 1e-2, 1e-6, 3, 1e-3] * 4  # above and below the clipping norm, and near epsilon
    gradients = [[size * u * random.normal(size=w.shape) for w, u in zip(start, used, strict=True)] for size in sizes]
    rates = np.linspace(0.05, 0.001, len(sizes))
    parameters = [torch.tensor(weight, dtype=dtype) for weight in start]
    parameters[0] = parameters[0].contiguous(memory_format=torch.channels_last)
    groups = [
        {"params": parameters[:4], "weight_decay": decays[0]},
        {"params": parameters[4], "weight_decay": decays[1]},
    ]
    optimizer = Lamb(groups)
    for step_gradients, rate in zip(gradients, rates, strict=True):
        for parameter, gradient in zip(parameters, step_gradients, strict=True):
            parameter.grad = torch.tensor(gradient, dtype=dtype)
        for group in optimizer.param_groups:
            group["lr"] = float(rate)
        optimizer.step()
    expected = described_lamb(start, gradients, rates, [decays[0]] * 4 + [decays[1]])
    for parameter, weight in zip(parameters, expected, strict=True):
        np.testing.assert_allclose(parameter.numpy(), weight, rtol=0, atol=tolerance)


def described_rate(u, b, warmup=0, k=1, milestones=(), decay=0.1, t_max=None, eta=0):
    """Of update u, from 1. Unlike upstream's, the warm-up reaches k·b and the cosine stays down."""
    if u <= warmup:
        return b * u / warmup if k == 1 else b * (1 + (k - 1) * u / warmup)
    peak = k * b if warmup else b
    if t_max is None:
        return peak * decay ** sum(u >= (m + warmup + 1 if warmup else m) for m in milestones)
    x = u - warmup if warmup else u - 1
    return eta + (peak - eta) * (1 + math.cos(math.pi * min(x, t_max) / t_max)) / 2


def rates(settings, lr, steps, steps_per_epoch=7):
    return list(map(make_schedule(settings, lr, RunSize(4, steps_per_epoch, steps)), range(steps)))


def test_the_published_vector_with_its_peak_corrected():
    settings = ScheduleSettings(name="multistep", convention="mlperf", warmup=4, milestones=[3], gamma=0.1)
    assert rates(settings, 1, 9) == pytest.approx([0.25, 0.5, 0.75, 1, 1, 1, 1, 0.1, 0.1])


@given(st.integers(0, 6), st.sampled_from([1, 2.5]), st.lists(st.integers(0, 12), max_size=3), st.integers(1, 12))
def test_both_schedules_give_the_described_rate_at_every_update(warmup, k, milestones, t_max):
    b, updates = 0.3, range(1, 41)
    peak = k * b if warmup else b
    shared = {"convention": "mlperf", "warmup": warmup, "warmup_start_lr": b if k > 1 else 0}
    multistep = ScheduleSettings(name="multistep", milestones=milestones, gamma=0.1, **shared)
    assert rates(multistep, peak, 40) == pytest.approx([described_rate(u, b, warmup, k, milestones) for u in updates])
    cosine = ScheduleSettings(name="cosine", period=t_max, min_lr=0.01, **shared)
    expected = [described_rate(u, b, warmup, k, t_max=t_max, eta=0.01) for u in updates]
    assert rates(cosine, peak, 40) == pytest.approx(expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"name": "cosine", "period": [3, 4]},
        {"name": "cosine", "period": 3, "restart_weights": 0.5},
        {"name": "polynomial"},
    ],
)
def test_the_convention_is_refused_where_it_would_be_ignored(settings):
    with pytest.raises(ValidationError):
        ScheduleSettings(convention="mlperf", **settings)


def logged(config, steps=40, processes=1, local_processes=1, device="cpu"):
    cluster = {"processes": processes, "local_processes": local_processes, "device": device}
    return describe_settings(
        {"config": config.resolved().plain(), "steps_per_epoch": 7, "total_steps": steps, **cluster}
    )


POINTS = {
    "climate": (128, {"b": 0.00155, "t_max": 9000}),
    "climate/batch128": (128, {"b": 0.00155, "t_max": 9000}),
    "climate/batch256": (256, {"b": 0.002, "milestones": (4096, 8192)}),
    "climate/batch512": (512, {"b": 0.004, "warmup": 100, "milestones": (2048, 4096)}),
    "climate/batch1024": (1024, {"b": 0.004, "warmup": 200, "milestones": (1100, 4096)}),
    "climate/batch2048": (2048, {"b": 0.0055, "warmup": 400, "milestones": (800,)}),
}


@pytest.mark.parametrize("preset", POINTS)
def test_a_preset_is_its_published_convergence_point(preset):
    (batch_size, point), config = POINTS[preset], check_config(read_source(preset))
    optimizer = config.optimizer
    assert (config.batch_size, config.eval.target) == (batch_size, 0.82)
    assert (optimizer.name, optimizer.betas, optimizer.weight_decay) == ("lamb", (0.9, 0.999), 0.01)
    expected = [described_rate(u, **point) for u in range(1, 10_001)]
    np.testing.assert_allclose(rates(config.schedule, optimizer.lr, 10_000), expected, rtol=1e-9)
    real_data = {"train_samples": 121_266, "eval_samples": 15_158, "published_network": True}
    assert closed_division_faults(logged(config) | real_data, config.resolved().plain()) == []


@pytest.mark.parametrize(
    "schedule",
    [
        {},
        {"warmup": "10%"},
        {"name": "multistep", "milestones": ["1 epoch", "50 samples"], "gamma": 0.5},
        {"name": "multistep", "milestones": ["1.5 epochs"], "warmup": 3, "warmup_start_lr": 0.05},
        {"name": "multistep", "milestones": [5, 9], "convention": "mlperf"},
        {"name": "cosine", "min_lr": 0.01},
        {"name": "cosine", "convention": "mlperf", "warmup": "1 epoch"},
        {"name": "cosine", "convention": "mlperf", "period": 9, "warmup": 2, "warmup_start_lr": 0.1},
    ],
)
def test_the_logged_schedule_read_by_mlperfs_formulas_gives_the_rates_of_the_run(schedule):
    config = Config(batch_size=4, optimizer={"name": "lamb", "lr": 0.2}, schedule=schedule)
    log = {key.removeprefix("scheduler_"): value for key, value in logged(config).items()}
    if log["type"] == "multistep":
        shape = {"milestones": log["milestones"], "decay": log["decay_rate"]}
    else:
        shape = {"t_max": log["t_max"], "eta": log["eta_min"]}
    base = (log["opt_lr"], log["lr_warmup_steps"], log["lr_warmup_factor"])
    assert rates(config.schedule, 0.2, 40) == pytest.approx([described_rate(u, *base, **shape) for u in range(1, 41)])


@pytest.mark.parametrize(
    "schedule",
    [
        {"name": "polynomial"},
        {"name": "cosine", "period": 5},
        {"name": "cosine", "warmup": 5},
        {"warmup": 5, "warmup_shape": "exponential", "warmup_start_lr": 1e-5},
    ],
)
def test_a_schedule_that_mlperf_lacks_is_not_passed_off_as_one_of_its_own(schedule):
    assert logged(Config(schedule=schedule))["scheduler_type"].startswith("samestep_")


def test_the_logged_batch_includes_accumulation():
    log = logged(Config(batch_size=128, micro_batch_size=2), processes=16, local_processes=8, device="cuda")
    keys = ("global_batch_size", "gradient_accumulation_frequency", "number_of_nodes", "accelerators_per_node")
    assert [log[key] for key in keys] == [128, 4, 2, 8]
