"""The optimizers' own arithmetic, and their groups of parameters."""

import pytest
import torch
from torch import nn

from samestep.optim.fused import Fused
from samestep.optim.lamb import Lamb
from samestep.optim.lars import Lars
from small_tasks import DATA, Plain, trainer


def test_lamb_rounds_a_tensor_the_same_whatever_its_neighbours_and_its_gradients_strides():
    def trained(strides, neighbours):
        weight, others = nn.Parameter(DATA[:, :1].float()), [nn.Parameter(DATA.clone()) for _ in range(neighbours)]
        optimizer = Lamb([weight, *others], lr=0.5, max_grad_norm=None)
        for column in DATA.float().T:
            weight.grad = column.contiguous().as_strided((64, 1), strides)
            for other in others:
                other.grad = DATA.clone()
            optimizer.step()
        return weight

    assert torch.equal(trained((1, 1), 0), trained((1, 64), 0)) and torch.equal(trained((1, 1), 0), trained((1, 1), 1))


def test_fused_adam_counts_some_parameters_steps_without_reading_the_device():
    used, unused = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    optimizer = Fused("adam", [{"params": [used, unused]}], lr=0.1, betas=(0.9, 0.9), eps=1e-8, weight_decay=0.0)
    used.grad = torch.ones(2)
    with torch.no_grad(), torch.autograd.profiler.profile() as profile:
        for skip in (0.0, 1.0):
            optimizer.found_inf = torch.tensor(skip)
            optimizer.step()
    reads = [event for event in profile.function_events if event.name == "aten::item" and event.cpu_parent is None]
    assert not reads and optimizer.state[used]["step"] == 1


@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
@pytest.mark.parametrize("kind", [Lamb, Lars])
def test_a_step_that_the_device_skips_leaves_no_trace(kind, weight_decay):
    def trained(on_device):
        weights = [nn.Parameter(DATA.clone()), nn.Parameter(DATA.float()[:9].clone())]
        optimizer = kind(weights, lr=0.1, weight_decay=weight_decay)
        for factor in (torch.nan, 1.0, torch.nan, -3.0, 0.01):
            for weight in weights:
                weight.grad = (weight.detach().cos() * factor).T.contiguous().T
            optimizer.found_inf = torch.tensor(factor).isnan().float() if on_device else None
            if on_device or factor is not torch.nan:
                optimizer.step()
        stored = optimizer.state_dict()
        return weights, stored["state"], repr(stored["param_groups"])

    (*found, groups), (*expected, same_groups) = trained(True), trained(False)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)
    assert groups == same_groups


def test_a_frozen_group_ends_with_its_trainer(tmp_path):
    task = Plain()
    start = task.net[0].weight.clone()
    trainer(task, tmp_path / "head", optimizer={"groups": [{"match": "net.0", "frozen": True}]}).fit()
    assert task.net[0].weight.equal(start)
    trainer(task, tmp_path / "all").fit()
    assert not task.net[0].weight.equal(start)
