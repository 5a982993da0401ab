"""Going on from another program's state, and anomaly mode."""

import copy

import pytest
import torch

import samestep
from samestep.job import ImportedState

X = torch.linspace(-1, 1, 12).reshape(4, 3)


class Squares(samestep.Task):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(3, 2)

    def loss(self, batch):
        return self.net(batch).square().mean()


@pytest.mark.parametrize("as_function", [False, True])
def test_an_imported_run_goes_on_as_the_plain_loop_does(tmp_path, as_function):
    plain = Squares()
    optimizer = torch.optim.Adam(plain.parameters())
    for step in range(5):
        if step == 3:
            task = copy.deepcopy(plain)
            entries = {name: copy.deepcopy(optimizer.state[p]) for name, p in plain.named_parameters()}
        optimizer.zero_grad()
        plain.loss(X).backward()
        optimizer.step()
    make = {"optimizer": lambda module: torch.optim.Adam(module.parameters())} if as_function else {}
    job = samestep.Job(task, X, import_state=lambda _: ImportedState(3, optimizers={"main": entries}), **make)
    config = {"steps": 5, "batch_size": 4, "workers": 0} | ({} if as_function else {"optimizer": "adam"})
    assert list(samestep.Trainer(job, config, tmp_path).steps()) == [4, 5]
    torch.testing.assert_close(task.state_dict(), plain.state_dict(), atol=1e-7, rtol=0)


def test_anomaly_mode_ends_the_run_at_a_nan_gradient_and_is_switched_off_again(tmp_path):
    task = Squares()
    task.loss = lambda batch: (task.net(batch) * 0).sqrt().sum()
    config = {"steps": 1, "batch_size": 4, "workers": 0, "detect_anomaly": True}
    with pytest.warns(UserWarning, match="forward call"), pytest.raises(RuntimeError, match="returned nan"):
        samestep.Trainer(samestep.Job(task, X), config, tmp_path).fit()
    assert not torch.is_anomaly_enabled()
