"""Code that is right in a plain loop gives that loop's result here, or a warning that names its cause."""

import math
import random

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn

import samestep
from harness import Run, assert_close
from samestep.config.direction import usual_mode
from samestep.data.order import DataOrder
from small_tasks import DATA, Fit, train


def plain_loop(task, steps=3):
    optimizer, order = torch.optim.SGD(task.parameters(), lr=0.1), DataOrder(len(DATA), [4], seed=0)
    for step in range(steps):
        optimizer.zero_grad()
        task.loss(DATA[order.batch(step)]).backward()
        optimizer.step()
    return task.state_dict()


class Adversarial(Fit):
    def __init__(self, clear):
        super().__init__()
        self.clear = clear

    def loss(self, batch):
        super().loss(x := batch.clone().requires_grad_()).backward()
        self.clear(self.net)
        return super().loss(batch + 0.1 * x.grad.sign())


@pytest.mark.parametrize("bitwise", [False, True])
@pytest.mark.parametrize(
    "clear",
    [nn.Module.zero_grad, lambda net: net.zero_grad(set_to_none=False), lambda net: net[0].zero_grad(), id],
    ids=["to none", "to zero", "in part", "not at all"],
)
def test_backward_and_zero_grad_in_a_loss_act_on_that_micro_batch_alone(clear, bitwise, tmp_path):
    run = train(tmp_path, Adversarial(clear), steps=3, micro_batch_size=3, bitwise=bitwise)
    torch.testing.assert_close(run.weights(), plain_loop(Adversarial(clear)), rtol=0, atol=1e-12)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_network_trains_as_its_source(tmp_path):
    def task(convert):
        (made := Fit()).net.insert(1, nn.BatchNorm1d(4).double())
        made.net = convert(made.net)
        return made

    settings = {"steps": 3, "micro_batch_size": 2, "ema": {"decay": 0.5}}
    scripted = train(tmp_path / "scripted", task(torch.jit.script), **settings)
    assert_close(scripted, train(tmp_path / "source", task(lambda net: net), **settings))


@pytest.mark.parametrize("padding", [0, 3])
def test_layers_with_a_key_value_cache_are_recomputed(padding, tmp_path):
    from architectures import zoo

    weights = []
    for layers in ([], ["net.model.layers"]):
        job, mask = zoo.build("llama"), (torch.arange(16) < 16 - padding).long()
        job = samestep.Job(job.task, [sample | {"attention_mask": mask} for sample in job.train])
        samestep.Trainer(job, zoo.SETTINGS | {"activation_checkpointing": layers}, tmp_path / str(len(layers))).fit()
        weights.append(job.task.state_dict())
    assert job.task.net.config.use_cache
    torch.testing.assert_close(*weights)


def test_a_config_from_hydra_is_taken(tmp_path):
    from omegaconf import OmegaConf

    config = {"steps": 3, "workers": 0, "schedule": {"name": "multistep", "milestones": [1, "${steps}"]}}
    samestep.Trainer(samestep.Job(Fit(), DATA), OmegaConf.create(config | {"log": {"every": 1}}), tmp_path).fit()
    assert [line["lr"] for line in Run(tmp_path).metrics()] == pytest.approx([1e-3, 1e-4, 1e-4])


@pytest.mark.parametrize("call", ["fit", "evaluate", "steps"])
def test_the_callers_generators_are_handed_back(call, tmp_path):
    def draws(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        return [(between(), random.random(), np.random.rand(), torch.rand(()).item())[1:] for _ in range(2)]

    trainer = samestep.Trainer(samestep.Job(Fit(), DATA, DATA), {"steps": 3, "workers": 0}, tmp_path)
    between = trainer.steps().__next__ if call == "steps" else getattr(trainer, call)
    assert draws(between) == draws(lambda: None)


class Records:
    """Opens its file at its first use, so that each worker has its own position."""

    def __init__(self, path):
        self.path, self.file = path, None

    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        self.file = self.file or self.path.open("rb")
        return DATA[index]


def test_with_workers_the_main_process_reads_no_sample(tmp_path):
    (path := tmp_path / "records").touch()
    task, data = Fit(), Records(path)
    task.net[0] = nn.LazyLinear(4, dtype=torch.float64)
    config = {"steps": 2, "workers": 1, "eval": {"monitor": "loss"}}
    assert samestep.Trainer(samestep.Job(task, data, data), config, tmp_path / "run").fit()["status"] == "finished"
    assert data.file is None


class Scored(Fit):
    def __init__(self, metric):
        super().__init__()
        self.metric = metric

    def evaluate(self, batch):
        self.metric.update(self.net(batch)[:, 0], batch[:, 0])
        return {"score": self.metric}


class OwnMetric(torchmetrics.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.0))
        self.add_state("seen", [])

    def update(self, predictions, targets):
        self.total = 0.5 * self.total + (predictions - targets).sum()
        self.seen.append(targets)

    def compute(self):
        return self.total / len(torch.cat(self.seen))


