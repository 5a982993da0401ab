"""Where a run's time went, and its profile."""

import json

import torch
from torch import nn

import samestep
from harness import NOISY, assert_same_bits


def test_a_run_says_where_its_time_went(tmp_path, capsys, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("samestep.stopwatch.perf_counter", lambda: clock[0])

    class Slow(list):
        def __getitem__(self, index):
            clock[0] += 1
            return torch.ones(1)

    class Fit(samestep.Task):
        def loss(self, batch):
            clock[0] += 0.5
            return self.net(batch).sum()

    task = Fit()
    task.net = nn.Linear(1, 1)
    for _ in samestep.Trainer(samestep.Job(task, Slow(range(8))), {"batch_size": 2, "workers": 0}, tmp_path).steps():
        clock[0] += 100
    events = map(json.loads, (tmp_path / "events.jsonl").read_text().splitlines())
    last = [event for event in events if event["event"] == "speed"][-1]
    assert {name: value for name, value in last["seconds"].items() if value} == {"data": 8, "compute": 2}
    output = capsys.readouterr().out
    assert "Data is the limit: 80%" in output and "data 80%, compute 20%. Peak memory" in output


def test_a_profile_covers_its_steps_and_changes_nothing(new_run, unbroken):
    run = new_run(NOISY, profile={"after": 4, "steps": 2}).train()
    names = [event["name"] for event in json.loads((run.out / "profile" / "steps-5-6.json").read_text())["traceEvents"]]
    assert names.count("samestep: data") == 2 and names.count("aten::convolution_backward") == 2 * 5
    assert_same_bits(run, unbroken(NOISY))
