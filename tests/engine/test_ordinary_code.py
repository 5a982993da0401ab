"""Ordinary user code just works."""

import sys
from collections import namedtuple

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from PIL import Image
from torch import nn

import samestep
from harness import TASKS, Run, assert_same_bits, lines
from samestep.data.batches import collate, to_device

sys.path.insert(0, str(TASKS))
import ordinary

CONFIG = {
    "steps": 8,
    "batch_size": 10,
    "micro_batch_size": 2,
    "workers": 0,
    "bitwise": True,
    "ema": {"decay": 0.5},
    "log": {"every": 1},
}


def fit(task, folder, train=None, val=None, **config):
    job = samestep.Job(task, train or ordinary.data(), val)
    return samestep.Trainer(job, {**CONFIG, "device": "cpu", **config}, out=folder).fit()


@pytest.mark.quick_cases(6)
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("case", ordinary.CASES)
def test_it_trains_saves_and_resumes_on_another_process_count(case, new_run):
    config = {**CONFIG, "recipe": f"{TASKS / 'ordinary.py'}:build", "options": {"case": case}}
    whole, moved = new_run(config, "whole").train(), new_run(config, "moved")
    moved.train("--stop-at", 0, status=75)
    start = moved.weights()
    moved.train("--stop-at", 3, nproc=3, status=75).train(nproc=2)
    assert_same_bits(moved, whole)
    assert lines(moved.out / "histograms.jsonl") == lines(whole.out / "histograms.jsonl")
    pictures = [{path.name: path.read_bytes() for path in run.out.rglob("*.png")} for run in (moved, whole)]
    assert pictures[0] == pictures[1]

    task = ordinary.CASES[case]()
    for name in ("ema", "best", "model"):
        read = samestep.load_weights if case == "Sparse" else safetensors.torch.load_file
        task.load_state_dict(read(whole.out / f"{name}.safetensors"), strict=True)
    for name, parameter in task.named_parameters():
        assert parameter.equal(start[name]) == name.startswith("never"), name


@pytest.mark.parametrize("case", ["NonContiguous", "Gaps", "Sparse", "Rare"])
def test_unusual_weights_follow_a_plain_loop(case, tmp_path):
    tasks = []
    for _ in range(2):
        torch.manual_seed(0)
        tasks.append(ordinary.CASES[case]())
    task, reference = tasks
    seen = []
    task.register_forward_pre_hook(lambda module, arguments: seen.append(arguments[1]))
    fit(task, tmp_path, batch_size=4, micro_batch_size=4, ema=None, optimizer={"lr": 0.1})
    optimizer = torch.optim.AdamW(reference.parameters(), 0.1)
    for tokens in seen:
        optimizer.zero_grad()
        reference.loss(ordinary.data()[tokens]).backward()
        for parameter in reference.parameters():
            parameter.grad = None if parameter.grad is None else parameter.grad.to_dense()
        optimizer.step()
    torch.testing.assert_close(list(task.parameters()), list(reference.parameters()))


class Bundle:
    def __init__(self, features, name):
        self.features, self.name, self.device = features, name, None

    def to(self, device):
        self.device = device
        return self


Pair = namedtuple("Pair", "features name")
FORMS = {
    "tuple": (lambda x, name: (x, name, None), lambda batch: batch),
    "named tuple": (Pair, lambda batch: (batch.features, batch.name, None)),
    "dict": (
        lambda x, name: {"x": x.numpy(), "about": {"name": name, "note": None}},
        lambda b: (b["x"], *b["about"].values()),
    ),
    "dataclass": (ordinary.Sample, lambda batch: (batch.features, batch.name, batch.note)),
    "object": (Bundle, lambda batch: (batch.features, batch.name, None if batch.device else "not moved")),
}


@pytest.mark.parametrize("form", FORMS)
def test_batches_of_any_make(form, tmp_path):
    pack, unpack = FORMS[form]

    class Reader(samestep.Task):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(2, 1)

        def loss(self, batch):
            features, names, note = unpack(batch)
            assert note is None and list(names) == [f"sample {int(row[0])}" for row in features]
            return self.net(features).square().mean()

    samples = [pack(torch.tensor([float(n), 0.0]), f"sample {n}") for n in range(11)]
    assert fit(Reader(), tmp_path, samples, samples, steps=2)["val"]["samples"] == 11


def test_tensors_move_wherever_they_lie():
    batch = collate([{"a": ordinary.Sample(torch.ones(2), "x"), "b": [Pair(1.0, "y")]}] * 3)
    moved = to_device(batch, torch.device("meta"))
    assert moved["a"].features.is_meta and moved["b"][0].features.is_meta and moved["a"].name == ["x"] * 3


def test_sample_counts_come_from_the_indices(tmp_path):
    class TimeMajor(samestep.Task):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.zeros(()))

        def loss(self, batch):
            return batch.mean() + 0 * self.bias

    samples = [torch.full((7,), float(n)) for n in range(10)]
    job = samestep.Job(TimeMajor(), samples, samples, collate=lambda rows: torch.stack(rows, 1))
    summary = samestep.Trainer(job, {**CONFIG, "steps": 1, "micro_batch_size": 4}, out=tmp_path).fit()
    assert summary["val"] == {"samples": 10, "loss": pytest.approx(4.5)}
    assert Run(tmp_path).metrics("train")[0]["loss"] == pytest.approx(4.5)


