"""Settings that are `auto`."""

import pytest
import torch
from torch import nn

import samestep
from harness import NOISY, Run, assert_same_bits
from samestep.logs import machine


class Limited(samestep.Task):
    def __init__(self, most=99, width=4):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, width))
        self.most, self.passes = most, 0

    def loss(self, batch):
        if len(batch) > self.most:
            raise torch.OutOfMemoryError
        self.passes += 1
        return self.net(batch).square().mean()


def fit(task, out, stop_at=None, **settings):
    data = list(torch.randn(96, 4, generator=torch.Generator().manual_seed(0)))
    config = {"steps": 2, "batch_size": 48, "workers": 0} | settings
    samestep.Trainer(samestep.Job(task, data), config, out=out).fit(stop_at=stop_at)
    return Run(out)


def test_the_largest_size_that_fits_is_taken_and_trying_leaves_no_trace(tmp_path, capsys):
    run = fit(task := Limited(most=13), tmp_path / "auto", stop_at=1, micro_batch_size="auto")
    assert task.passes == 4
    said = "".join(capsys.readouterr())
    assert "micro_batch_size=12" in said and "depend on the machine" in said
    fit(Limited(most=99), run.out, micro_batch_size="auto")
    assert_same_bits(run, fit(Limited(), tmp_path / "given", micro_batch_size=12))


def test_a_size_follows_the_first_process_count_and_stays(new_run, unbroken):
    run = new_run(NOISY, bitwise=True, micro_batch_size="auto").train("--stop-at", 4, nproc=2, status=75).train()
    assert_same_bits(run, unbroken(NOISY, bitwise=True, micro_batch_size=9))


@pytest.mark.parametrize(
    ("is_fast", "width", "chosen"), [(True, 1024, "bf16"), (True, 4, "fp32"), (False, 1024, "fp32")]
)
def test_a_precision_is_chosen_once(is_fast, width, chosen, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "has_fast", lambda _: is_fast)
    run = fit(Limited(width=width), tmp_path / "auto", stop_at=1, precision="auto")
    monkeypatch.setattr(machine, "has_fast", lambda _: not is_fast)
    fit(Limited(width=width), run.out, precision="auto")
    assert_same_bits(run, fit(Limited(width=width), tmp_path / "given", precision=chosen))
