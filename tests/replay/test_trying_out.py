"""`overfit`, `eval.max_batches`, `eval.at_start` and `log.grad_norms: auto`."""

import math

import pytest
import torch
from torch import nn

import samestep
from harness import NOISY, Command, assert_same_bits
from small_tasks import DATA, Fit, train


class Noting(Fit):
    def __init__(self):
        super().__init__()
        self.trained, self.evaluated = [], []

    def loss(self, batch):
        (self.trained if self.training else self.evaluated).append([DATA.tolist().index(row) for row in batch.tolist()])
        return super().loss(batch)


def test_overfit_repeats_the_first_samples(tmp_path):
    train(tmp_path / "whole", whole := Noting(), steps=2)
    run = train(tmp_path / "few", few := Noting(), overfit=8, epochs=2)
    assert few.trained == whole.trained * 16 and run.summary()["step"] == 32
    with pytest.raises(samestep.InputError, match="only 64 samples"):
        train(tmp_path / "many", Fit(), overfit=65)


def test_max_batches_are_spread_and_marked(tmp_path):
    run = train(tmp_path / "part", task := Noting(), {"val": DATA}, steps=1, eval={"max_batches": 3})
    assert task.evaluated == [[0, 1, 2, 3], [20, 21, 22, 23], [40, 41, 42, 43]]
    line, rows = run.metrics("val")[0], DATA[torch.tensor(task.evaluated).flatten()]
    assert line == {
        "step": 1,
        "split": "val",
        "samples": 12,
        "loss": pytest.approx(task.loss(rows).item()),
        "partial": True,
    }
    assert (
        "partial" not in train(tmp_path / "all", Fit(), {"val": DATA}, steps=1, eval={"max_batches": 16}).metrics()[-1]
    )


def test_at_start_is_only_logged(tmp_path):
    settings = {"every": 2, "patience": 2, "target": 100}
    run = train(tmp_path / "with", Fit(), {"val": DATA}, eval=settings | {"at_start": True})
    without = train(tmp_path / "without", Fit(), {"val": DATA}, eval=settings)
    assert run.metrics()[0] == {
        "step": 0,
        "split": "val",
        "samples": 64,
        "loss": pytest.approx(Fit().loss(DATA).item()),
    }
    assert run.metrics()[1:] == without.metrics() and run.summary()["best"] == without.summary()["best"]


def test_automatic_groups_go_as_deep_as_they_stay_few(tmp_path):
    task = Fit()
    task.net = nn.Sequential(*(nn.Sequential(*(nn.Linear(4, 4) for _ in range(9))) for _ in range(4))).double()
    line = train(tmp_path, task, steps=1, log={"grad_norms": "auto"}).metrics()[0]
    norms = {name: value for name, value in line.items() if name.startswith("grad_norm/")}
    assert list(norms) == [f"grad_norm/net.{n}" for n in range(4)]
    assert math.hypot(*norms.values()) == pytest.approx(line["grad_norm"])


def test_all_four_give_the_same_bits_on_other_processes_and_across_resumes(new_run, tmp_path):
    evaluation = NOISY["eval"] | {"max_batches": 3, "at_start": True}
    config = NOISY | {"bitwise": True, "steps": 8, "overfit": 30, "eval": evaluation, "log": {"grad_norms": "auto"}}
    run = new_run(config).train("--stop-at", 0, nproc=2, status=75).train("--stop-at", 5, status=75).train(nproc=3)
    assert_same_bits(run, new_run(config, "unbroken").train())
    assert [(line["step"], line["samples"]) for line in run.metrics("val")] == [(0, 21), (4, 21), (8, 21)]
    assert "partial" not in Command(["eval", run.out], tmp_path).expect(0, '"samples": 30').output
    run.start("eval.max_batches=2", "steps=9").expect_error(2, "eval.max_batches: 3 -> 2")
