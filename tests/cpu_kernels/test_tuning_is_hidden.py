"""No correct program can tell that its convolutions were tuned, other than by rounding."""

import contextlib
import copy

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector, prune

import samestep
from harness import Run, assert_same_bits
from on_several import assert_resumes_to_the_same_bits, begun_on
from samestep.cpu_kernels.layers import faster_layers
from tasks import convolutional
from tasks.convolutional import BITWISE, SETTINGS, Deep

begun = begun_on(2, convolutional)


def train(task, folder, stop_at=None, **more):
    samestep.Trainer(samestep.Job(task, convolutional.DATA), SETTINGS | more, folder).fit(stop_at=stop_at)
    return Run(folder)


def layouts(run):
    return [line["last"] for line in run.metrics("train")]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("plain", [1, 1, 1, 1]),
        ("dropout", [1, 1, 1, 1]),
        ("dropout_in_place", [1, 1, 1, 1]),
        ("channel_dropout", [1, 1, 1, 1]),
        ("view_in_a_hook", [1, 1, 1, 1]),
        ("changed_padding", [1, 1, 1, 1]),
        ("functional_dropout", [0, 0, 0, 0]),
        ("noise", [0, 0, 0, 0]),
        ("view", [0, 0, 0, 0]),
        ("vector", [0, 0, 0, 0]),
        ("strided", [0, 0, 0, 0]),
        ("late_view", [1, 0, 0, 0]),
    ],
)
def test_the_result_is_that_of_the_task_as_built(name, expected, tmp_path):
    tuned = train(convolutional.build(name).task, tmp_path / "tuned")
    as_built = train(convolutional.build(name).task, tmp_path / "as-built", memory_format="as_built")
    assert layouts(tuned) == expected
    torch.testing.assert_close(tuned.weights(), as_built.weights(), rtol=0, atol=2e-6)


@pytest.mark.parametrize("name", ["dropout", "late_view", "view_on_one_process", "view_after_the_resume"])
def test_the_layout_follows_neither_the_process_count_nor_a_resume(name, begun, tmp_path):
    assert_resumes_to_the_same_bits(convolutional, name, begun, tmp_path)


def test_the_decision_is_made_once(tmp_path):
    unbroken = train(Deep(), tmp_path / "unbroken", bitwise=True)
    train(Deep(), tmp_path / "resumed", stop_at=2, bitwise=True)
    fails_the_trial = Deep(lambda task, y: y.view(len(y), -1).sum() if task.step == 0 else 0)
    assert_same_bits(train(fails_the_trial, tmp_path / "resumed", bitwise=True), unbroken)


def test_a_recomputed_pass_draws_the_same_masks(tmp_path):
    recomputed = train(convolutional.build("dropout").task, tmp_path / "a", activation_checkpointing=["net.*"])
    torch.testing.assert_close(
        recomputed.weights(), train(convolutional.build("dropout").task, tmp_path / "b").weights()
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("when", ["after", "between steps", "after a failure"])
def test_the_task_is_handed_back_as_it_was_built(when, tmp_path):
    task = Deep(lambda task, y: 1 / (when != "after a failure" or task.step < 2), nn.Dropout(0.1))
    before = [(p.data_ptr(), p.stride()) for p in task.parameters()]
    steps = samestep.Trainer(samestep.Job(task, convolutional.DATA), BITWISE, tmp_path).steps()
    with contextlib.suppress(ZeroDivisionError):
        next(steps) if when == "between steps" else list(steps)
    assert task.step > 0 and before == [(p.data_ptr(), p.stride()) for p in task.parameters()]
    assert not any("forward" in vars(module) for module in task.modules())
    parameters_to_vector(task.parameters())
    safetensors.torch.save(task.state_dict())
    torch.jit.script(task.net)
    prune.l1_unstructured(copy.deepcopy(task).net[0], "weight", 0.5)
    steps.close()


def test_memory_that_is_shared_stays_shared(tmp_path):
    task = Deep().share_memory()
    flat = task.net[0].weight.detach().view(-1)
    train(task, tmp_path)
    assert all(p.is_shared() for p in task.parameters()) and torch.equal(flat, task.net[0].weight.flatten())


def test_dropout_has_the_mask_of_a_row_major_input():
    x, layer = torch.randn(2, 5, 3, 3), nn.Dropout(0.5)
    torch.manual_seed(0)
    expected = F.dropout(x, 0.5)
    torch.manual_seed(0)
    with faster_layers(layer, keeps_dropout_masks=True):
        found = layer(x.to(memory_format=torch.channels_last))
    assert torch.equal(found, expected) and found.is_contiguous(memory_format=torch.channels_last)
