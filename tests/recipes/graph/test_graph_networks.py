"""Frozen, wrapped, pretrained and shared networks, and serving them."""

import copy

import pytest
import torch
from torch import nn

import harness
import samestep
from samestep.recipes.graph import serving
from samestep.recipes.graph.parts import Network
from samestep.serving import Predictor, SavedModel


def same(module, weights):
    return all(value.equal(weights[key]) for key, value in module.state_dict().items())


def snapshot(module):
    return copy.deepcopy(module.state_dict())


WRAPPED = {
    "networks.body": {"type": "@mlp", "norm": True, "dropout": 0.5},
    "networks.generator": {"type": "@Headed", "body": "body"},
}


def test_a_frozen_network_stays_as_it_is_even_inside_a_trained_one(toy_job, toy_trainer):
    job = toy_job({**WRAPPED, "networks.body.frozen": True, "val_dataset": {}})
    body, head = snapshot(job.task.body), snapshot(job.task.generator.head)
    for _ in toy_trainer(job, eval={"every": 2}).steps():
        assert not any(module.training for module in job.task.body.modules()) and job.task.generator.head.training
    assert same(job.task.body, body) and not same(job.task.generator.head, head)


def test_a_wrapped_network_joins_in_at_its_step_and_each_weight_moves_once(toy_job, toy_trainer):
    job = toy_job({**WRAPPED, "networks.body.after": 2})
    weight = job.task.body[0].weight
    start, moves = weight.clone(), []
    for step in toy_trainer(job, steps=3).steps():
        moves.append(not weight.equal(start))
        if step == 2:
            assert not weight.requires_grad
    assert moves == [False, False, True]


def test_each_network_loads_its_own_weights(toy_job, toy_trainer, tmp_path):
    source = toy_job()
    toy_trainer(source, "first").fit()
    nested = {f"module.disc.{key}": value for key, value in source.task.critic.state_dict().items()}
    torch.save({"state_dict": nested}, tmp_path / "public.pth")
    changes = {
        "networks": {"unloaded": {"type": "@mlp", "frozen": True}, "generator": {"type": "@mlp"}},
        "networks.generator.weights": str(tmp_path / "first"),
        "networks.critic": {"type": "@mlp", "outputs": 1, "weights": {"path": tmp_path / "public.pth"}},
        "networks.critic.weights.prefix": "disc",
    }
    job = toy_job(changes)
    toy_trainer(job, optimizer={"name": "sgd", "lr": 0}).fit(stop_at=2)
    assert same(job.task.generator, snapshot(source.task.generator))
    assert same(job.task.critic, snapshot(source.task.critic))

    (tmp_path / "public.pth").unlink()  # a resume needs it no more
    assert toy_trainer(toy_job(changes), optimizer={"name": "sgd", "lr": 0}).fit()["step"] == 4
    with pytest.raises(samestep.InputError, match=r"options\.networks\.critic\.weights: Cannot read"):
        toy_trainer(toy_job(changes), "new").fit()


def test_a_file_whose_keys_begin_with_the_networks_name_is_read_either_way(toy_job, tmp_path):
    class Renaming(Network):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def forward(self, x):
            return self.layer(x)

        def import_weights(self, weights):
            return {key.replace("generator.0", "layer"): value for key, value in weights.items()}

    stored = nn.Linear(4, 4).state_dict()
    for prefix in ("generator.0", "generator.layer"):  # a public layout, and another run
        torch.save({f"{prefix}.{key}": value for key, value in stored.items()}, tmp_path / "net.pth")
        job = toy_job({"networks.generator": {"type": Renaming, "weights": tmp_path / "net.pth"}})
        job.initialize()
        assert same(job.task.generator.layer, stored)


def test_weights_that_do_not_fit_are_refused_unless_asked_for(toy_job, tmp_path):
    stored = toy_job().task.generator.state_dict()
    torch.save(stored, file := tmp_path / "generator.pth")
    with pytest.raises(samestep.InputError, match=r"2 of another shape: 4\.weight .*, 4\.bias"):
        toy_job({"networks.critic.weights": file}).initialize()
    with pytest.raises(samestep.InputError, match="no weight in"):
        toy_job({"networks.critic.weights": {"path": file, "prefix": "absent"}}).initialize()
    job = toy_job({"networks.critic.weights": {"path": file, "strict": False}})
    job.initialize()
    assert job.task.critic[0].weight.equal(stored["0.weight"])


