"""Optimisers from other packages: against a plain loop, and across process counts, shardings and resumes."""

import copy

import pytest
import torch
from torch import nn

import samestep
from harness import TASKS, Command, Run, assert_close, assert_same_bits
from tasks.optimised import OPTIMIZERS, WITH_CLOSURE, Regress, samples

STEPS = 6
CONFIG = {"steps": STEPS, "batch_size": 12, "workers": 0, "device": "cpu"}


def new_task(dtype=torch.float64, dropout=0.0):
    torch.manual_seed(0)
    return Regress(dropout, dtype)


def plain_loop(task, made, data, closure=False, clip_norm=None):
    optimizers = made if isinstance(made, list) else [made]

    def forward_backward():
        task.zero_grad()
        (loss := task.loss(data.tensors)).backward()
        if clip_norm:
            nn.utils.clip_grad_norm_(task.parameters(), clip_norm)
        return loss

    getattr(made, "train", bool)()
    for _ in range(STEPS):
        forward_backward()
        for optimizer in optimizers:
            optimizer.step(*[forward_backward] * closure)
    getattr(made, "eval", bool)()
    return task.state_dict()


class InOrder(Regress):
    """Sums its samples in one order, whatever the shuffle, so that a plain loop has the same bits."""

    def loss(self, batch):
        order = batch[0][:, 0].argsort()
        return super().loss([batch[0][order], batch[1][order]])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_has_the_bits_of_a_plain_loop_though_it_is_evaluated_saved_and_resumed(tmp_path, name):
    torch.manual_seed(0)
    first, data = InOrder(), samples(12)
    plain = copy.deepcopy(first)
    expected = plain_loop(plain, OPTIMIZERS[name](plain), data, name in WITH_CLOSURE)
    config = CONFIG | {"optimizer": {"closure": name in WITH_CLOSURE}, "eval": {"every": 2}, "checkpoint": {"every": 1}}
    for stop_at in (1, 4, None):
        job = samestep.Job(copy.deepcopy(first), data, data, optimizer=OPTIMIZERS[name])
        summary = samestep.Trainer(job, config, tmp_path).fit(stop_at=stop_at)
    for weights in (
        job.task.state_dict(),
        Run(tmp_path).weights(),
        samestep.load_weights(Run(tmp_path).checkpoints()[-1]),
    ):
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert summary["val"]["loss"] == pytest.approx(plain.loss(data.tensors).item(), rel=1e-6)
    assert not torch.equal(expected["net.0.weight"], first.net[0].weight)


def fit(out, task, config, **functions):
    job = samestep.Job(task, samples(12, task.net[0].weight.dtype), **functions)
    samestep.Trainer(job, CONFIG | config, out).fit()
    return task.state_dict()


def test_the_settings_name_classes_and_give_a_group_its_own(tmp_path):
    plain = new_task()
    hidden, biases = [plain.net[3].weight], [plain.net[n].bias for n in (0, 3, 5)]
    groups = [
        {"params": [plain.net[0].weight, plain.net[5].weight]},
        {"params": biases, "betas": (0.5, 0.6), "lr": 0.02},
    ]
    made = [torch.optim.NAdam(groups, lr=0.01, weight_decay=0.2), torch.optim.Muon(hidden, 0.03, 0.2, nesterov=False)]
    groups = [
        {"match": "net.3.weight", "name": "torch.optim:Muon", "lr_scale": 3, "args": {"nesterov": False}},
        {"match": "*.bias", "lr_scale": 2, "args": {"betas": [0.5, 0.6]}},
    ]
    settings = {"name": "torch.optim:NAdam", "lr": 0.01, "weight_decay": 0.2, "groups": groups}
    expected = plain_loop(plain, made, samples(12, torch.float64))
    torch.testing.assert_close(fit(tmp_path, new_task(), {"optimizer": settings}), expected, rtol=0, atol=1e-10)


