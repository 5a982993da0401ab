"""The moving average of the weights."""

import copy

import torch

import samestep
from harness import NOISY, Run
from small_tasks import DATA, Fit


def test_an_average_on_the_cpu_at_every_third_step_has_the_matching_decay(tmp_path):
    task = Fit()
    wanted = copy.deepcopy(task.state_dict())
    config = {"steps": 7, "batch_size": 4, "ema": {"decay": 0.9, "every": 3, "device": "cpu"}}
    for step in samestep.Trainer(samestep.Job(task, DATA), config, tmp_path).steps():
        if step % 3 == 0:
            wanted = {key: 0.9**3 * wanted[key] + (1 - 0.9**3) * value for key, value in task.state_dict().items()}
    torch.testing.assert_close(Run(tmp_path).weights("ema"), dict(wanted))


def test_the_average_copies_extra_state(unbroken):
    run = unbroken(NOISY, bitwise=True)
    assert (
        run.weights("ema")["_extra_state"] == run.weights()["_extra_state"]
        and run.weights()["_extra_state"]["steps"] == 12
    )
