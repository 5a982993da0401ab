"""Schedules of the learning rate, beside PyTorch's."""

import pytest
import torch
from torch.optim import lr_scheduler

from samestep.optim.schedules import make_schedule
from samestep.optim.settings import ScheduleSettings
from samestep.units import RunSize


def rates(lr=1.0, total=40, **settings):
    return [*map(make_schedule(ScheduleSettings(**settings), lr, RunSize(8, 10, total)), range(total))]


@pytest.mark.parametrize(
    ("settings", "make"),
    [
        ({"name": "cosine", "min_lr": 0.1}, lambda o: lr_scheduler.CosineAnnealingLR(o, 40, 0.1)),
        ({"name": "cosine", "period": "1 epoch"}, lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 10)),
        ({"name": "cosine", "period": [6, 12, 24]}, lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 6, 2)),
        (
            {"name": "multistep", "milestones": ["50%", "3 epochs"], "gamma": 0.5},
            lambda o: lr_scheduler.MultiStepLR(o, [20, 30], 0.5),
        ),
        ({"name": "polynomial", "power": 2}, lambda o: lr_scheduler.PolynomialLR(o, 40, 2)),
        (
            {"name": "piecewise", "points": [[0, 0.2], ["80 samples", 1]]},
            lambda o: lr_scheduler.LinearLR(o, 0.2, 1, 10),
        ),
    ],
)
def test_schedules_equal_pytorch_s(settings, make):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
    scheduler, expected = make(optimizer), []
    for _ in range(40):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert rates(**settings) == pytest.approx(expected)


def test_warm_ups_and_weighted_restarts():
    assert rates(warmup=4)[:6] == [0.25, 0.5, 0.75, 1, 1, 1]
    assert rates(name="cosine", period=10, restart_weights=[0.5, 0.25])[::10] == [1, 0.5, 0.25, 0.25]
    deeplab = rates(0.03, 41_000, name="polynomial", warmup=1000, warmup_shape="exponential", warmup_start_lr=5e-6)
    assert [deeplab[step] for step in (500, 1000, 21_000)] == pytest.approx([3.873e-4, 0.03, 0.016077], rel=1e-4)