def test_a_closure_gets_the_whole_batch_clipped_and_a_wrapper_gets_its_base_by_path(tmp_path):
    plain = new_task()
    expected = plain_loop(plain, OPTIMIZERS["sam"](plain), samples(12, torch.float64), True, clip_norm=0.2)
    settings = {"name": "pytorch_optimizer:SAM", "args": {"base_optimizer": "torch.optim:AdamW"}}
    config = {"micro_batch_size": 5, "optimizer": settings | {"lr": 0.01, "closure": True, "clip_norm": 0.2}}
    torch.testing.assert_close(fit(tmp_path, new_task(), config), expected, rtol=0, atol=1e-10)


class Probe(torch.optim.SGD):
    def step(self, closure):
        parameters = self.param_groups[0]["params"]
        before = [parameter.grad.clone() for parameter in parameters]
        draws = [(closure(), torch.rand(()))[1] for _ in range(2)]
        assert all(torch.equal(p.grad, gradient) for p, gradient in zip(parameters, before, strict=True))
        assert draws[0] != draws[1]
        super().step()


def test_a_closure_repeats_the_random_numbers_and_the_batch_and_moves_no_buffer(tmp_path):
    class Careless(Regress):
        def loss(self, batch):
            batch[0].mul_(2)
            return super().loss(batch)

    def train(out, kind):
        torch.manual_seed(0)
        task = Careless(dropout=0.5)
        task.net.insert(1, nn.BatchNorm1d(16))
        config = {"micro_batch_size": 4, "optimizer": {"closure": kind is Probe}}
        return fit(out, task, config, optimizer=lambda module: kind(module.parameters(), lr=0.1))

    torch.testing.assert_close(train(tmp_path / "a", Probe), train(tmp_path / "b", torch.optim.SGD), rtol=0, atol=0)


def test_an_update_is_given_up_if_its_closure_is_not_finite(tmp_path):
    class Reckless(torch.optim.SGD):
        def step(self, closure):
            self.param_groups[0]["params"][0].mul_(torch.nan if task.step == STEPS - 1 else 1)
            super().step(closure)

    task, config = new_task(), {"optimizer": {"closure": True}}
    weights = fit(tmp_path / "a", task, config, optimizer=lambda module: Reckless(module.parameters(), lr=0.1))
    expected = fit(tmp_path / "b", new_task(), {"steps": STEPS - 1, "optimizer": {"name": "sgd", "lr": 0.1}})
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-12)
    assert [event["reason"] for event in Run(tmp_path / "a").events("skipped_step")] == ["non-finite gradient"]


def test_a_function_picks_the_same_parameters_on_resume(tmp_path):
    class Pausing(Regress):
        def before_step(self):
            self.net[0].requires_grad_(self.step not in (1, 2, 3))

    def train(out, stop_at=None):
        torch.manual_seed(0)
        job = samestep.Job(
            Pausing(), samples(12), optimizer=lambda m: torch.optim.Adam(p for p in m.parameters() if p.requires_grad)
        )
        samestep.Trainer(job, CONFIG, out).fit(stop_at=stop_at)
        return job.task.state_dict()

    train(tmp_path / "a", 3)
    torch.testing.assert_close(train(tmp_path / "a"), train(tmp_path / "b"), rtol=0, atol=0)


def test_lbfgs_gets_convolutions_in_row_order(tmp_path):
    class Convolve(samestep.Task):
        def loss(self, batch):
            return self.net(batch).square().mean()

    task = Convolve()
    task.net = nn.Sequential(*(nn.Conv2d(2, 2, 3, padding=1) for _ in range(6)))
    config = CONFIG | {"steps": 1, "optimizer": {"name": "torch.optim:LBFGS", "closure": True, "args": {"max_iter": 2}}}
    assert samestep.Trainer(samestep.Job(task, torch.randn(12, 2, 4, 4)), config, tmp_path).fit()["step"] == 1


def test_a_function_that_makes_another_optimiser_on_resume_is_noticed(tmp_path):
    fit(tmp_path, new_task(), {"steps": 2}, optimizer=OPTIMIZERS["adagrad"])
    with pytest.raises(samestep.InputError, match=r"was trained by Adagrad, and now has Muon\+AdamW"):
        fit(tmp_path, new_task(), {}, optimizer=OPTIMIZERS["muon"])


