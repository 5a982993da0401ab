"""`Job(optimizer=, schedule=)` and the same on a phase."""

import math

import pytest
import torch

import samestep
from tasks.optimised import Regress, samples

CONFIG = {"steps": 6, "batch_size": 12, "workers": 0, "device": "cpu"}


def new_task():
    torch.manual_seed(0)
    return Regress(dtype=torch.float64)


def fit(out, config=(), stop_at=None, task=None, **functions):
    job = samestep.Job(task or new_task(), samples(12, torch.float64), **functions)
    samestep.Trainer(job, CONFIG | dict(config), out).fit(stop_at=stop_at)
    return job.task


def two_optimizers(module):
    matrices, rest = ([p for p in module.parameters() if p.dim() == dim] for dim in (2, 1))
    groups = [{"params": rest[:1], "lr": 0.03}, {"params": rest[1:]}]
    return [torch.optim.NAdam(matrices, lr=0.02), torch.optim.SGD(groups, lr=0.1, momentum=0.9)]


def falling(step, total_steps):
    return 1 - step / total_steps


def test_functions_equal_a_plain_loop_across_a_resume(tmp_path):
    plain = new_task()
    optimizers = two_optimizers(plain)
    schedulers = [torch.optim.lr_scheduler.LambdaLR(own, lambda step: falling(step, 6)) for own in optimizers]
    for _ in range(6):
        plain.zero_grad()
        plain.loss(samples(12, torch.float64).tensors).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.3)
        for stepped in (*optimizers, *schedulers):
            stepped.step()
    for stop_at in (3, None):
        task = fit(tmp_path, {"optimizer": {"clip_norm": 0.3}}, stop_at, optimizer=two_optimizers, schedule=falling)
    torch.testing.assert_close(task.state_dict(), plain.state_dict(), rtol=0, atol=1e-12)


def sgd(parameters, lr=0.1):
    return torch.optim.SGD(parameters, lr=lr)


@pytest.mark.parametrize(
    ("functions", "config", "message"),
    [
        ({"optimizer": lambda m: None}, {}, "`<lambda>` of phase 'main' returns None"),
        ({"optimizer": lambda m: []}, {}, "an empty list"),
        ({"optimizer": torch.optim.SGD}, {}, "not the class SGD"),
        ({"optimizer": lambda m: sgd(m.net[:4].parameters())}, {}, "leaves out net.5.weight"),
        ({"optimizer": lambda m: [sgd(m.parameters()), sgd([m.net[3].bias])]}, {}, "'net.3.bias' to SGD and to SGD"),
        ({"optimizer": lambda m: sgd(new_task().parameters())}, {}, "no parameter of the phase's module"),
        ({"optimizer": lambda m: sgd(m.parameters(), math.nan)}, {}, "net.0.weight.* the rate nan"),
        ({"optimizer": lambda m: sgd(m.parameters(), -1)}, {}, "`<lambda>` of phase 'main' fails: .*rate: -1"),
        ({"optimizer": two_optimizers}, {"optimizer": {"lr": 1e-3}}, "optimizer.lr: .* from a function"),
        ({"optimizer": two_optimizers}, {"optimizer": "adamw"}, "optimizer.name: .* from a function"),
        ({"optimizer": two_optimizers}, {"phases": {"main": {"optimizer": {"lr": 1}}}}, "phases.main.optimizer.lr"),
        ({"schedule": falling}, {"schedule": {"warmup": 2}}, "schedule.warmup: .* from a function"),
        ({"schedule": lambda step, total: 1 - step / 4}, {}, "gives -0.25 at step 5"),
        ({"schedule": lambda step, total: math.inf}, {}, "gives inf at step 0"),
        ({"schedule": lambda step: 1}, {}, "must take two arguments"),
    ],
)
def test_mistakes_are_named_before_the_first_step(tmp_path, functions, config, message):
    with pytest.raises(samestep.InputError, match=message):
        fit(tmp_path, config, **functions)
