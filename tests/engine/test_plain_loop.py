"""The engine against plain PyTorch loops over the same samples."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset

import samestep
from harness import Run
from samestep.data.order import DataOrder
from samestep.parallel.world import connect
from samestep.processes import RankInfo

GENERATOR = torch.Generator().manual_seed(0)
INPUTS = torch.randn(50, 5, generator=GENERATOR, dtype=torch.float64)
TARGETS = torch.randn(50, 3, generator=GENERATOR, dtype=torch.float64)
MASKS = (torch.rand(50, 3, generator=GENERATOR) < 0.4) & (torch.rand(50, 1, generator=GENERATOR) < 0.6)
DATA = TensorDataset(INPUTS, TARGETS, MASKS)
BASE = {"steps": 9, "batch_size": 12, "workers": 0, "log": {"every": 1}, "device": "cpu"}


def batches(steps=9, batch_size=12):
    order = DataOrder(len(DATA), [batch_size], seed=0)
    return [DATA[order.batch(step)] for step in range(steps)]


class Regression(samestep.Task):
    def __init__(self, norm=True):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(
            nn.Linear(5, 8), nn.BatchNorm1d(8) if norm else nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 3)
        )
        self.double()

    def loss(self, batch):
        return F.mse_loss(self.net(batch[0]), batch[1])


class Masked(Regression):
    def loss(self, batch):
        inputs, targets, mask = batch
        errors = (self.net(inputs) - targets).square()
        return {"loss": (errors * mask).sum() / mask.sum(), "weight": mask.sum()}  # NaN where nothing is valid


def fit(task, folder, **config):
    samestep.Trainer(samestep.Job(task, DATA), {**BASE, **config}, out=folder).fit()
    return Run(folder)


def plain_loop(task, optimizer, after_backward=lambda: None, after_step=lambda: None):
    losses = []
    for batch in batches():
        optimizer.zero_grad()
        loss = task.loss(batch)
        loss = loss["loss"] if isinstance(loss, dict) else loss
        loss.backward()
        after_backward()
        optimizer.step()
        after_step()
        losses.append(loss.item())
    return losses


def assert_equal(weights, module):
    torch.testing.assert_close(dict(weights), dict(module.state_dict()), rtol=0, atol=1e-9)


@pytest.fixture(params=["host", "accelerator"])
def verdict_on(request, monkeypatch):
    """Runs the code that an accelerator takes too, in which the host does not learn how an update went."""
    monkeypatch.setattr(connect(RankInfo(), "cpu"), "is_cpu", request.param == "host")


@pytest.mark.parametrize(
    ("settings", "make"),
    [
        ({"name": "sgd"}, lambda p: torch.optim.SGD(p, 0.01)),
        (
            {"name": "sgd", "momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
            lambda p: torch.optim.SGD(p, 0.01, 0.9, 0, 0.1, True),
        ),
        (
            {"name": "adam", "betas": [0.5, 0.9], "weight_decay": 0.1},
            lambda p: torch.optim.Adam(p, 0.01, (0.5, 0.9), weight_decay=0.1),
        ),
        ({"name": "adamw"}, lambda p: torch.optim.AdamW(p, 0.01)),
        ({"name": "adamw", "args": {"amsgrad": True}}, lambda p: torch.optim.AdamW(p, 0.01, amsgrad=True)),
        ({"name": "adadelta"}, lambda p: torch.optim.Adadelta(p, 0.01)),
    ],
)
def test_one_micro_batch_equals_a_plain_loop(settings, make, tmp_path, verdict_on):
    reference = Regression()
    losses = plain_loop(reference, make(reference.parameters()))
    run = fit(Regression(), tmp_path, optimizer={"lr": 0.01, **settings})
    assert_equal(run.weights(), reference)
    assert [line["loss"] for line in run.metrics("train")] == pytest.approx(losses, abs=1e-9)


@pytest.mark.parametrize("kind", [Regression, Masked])
@pytest.mark.parametrize("micro_batch_size", [1, 5])
@pytest.mark.parametrize("bitwise", [False, True])
def test_accumulation_equals_one_big_batch(kind, micro_batch_size, bitwise, tmp_path, verdict_on):
    reference = kind(norm=False)
    losses = plain_loop(reference, torch.optim.SGD(reference.parameters(), 0.1, 0.9))
    optimizer = {"name": "sgd", "lr": 0.1, "momentum": 0.9}
    run = fit(kind(norm=False), tmp_path, optimizer=optimizer, micro_batch_size=micro_batch_size, bitwise=bitwise)
    assert_equal(run.weights(), reference)
    assert [line["loss"] for line in run.metrics("train")] == pytest.approx(losses, abs=1e-9)
    assert not run.events("skipped_step")


def test_groups_clipping_schedule_and_average(tmp_path, verdict_on):
    reference = Regression()
    first, norm, _, last = reference.net
    first.bias.requires_grad = False
    groups = [
        {"params": [first.weight]},
        {"params": norm.parameters(), "weight_decay": 0},
        {"params": [last.weight], "lr": 0.5},
        {"params": [last.bias], "lr": 0.5, "weight_decay": 0},
    ]
    optimizer = torch.optim.SGD(groups, 0.1, weight_decay=0.2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
    average, norms = copy.deepcopy(reference), []

    def after_step():
        scheduler.step()
        for mine, theirs in zip(average.state_dict().values(), reference.state_dict().values(), strict=True):
            mine.copy_(0.8 * mine + 0.2 * theirs if mine.is_floating_point() else theirs)

    plain_loop(
        reference,
        optimizer,
        lambda: norms.append(nn.utils.clip_grad_norm_(reference.parameters(), 0.5).item()),
        after_step,
    )
    settings = {"name": "sgd", "lr": 0.1, "weight_decay": 0.2, "decay_norms_and_biases": False, "clip_norm": 0.5}
    settings["groups"] = [{"match": "net.3", "lr_scale": 5}, {"match": "*.0.bias", "frozen": True}]
    run = fit(Regression(), tmp_path, optimizer=settings, schedule="cosine", ema={"decay": 0.8})
    assert_equal(run.weights(), reference)
    assert_equal(run.weights("ema"), average)
    assert max(norms) > 0.5
    assert [line["grad_norm"] for line in run.metrics("train")] == pytest.approx(norms)


def test_buffers_are_the_mean_over_micro_batches(tmp_path):
    task = Regression()
    task.register_buffer("constant", torch.tensor([0.1, -float("inf"), 1 / 3], dtype=torch.float32))
    with torch.no_grad():
        parts = task.net[0](batches()[0][0]).split(5)
    weights = fit(task, tmp_path, steps=1, micro_batch_size=5, ema={"decay": 0.5}).weights()
    torch.testing.assert_close(weights["net.1.running_mean"], sum(0.1 * part.mean(0) for part in parts) / 3)
    assert weights["net.1.num_batches_tracked"] == 1
    assert weights["constant"].equal(torch.tensor([0.1, -float("inf"), 1 / 3]))
    assert weights["constant"].equal(task.ema.constant)


class Adversaries(samestep.Task):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.generator = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))
        self.critic = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
        self.double()

    def phases(self):
        return [
            samestep.Phase("g", self.generator, self.generator_loss, every=2),
            samestep.Phase("d", self.critic, self.critic_loss, after=2, before=6),
        ]

    def generator_loss(self, batch):
        fake = self.generator(batch[0])
        return {"loss": F.softplus(-self.critic(fake)).mean(), "outputs": {"fake": fake}}

    def critic_loss(self, batch, outputs):
        return F.softplus(-self.critic(batch[1])).mean() + F.softplus(self.critic(outputs["fake"])).mean()


def test_phases_equal_a_plain_gan_loop(tmp_path, verdict_on):
    reference = Adversaries()
    for_g, for_d = (
        torch.optim.SGD(reference.generator.parameters(), 0.1, 0.5),
        torch.optim.SGD(reference.critic.parameters(), 0.3, 0.5),
    )
    for step, batch in enumerate(batches()):
        result = reference.generator_loss(batch)
        if step % 2 == 0:
            for_g.zero_grad()
            result["loss"].backward()
            for_g.step()
        if 2 <= step <= 6:
            for_d.zero_grad()
            reference.critic_loss(batch, {"fake": result["outputs"]["fake"].detach()}).backward()
            for_d.step()
    optimizer = {"name": "sgd", "lr": 0.1, "momentum": 0.5}
    run = fit(Adversaries(), tmp_path, optimizer=optimizer, phases={"d": {"optimizer": {"lr": 0.3}}})
    assert_equal(run.weights(), reference)
    line = run.metrics("train")[2]
    assert (line["loss"], line["lr"], line["d/lr"]) == (line["g/loss"] + line["d/loss"], 0.1, 0.3)


def test_phases_over_one_module_share_an_optimizer(tmp_path):
    class Twice(Regression):
        def phases(self):
            return [samestep.Phase("a", self.net, self.loss), samestep.Phase("b", self.net, self.loss)]

    reference = Regression(norm=False)
    optimizer = torch.optim.AdamW(reference.parameters())
    for batch in batches():
        for _ in range(2):
            optimizer.zero_grad()
            reference.loss(batch).backward()
            optimizer.step()
    assert_equal(fit(Twice(norm=False), tmp_path).weights(), reference)


@pytest.mark.parametrize(
    "optimizer", [{"name": "adamw"}, {"name": "sgd", "momentum": 0.9, "weight_decay": 0.1}, {"name": "lion"}]
)
@pytest.mark.parametrize("fault", ["nan", "no weight"])
def test_a_step_without_an_update_leaves_everything_untouched(optimizer, fault, tmp_path, verdict_on):
    class Faulty(Regression):
        def loss(self, batch):
            loss = super().loss(DATA[:12])
            if self.step in (0, 3):
                return {"loss": loss * float("nan"), "weight": torch.tensor(12 if fault == "nan" else 0)}
            return loss

    class Healthy(Regression):
        def loss(self, batch):
            return super().loss(DATA[:12])

    run = fit(Faulty(), tmp_path / "faulty", steps=6, optimizer=optimizer)
    fit(healthy := Healthy(), tmp_path / "healthy", steps=4, optimizer=optimizer)
    assert_equal(run.weights(), healthy)
    assert [event["step"] for event in run.events("skipped_step")] == ([1, 4] if fault == "nan" else [])
    assert [line["loss"] is None for line in run.metrics("train")] == [True, False, False, True, False, False]


def test_fp16_survives_large_weights_and_backs_off(tmp_path, verdict_on):
    class Pixels(Regression):
        def loss(self, batch):
            return {
                "loss": 100 * F.mse_loss(self.net(batch[0].float()).float(), batch[1].float()),
                "weight": torch.tensor(5e6),
            }

    run = fit(Pixels(norm=False).float(), tmp_path / "half", steps=60, precision="fp16", optimizer={"lr": 0.01})
    losses = [line["loss"] for line in run.metrics("train") if line["loss"] is not None]
    assert 0 < len(run.events("loss_scale")) < 15 and not run.events("skipped_step")
    assert run.metrics("train")[-1]["loss_scale"] == 65536 / 2 ** len(run.events("loss_scale"))
    assert sum(losses[-8:]) < 0.8 * sum(losses[:8])


class HostReads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function in (
            torch.ops.aten._local_scalar_dense.default,
            torch.ops.aten.nonzero.default,
            torch.ops.aten.equal.default,
        )
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(("name", "reads_a_step"), [("adamw", 0), ("sgd", 0), ("lamb", 0), ("lars", 0), ("lion", 1)])
def test_host_synchronisations_between_log_lines(name, reads_a_step, tmp_path, monkeypatch):
    monkeypatch.setattr(connect(RankInfo(), "cpu"), "is_cpu", False)
    config = {
        **BASE,
        "micro_batch_size": 4,
        "log": {"every": 100},
        "ema": True,
        "optimizer": {"name": name, "clip_norm": 1},
    }
    steps = samestep.Trainer(samestep.Job(Masked(), DATA), config, out=tmp_path).steps()
    next(steps)
    with monkeypatch.context() as patch, HostReads() as reads:
        for method in ("tolist", "numpy"):
            patch.setattr(torch.Tensor, method, lambda tensor: pytest.fail("read on the host"))
        for _ in range(5):
            next(steps)
    steps.close()
    assert reads.count == 5 * reads_a_step