@pytest.mark.parametrize("kind", [OwnMetric, torchmetrics.NormalizedRootMeanSquaredError, torchmetrics.PearsonCorrCoef])
def test_a_metric_whose_state_has_no_reduction_equals_a_plain_loop(kind):
    plain = Scored(kind()).requires_grad_(False)
    for batch in DATA.split(10):
        plain.evaluate(batch)
    trainer = samestep.Trainer(samestep.Job(Scored(kind()), val=DATA), {"eval": {"batch_size": 10}, "workers": 0})
    assert trainer.evaluate()["score"] == pytest.approx(plain.metric.compute().item(), rel=1e-5)


class TwoPhases(Fit):
    def phases(self):
        return [samestep.Phase("a", self.net[0], self.masked), samestep.Phase("b", self.net[2], self.loss, every=2)]

    def masked(self, x):
        valid = x > 1
        return {"loss": (self.net(x).square() * valid).sum() / valid.sum(), "weight": valid.sum()}


@pytest.mark.parametrize("size", [64, 7, 1])
def test_the_validation_loss_of_weighted_phases_is_that_of_one_batch(size):
    found = samestep.Trainer(
        samestep.Job(TwoPhases(), val=DATA), {"eval": {"batch_size": size}, "workers": 0}
    ).evaluate()
    assert found["loss"] == pytest.approx((TwoPhases().masked(DATA)["loss"] + TwoPhases().loss(DATA)).item())


def test_a_run_whose_only_phase_never_updates_fails(tmp_path):
    task = Fit()
    task.phases = lambda: [samestep.Phase("main", task.net, lambda x: task.loss(x) * math.nan, every=2)]
    with pytest.raises(samestep.RunError):
        train(tmp_path, task, steps=6)
    assert Run(tmp_path).summary()["status"] == "failed"


@pytest.mark.parametrize(("rate", "is_lost"), [(1e-5, True), (1e-2, False)])
def test_updates_that_bfloat16_loses_are_named(rate, is_lost, tmp_path, capsys):
    job = samestep.Job(Fit().bfloat16(), DATA.bfloat16())
    samestep.Trainer(job, {"steps": 2, "workers": 0, "optimizer": {"lr": rate}}, tmp_path).fit()
    assert ("bfloat16 weights in net.0.weight" in capsys.readouterr().err) == is_lost


@pytest.mark.parametrize("is_on", [False, True])
def test_dropout_that_is_off_in_a_frozen_part_is_named(is_on, tmp_path, capsys):
    task = Fit()
    task.net[0] = nn.Sequential(task.net[0], nn.Dropout()).requires_grad_(False).train(is_on)
    task.teacher = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).requires_grad_(False).eval()
    train(tmp_path, task, steps=1)
    said = capsys.readouterr().err
    assert ("Dropout is off in net.0.1:" in said) != is_on and "teacher" not in said


@pytest.mark.parametrize(
    ("names", "mode"),
    [
        (["perplexity", "val/ppl", "wer", "top1_error", "minFDE", "fid", "critic/loss", "rmse", "bpb"], "min"),
        (["accuracy", "error_detection_f1", "miou", "psnr", "neg_mse", "rougeL"], "max"),
        (["score", "other"], None),
    ],
)
def test_well_known_names_have_a_direction(names, mode):
    assert {usual_mode(name) for name in names} == {mode}


def test_a_metric_declares_its_direction(tmp_path):
    run = train(tmp_path, Scored(torchmetrics.MeanSquaredError()), {"val": DATA}, epochs=3, eval={"monitor": "score"})
    scores = [line["score"] for line in run.metrics("val")]
    assert run.summary()["best"]["value"] == min(scores) < max(scores)