def test_modes_at_the_start_and_around_evaluation(tmp_path):
    class Modes(ordinary.Case):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).eval()
            self.teacher = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()).requires_grad_(False).eval()
            self.noisy = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).requires_grad_(False)

        def forward(self, inputs, tokens):
            seen.add((torch.is_grad_enabled(), self.net[1].training, self.teacher[1].training, self.noisy[1].training))
            return self.net(self.teacher(inputs))

    seen = set()
    fit(Modes(), tmp_path, val=ordinary.data(), eval={"every": 2})
    assert seen == {(True, True, False, True), (False, False, False, False)}


def test_evaluate_may_turn_gradients_on_and_use_the_average(tmp_path):
    class Attacked(ordinary.Rare):
        def evaluate(self, batch):
            with torch.enable_grad():
                inputs = batch[0].requires_grad_()
                self.net(inputs).sum().backward()
            return {"slope": inputs.grad.norm(dim=1), "lag": (self.ema.net.weight - self.net.weight).abs().max()}

    results = []
    for name, val in (("with", ordinary.data()), ("without", None)):
        torch.manual_seed(0)
        results.append((task := Attacked(), fit(task, tmp_path / name, val=val, eval={"every": 1})))
    (evaluated, summary), (left_alone, _) = results
    assert summary["val"]["slope"] == pytest.approx(evaluated.net.weight.sum(0).norm().item())
    assert summary["val"]["lag"] > 0
    assert evaluated.net.weight.equal(left_alone.net.weight)


def test_build_runs_first_on_one_process_and_the_others_wait(new_run, tmp_path):
    run = new_run(CONFIG, recipe=f"{TASKS / 'ordinary.py'}:prepared", options={"folder": "data"}, timeout=4)
    run.train(nproc=2, env={"PREPARE_SECONDS": 6})
    assert (tmp_path / "data" / "ready").exists()


def test_pictures_and_histograms_are_written(tmp_path):
    class Painter(ordinary.Rare):
        def evaluate(self, batch):
            self.log_image("../first two", batch[1].view(-1, 1, 1, 1).expand(-1, 3, 4, 5) / 255)
            self.log_histogram("weights", torch.tensor([0, 1, 1, float("nan")]))
            return {}

    fit(Painter(), tmp_path, val=ordinary.data(), steps=1)
    (picture,) = (tmp_path / "images").rglob("step-00000001.png")
    pixels = np.asarray(Image.open(picture))
    assert pixels.shape == (4, 12, 3) and (pixels[:, :5] == 0).all() and (pixels[:, 7:] == 1).all()
    (line,) = lines(tmp_path / "histograms.jsonl")
    assert (line["counts"][0], line["counts"][-1], line["non_finite"]) == (1, 2, 1)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda loss: None, "found NoneType"),
        (lambda loss: loss.expand(2), r"shape \(2,\)"),
        (lambda loss: {"total": loss}, "under 'loss'"),
        (lambda loss: {"loss": loss, "weight": -1}, "cannot be negative"),
        (lambda loss: {"loss": loss, "weight": torch.ones(2)}, "one number as 'weight'"),
        (lambda loss: {"loss": loss, "step": 1}, "'step'"),
    ],
)
def test_a_wrong_loss_is_explained(returned, message, tmp_path):
    class Wrong(ordinary.Rare):
        def loss(self, batch):
            return returned(super().loss(batch))

    with pytest.raises(samestep.InputError, match=message):
        fit(Wrong(), tmp_path)


def test_state_that_needs_pickle_is_refused_before_training(tmp_path):
    class Pickled(ordinary.Rare):
        def get_extra_state(self):
            return {"thing": object()}

    with pytest.raises(samestep.InputError, match="'_extra_state/thing' in the task's state is a object"):
        fit(Pickled(), tmp_path)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_a_loader_in_place_of_a_data_set_is_explained():
    with pytest.raises(samestep.InputError, match="not a loader"):
        samestep.Job(ordinary.Rare(), torch.utils.data.DataLoader(ordinary.data()))


def test_a_module_that_insists_on_its_version_resumes_and_starts_another_run(tmp_path):
    class Versioned(samestep.Task):
        def __init__(self):
            super().__init__()
            self.net = torchvision.models.mnasnet0_5(num_classes=2)

        def loss(self, batch):
            return self.net(batch).square().mean()

    images, small = list(torch.randn(2, 3, 40, 40)), {"batch_size": 2, "optimizer": {"name": "sgd", "clip_norm": 1}}
    fit(Versioned(), tmp_path / "first", images, steps=1, **small)
    assert fit(Versioned(), tmp_path / "first", images, steps=2, **small)["step"] == 2
    assert fit(Versioned(), tmp_path / "next", images, steps=1, init_from=str(tmp_path / "first"), **small)["step"] == 1
