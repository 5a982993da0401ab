"""A graph's steps against plain loops, and what runs when."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.nn.functional import l1_loss, softplus

import harness
import samestep
from samestep.recipes.graph.parts import Loss, Part


def train_lines(tmp_path, out="run"):
    return harness.Run(tmp_path / out).metrics("train")


def whole_set(job):
    return (torch.stack([job.train[index][name] for index in range(len(job.train))]) for name in "xy")


class Witness:
    """A loss or injector that notes the steps at which it is called."""

    def __init__(self):
        self.steps = steps = []

        class Noting(Part):
            def forward(self, fake):
                steps.append(self.step)
                return fake.square().mean()

        self.type = Noting


def test_a_timed_gan_equals_a_plain_loop(toy_job, toy_trainer):
    job = toy_job(
        {
            "dataset.size": 6,
            "phases.generator.every": 2,
            "phases.generator.losses.gan.after": 2,
            "phases.generator.losses.gan.ramp": 4,
            "phases.generator.losses.pixel.before": 5,
            "phases.critic.after": 1,
        }
    )
    generator, critic, average = map(copy.deepcopy, (job.task.generator, job.task.critic, job.task.generator))
    own = {"critic": {"optimizer": {"name": "adam", "lr": 0.01}}}
    optimizer = {"name": "sgd", "lr": 0.1, "momentum": 0.9, "clip_norm": 0.05}
    # Six samples in parts of four and two.
    toy_trainer(job, steps=9, micro_batch_size=4, optimizer=optimizer, phases=own, ema={"decay": 0.9}).fit()

    x, y = whole_set(job)
    optimizers = torch.optim.SGD(generator.parameters(), 0.1, 0.9), torch.optim.Adam(critic.parameters(), 0.01)
    for step in range(9):
        fake = generator(x)
        if step % 2 == 0:
            gan = 0.1 * min(1, max(0, step - 2) / 4) * softplus(-critic(fake)).mean()
            optimizers[0].zero_grad()
            (gan + (0.5 * l1_loss(fake, y) if step <= 5 else 0)).backward()
            nn.utils.clip_grad_norm_(generator.parameters(), 0.05)
            optimizers[0].step()
        if step >= 1:
            optimizers[1].zero_grad()
            (softplus(-critic(y)).mean() + softplus(critic(fake.detach())).mean()).backward()
            optimizers[1].step()
        for mean, live in zip(average.parameters(), generator.parameters(), strict=True):
            mean.data.lerp_(live.data, 0.1)  # once a step, however many phases there are
    for ours, theirs in ((job.task.generator, generator), (job.task.critic, critic), (job.task.ema.generator, average)):
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    ("timing", "steps"),
    [({"after": 2, "before": 4}, [2, 3, 4]), ({"every": 3}, [0, 3]), ({"weight": 0}, []), ({"only": "eval"}, [])],
)
def test_an_inactive_loss_is_not_computed(toy_job, toy_trainer, timing, steps):
    witness = Witness()
    toy_trainer(toy_job({"phases.generator.losses.noted": {"type": witness.type, **timing}}), steps=6).fit()
    assert witness.steps == steps


def test_off_its_beat_a_phase_computes_only_what_later_ones_read(toy_job, toy_trainer, tmp_path):
    witness = Witness()
    job = toy_job({"phases.generator.every": 3, "phases.generator.injectors.extra": {"type": witness.type}})
    toy_trainer(job).fit()
    assert witness.steps == [0, 3]
    assert [("generator/loss" in line, "critic/loss" in line) for line in train_lines(tmp_path)] == [
        (step % 3 == 0, True) for step in range(4)
    ]


def test_a_phase_whose_losses_have_not_begun_makes_no_update(toy_job, toy_trainer):
    job = toy_job({"phases.critic.losses.gan.after": 2})
    start = job.task.critic[0].weight.clone()
    steps = toy_trainer(job, optimizer={"name": "adamw", "weight_decay": 0.5}).steps()
    assert [not job.task.critic[0].weight.equal(start) for _ in steps] == [False, False, True, True]


def test_a_phase_without_losses_feeds_one_that_requires_it(toy_gan, toy_job, toy_trainer, tmp_path):
    phases = toy_gan({"phases.critic.requires": "noisy", "phases.critic.losses.gan.in": ["noisy", "fake"]})["phases"]
    prepare = {"injectors": {"noisy": {"type": "noise", "in": "y", "add": True, "every": 2}}}
    toy_trainer(toy_job({"phases": {"prepare": prepare, **phases}})).fit()
    lines = train_lines(tmp_path)
    assert ["critic/loss" in line for line in lines] == [True, False, True, False]
    assert not [name for line in lines for name in line if name.startswith("prepare/")]


def test_switches_for_gradients_and_autocast(toy_job, toy_trainer):
    seen = {}

    def note(fake, label):
        seen[label] = (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), fake.dtype)

    switches = {"plain": {}, "still": {"grad": False}, "wide": {"autocast": False}}
    injectors = {f"phases.generator.injectors.{k}": {"type": note, "label": k, **v} for k, v in switches.items()}
    toy_trainer(toy_job(injectors), steps=1, precision="bf16").fit()
    assert seen == {
        "plain": (True, True, torch.bfloat16),
        "still": (False, True, torch.bfloat16),
        "wide": (True, False, torch.float32),
    }


def test_state_is_freed_after_its_last_reader(toy_job):
    made, alive = [], []

    def large(x):
        made.append(weakref.ref(value := x + 1))
        return value

    def later(x):
        alive.append(made[0]() is not None)

    injectors = {"large": large, "before": later, "used": {"type": "rescale", "in": "large"}, "after": later}
    job = toy_job({f"phases.generator.injectors.{name}": entry for name, entry in injectors.items()})
    result = next(job.task.phases()).loss(job.collate([job.train[0]]), {})
    assert alive == [True, False]
    assert list(result["outputs"]) == ["fake"]


def test_calls_unpack_methods_and_for_each(toy_job):
    seen = {}
    job = toy_job(
        {
            "networks.outer": {"type": "@Headed", "body": "generator"},
            "phases.generator.trains": "outer",
            "phases.generator.injectors": {
                "both": {"network": "outer", "method": "both", "in": "x", "out": ["fake", None]},
                "tripled": {"network": "outer", "in": {"x": "x"}, "args": {"times": 3}},
                "pair": {"type": lambda x, y: {"stack": torch.stack([x, y], 1), "n": 2}, "out": {"stack": "frames"}},
                "each": {"type": "for_each", "injector": {"network": "outer"}, "in": "frames"},
                "joined": {"type": "concatenate", "in": ["fake", "tripled"], "dim": 0},
                "look": lambda joined, each: seen.update(joined=joined, each=each),
            },
        }
    )
    x, y = whole_set(job)
    next(job.task.phases()).loss({"x": x, "y": y}, {})
    outer = job.task.outer
    torch.testing.assert_close(seen["joined"], torch.cat([job.task.generator(x), 3 * outer(x)]))
    torch.testing.assert_close(seen["each"], torch.stack([outer(x), outer(y)], 1))


def test_a_loss_adds_state_and_weighs_its_batch(toy_job, toy_trainer, tmp_path):
    class Positives(Loss):
        out = ("errors",)

        def forward(self, fake, y):
            errors = (fake - y)[y > 0].abs()
            return {"loss": errors.mean(), "weight": len(errors), "errors": errors}

    evaluators = {"count": {"type": lambda errors: samestep.Sum(len(errors))}}
    changes = {"dataset.size": 6, "val_dataset": {}, "evaluators": evaluators, "val_losses": True}
    job = toy_job({**changes, "phases.generator.losses": {"positives": Positives}})
    x, y = whole_set(job)
    expected = (job.task.generator(x) - y)[y > 0].abs().mean().item()
    summary = toy_trainer(job, steps=1, micro_batch_size=2).fit()
    assert train_lines(tmp_path)[0]["generator/positives"] == pytest.approx(expected)
    val = job.collate([job.val[index] for index in range(7)])
    errors = (job.task.generator(val["x"]) - val["y"])[val["y"] > 0].abs()
    assert summary["val"]["generator/positives"] == pytest.approx(errors.mean().item())
    assert summary["val"]["count"] == len(errors)


@pytest.mark.parametrize("weighted", [(), ("generator",), ("critic",), ("generator", "critic")])
def test_the_validation_loss_adds_each_phases_own_mean(toy_job, toy_trainer, weighted):
    def errors(phase, fake, y):
        found = (fake - y).abs() if phase == "generator" else (fake + y).square()
        return found[y > 0 if phase == "generator" else y < -0.5] if phase in weighted else found

    def loss(phase):
        def function(fake, y, network):
            found = errors(phase, fake, y)
            return {"loss": found.mean() + 0 * network(y).sum(), "weight": len(found) if phase in weighted else None}

        return {"own": {"type": function, "in": ["fake", "y"], "network": phase, "weight": 0.5}}

    job = toy_job({"val_dataset": {}, **{f"phases.{phase}.losses": loss(phase) for phase in ("generator", "critic")}})
    found = toy_trainer(job, steps=1, eval={"batch_size": 3}).fit()["val"]
    val = job.collate([job.val[index] for index in range(7)])
    fake = job.task.generator(val["x"]).detach()
    wanted = {f"{phase}/loss": 0.5 * float(errors(phase, fake, val["y"]).mean()) for phase in ("generator", "critic")}
    wanted["loss"] = sum(wanted.values())
    assert {name: value for name, value in found.items() if "loss" in name} == pytest.approx(wanted)


def test_cross_entropy_is_the_mean_over_the_labels_however_padding_falls(toy_job, toy_trainer, tmp_path):
    x, labels = torch.randn(6, 4, generator=torch.manual_seed(0)), torch.tensor([-100, 2, -100, -100, 0, 3])
    samples = [{"x": x[index], "y": labels[index]} for index in range(6)]
    changes = {"dataset": lambda: samples, "networks.critic": None, "phases.critic": None}
    job = toy_job({**changes, "phases.generator.losses": {"guess": {"type": "cross_entropy", "in": ["fake", "y"]}}})
    plain = copy.deepcopy(job.task.generator)
    toy_trainer(job, steps=1, micro_batch_size=1).fit()
    (expected := nn.functional.cross_entropy(plain(x), labels)).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    torch.testing.assert_close(job.task.generator.state_dict(), plain.state_dict())
    assert train_lines(tmp_path)[0]["guess"] == pytest.approx(expected.item())


def test_evaluation_runs_what_is_read_in_evaluation_mode_and_leaves_the_modes(toy_job, toy_trainer):
    unread = Witness()
    job = toy_job(
        {
            "val_dataset": {},
            "networks.generator.dropout": 0.5,
            "phases.generator.injectors.fake.only": "train",
            "phases.generator.injectors.mean": {"network": "generator", "ema": True, "in": "x", "out": "fake"},
            "phases.generator.injectors.mean.only": "eval",
            "phases.generator.injectors.unread": {"type": unread.type, "only": "eval"},
            "evaluators": {"first": "@Worst", "second": {"type": "@Worst", "in": ["x", "y"]}},
        }
    )
    val = toy_trainer(job, ema={"decay": 0.5}, eval={"batch_size": 3}).fit()["val"]
    batch = job.collate([job.val[index] for index in range(7)])
    assert val["worst"] == pytest.approx((job.task.ema.generator(batch["x"]) - batch["y"]).abs().max().item())
    assert val["second/worst"] == pytest.approx((batch["x"] - batch["y"]).abs().max().item())
    assert "loss" not in val and not unread.steps
    assert all(module.training for module in job.task.modules())


def test_a_part_learns_only_in_the_phase_that_trains_it(toy_job, toy_trainer):
    job = toy_job({"dataset.size": 6, "networks.critic": "@centred_mlp", "phases.critic.every": 2})
    x, y = whole_set(job)
    fake = job.task.generator(x).detach()
    toy_trainer(job, steps=2, micro_batch_size=3).fit()
    torch.testing.assert_close(job.task.critic[0].mean, 0.5 * torch.cat([y, fake]).mean(0))


def test_a_loss_that_is_not_finite_is_named_and_spoils_no_weight(toy_job, toy_trainer, tmp_path):
    job = toy_job({"phases.generator.losses.wild": {"type": lambda fake: fake.sum() / 0, "after": 1, "before": 1}})
    toy_trainer(job).fit()
    (skipped,) = harness.Run(tmp_path / "run").events("skipped_step")
    assert skipped["phase"] == "generator" and "wild" in skipped["reason"] and "pixel" not in skipped["reason"]
    assert all(parameter.isfinite().all() for parameter in job.task.parameters())


def test_a_fault_inside_a_part_says_which(toy_job):
    job = toy_job({"phases.generator.injectors.broken": lambda x: x @ x})
    with pytest.raises(RuntimeError, match=r"options\.phases\.generator\.injectors\.broken"):
        next(job.task.phases()).loss(job.collate([job.train[0]]), {})