@pytest.mark.parametrize("frozen", [False, True])
def test_two_jobs_share_a_network_and_resume_exactly(toy_job, toy_trainer, tmp_path, frozen):
    def take_turns(name, rounds):
        first = toy_job({"networks.generator.norm": True, "dataset.jitter": 0.1})
        shared = first.task.generator
        second = toy_job({**WRAPPED, "networks.body": {"type": shared, "frozen": frozen}})
        settings = {"steps": 6, "optimizer": {"name": "adam", "lr": 0.01}}
        turns = [toy_trainer(job, f"{name}-{n}", **settings).steps() for n, job in enumerate((first, second))]
        for _ in range(rounds):
            for steps, is_trained in zip(turns, (True, not frozen), strict=True):
                before = snapshot(shared)
                next(steps)
                assert same(shared, before) != is_trained and shared.training
        for steps in turns:
            steps.close()
        return [snapshot(job.task) for job in (first, second)]

    unbroken = take_turns("unbroken", 6)
    take_turns("broken", 2)
    torch.testing.assert_close(take_turns("broken", 4), unbroken, rtol=0, atol=0)
    for number in range(2):
        assert harness.Run(tmp_path / f"broken-{number}").metrics() == (
            harness.Run(tmp_path / f"unbroken-{number}").metrics()
        )


class Downloading(Network):
    def __init__(self, pretrained: bool = True):
        super().__init__()
        self.pretrained, self.layer = pretrained, nn.Linear(4, 4)

    def forward(self, x):
        return self.layer(x)

    def export_weights(self, weights, layout):
        return {f"{layout}.{key}": value for key, value in weights.items()}


class Scaled(Predictor):
    def __init__(self, network: nn.Module, times: float = 1.0):
        self.network, self.times = network, times


class Versioned(nn.Linear):
    """As torchvision's MNASNet."""

    def __init__(self):
        super().__init__(4, 4)

    def _load_from_state_dict(self, weights, prefix, notes, *more):
        assert notes.get("version") == self._version
        super()._load_from_state_dict(weights, prefix, notes, *more)


def test_a_network_that_insists_on_its_version_loads_and_exports(toy_gan, toy_job, tmp_path):
    torch.save(stored := dict(Versioned().state_dict()), tmp_path / "net.pth")
    changes = {"networks.generator": {"type": Versioned, "weights": tmp_path / "net.pth"}}
    (job := toy_job(changes)).initialize()
    exported = serving.exports(SavedModel(toy_gan(changes), {}, job.task.state_dict(), torch.device("cpu")))
    (network := Versioned()).load_state_dict(exported.state_dict)
    assert same(network, stored)


def test_export_passes_over_a_network_without_weights(toy_gan, toy_job):
    options = toy_gan()
    options["networks"] = {"squash": "torch.nn:Tanh", **options["networks"]}
    task = toy_job().task
    assert same(task.generator, serving.exports(SavedModel(options, {}, task.state_dict(), "cpu")).state_dict)


def test_serving_builds_only_what_it_needs_and_downloads_nothing(toy_gan, toy_job):
    changes = {"networks.generator": Downloading, "predict": {"type": Scaled, "network": "generator", "times": 2}}
    task = toy_job(changes).task
    options = toy_gan({**changes, "networks.unused": lambda: pytest.fail("built"), "dataset": "gone.py:Data"})
    model = SavedModel(options, {}, task.state_dict(), torch.device("cpu"))
    predictor = serving.predictor(model, times="3")
    assert predictor.times == 3 and not predictor.network.pretrained and not predictor.network.training
    assert same(predictor.network, task.generator.state_dict())
    assert list(serving.exports(model, layout="old").state_dict) == ["old.layer.weight", "old.layer.bias"]
    task.critic.load_state_dict(serving.exports(model, "critic").state_dict, strict=True)
    for wrong, text in [
        (lambda: serving.predictor(model, time=3), "Did you mean 'times'"),
        (lambda: serving.exports(model, "critik"), "Did you mean 'critic'"),
        (lambda: serving.exports(model, "critic", layout="old"), "one layout"),
        (lambda: serving.exports(model, "critic").traceable(), "example="),
        (lambda: serving.exports(model, "critic", example=[1, 5]).traceable(), "cannot take the shape"),
        (lambda: serving.predictor(SavedModel(toy_gan(), {}, {}, model.device)), "no options.predict"),
    ]:
        with pytest.raises(samestep.InputError, match=text):
            wrong()