class Unsavable(torch.optim.SGD):
    def step(self):
        self.callback = lambda: None


def test_state_that_cannot_be_saved_is_found_at_the_first_step(tmp_path):
    with pytest.raises(samestep.RunError, match="keeps a function at optimizers/0/callback"):
        fit(tmp_path, task := new_task(), {}, optimizer=lambda module: Unsavable(module.parameters()))
    assert task.step == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "torch.optim:Nothing"}, "optimizer.name: 'torch.optim:Nothing' cannot be imported"),
        ({"name": "nowhere.py:Mine"}, "there is no file nowhere.py"),
        ({"name": "torch.optim:Muon"}, "'torch.optim:Muon' refuses these settings: .*2D"),
        ({"name": "torch.optim:LBFGS"}, "optimizer.closure: LBFGS needs a closure"),
        ({"name": "torch.optim:Adam", "args": {"amsgard": True}}, "Did you mean 'amsgrad'"),
        ({"groups": [{"match": "*.bias", "args": {"beta": 0.1}}]}, "'adamw' has no option 'beta'"),
        ({"groups": [{"match": "*.bias", "name": "sgd"}], "closure": True}, "needs a single optimiser"),
    ],
)
def test_mistakes_in_the_settings_are_named(tmp_path, settings, message):
    with pytest.raises(samestep.InputError, match=message):
        fit(tmp_path, new_task(), {"optimizer": settings})


def several(names, **options):
    return {
        **CONFIG,
        "recipe": f"{TASKS / 'optimised.py'}:several",
        "options": {"names": list(names), **options},
        "batch_size": 18,
        "micro_batch_size": 4,
        "schedule": {"name": "cosine", "warmup": 2},
        "eval": {"every": 2},
        "phases": {name: {"optimizer": {"closure": True}} for name in names if name in WITH_CLOSURE},
    }


@pytest.mark.parametrize(
    ("names", "sharding"),
    [
        (("muon", "schedule_free", "lbfgs", "odd"), "optimizer"),
        pytest.param(OPTIMIZERS, "none", marks=pytest.mark.slow),
        pytest.param(OPTIMIZERS, "optimizer", marks=pytest.mark.slow),
    ],
)
def test_the_same_bits_on_any_process_count_and_across_resumes(new_run, unbroken, names, sharding):
    run = new_run(several(names), bitwise=True, sharding=sharding)
    run.train("--stop-at", 2, nproc=3, status=75).train("--stop-at", 5, nproc=2, status=75).train()
    assert_same_bits(run, unbroken(several(names), bitwise=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "sharding"), [(("lion", "schedule_free", "sam", "lbfgs", "odd"), "none"), (("adagrad",), "full")]
)
def test_the_same_steps_in_float64(new_run, unbroken, names, sharding):
    config = several(names, dtype="float64")
    assert_close(
        new_run(config, sharding=sharding).train("--stop-at", 3, nproc=3, status=75).train(nproc=2), unbroken(config)
    )


@pytest.mark.slow
def test_an_optimiser_is_never_given_part_of_a_matrix(new_run):
    run = new_run(several(["muon"]), sharding="full")
    run.start(nproc=2).expect_error(2, "would give Muon some rows of each weight", "sharding=optimizer")


@pytest.mark.slow
def test_a_file_beside_the_config_and_the_rate_finder(new_run, tmp_path):
    (tmp_path / "mine.py").write_text("import torch\n\nclass Mine(torch.optim.Adam):\n    pass\n")
    run = new_run(CONFIG, recipe=f"{TASKS / 'optimised.py'}:build", optimizer="mine.py:Mine").train()
    assert f"{tmp_path}/mine.py:Mine" in (run.out / "config.yaml").read_text()
    run = new_run(CONFIG, "own", recipe=f"{TASKS / 'optimised.py'}:build", options={"optimizer": "muon"}).train()
    Run(run.out, run.out / "config.yaml").train("steps=8")  # it states every default
    Command(["lr-find", run.config, "batch_size=40"], tmp_path).expect(0, "for the optimiser's first group")
