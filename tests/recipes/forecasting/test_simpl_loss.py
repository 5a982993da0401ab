"""The loss against a reading of its definition with loops."""

import math
from statistics import fmean

import pytest
import torch
from made_up_scenes import batch_of, read_scene

import harness
from samestep.recipes.forecasting.decoder import Forecast
from samestep.recipes.forecasting.loss import forecast_loss


def plain_loss(forecast, batch, focal_weight):
    regression, margins, yaws = [], [], []
    focal = batch.scored_actors[:, 0].tolist()
    for actor, (modes, velocities, chances) in enumerate(zip(*(part.tolist() for part in forecast), strict=True)):
        truth, steps = batch.future[actor].tolist(), batch.future_real[actor].nonzero()[:, 0].tolist()
        if not steps:
            continue
        distances = [math.dist(mode[steps[-1]], truth[steps[-1]]) for mode in modes]
        best = distances.index(min(distances))
        for _ in range(focal_weight if actor in focal else 1):
            for t in steps:
                errors = [abs(a - b) for a, b in zip(modes[best][t], truth[t], strict=True)]
                regression.append(sum(e * e / 2 if e < 1 else e - 0.5 for e in errors))
                if batch.steers[actor]:
                    angle = math.atan2(*velocities[best][t][::-1]) - float(batch.future_headings[actor, t])
                    yaws.append((1 - math.cos(angle)) / 2)
            for k in range(6):
                if distances[best] < 2 and distances[k] - distances[best] > 0.2 and chances[best] - chances[k] < 0.2:
                    margins.append(0.2 - (chances[best] - chances[k]))
    parts = {"regression": fmean(regression), "classification": fmean(margins), "yaw": fmean(yaws)}
    total = 0.9 * parts["regression"] + 0.1 * parts["classification"] + parts["yaw"]
    return {"loss": total, **parts, "weight": len(regression)}


@pytest.fixture
def case():
    torch.manual_seed(0)
    batch = batch_of(*(read_scene(harness.real_data("argoverse2"), index=index) for index in (0, 1)))
    batch.future_real[1, 1:] = False  # only its first step is real
    batch.future_real[2] = False
    noise = torch.randn(2, len(batch.future), 6, 60, 2)
    return Forecast(batch.future[:, None] + 3 * noise[0], noise[1], noise[1, :, :, 0, 0].softmax(1)), batch


@pytest.mark.parametrize("focal_weight", [1, 3])
def test_the_three_parts(case, focal_weight):
    found = {name: float(value) for name, value in forecast_loss(*case, True, focal_weight).items()}
    assert found == pytest.approx(plain_loss(*case, focal_weight), rel=1e-5)
    without = forecast_loss(*case, False, focal_weight)
    assert "yaw" not in without and float(without["loss"]) == pytest.approx(found["loss"] - found["yaw"], rel=1e-5)


def test_a_part_that_no_actor_qualifies_for_is_zero(case):
    forecast, batch = case
    far = forecast._replace(positions=forecast.positions + 99)
    found = forecast_loss(far, batch._replace(steers=batch.steers & False), True)
    assert found["yaw"] == 0 and found["classification"] == 0 and found["regression"] > 100
