import copy

import pytest
import torch

import samestep
from harness import TASKS
from samestep.recipes.graph.recipe import build

PARTS = TASKS / "graph_parts.py"

GAN = {
    "dataset": {"type": f"{PARTS}:Pairs"},
    "networks": {"generator": {"type": f"{PARTS}:mlp"}, "critic": {"type": f"{PARTS}:mlp", "outputs": 1}},
    "phases": {
        "generator": {
            "injectors": {"fake": {"network": "generator", "in": "x"}},
            "losses": {
                "pixel": {"type": "pix", "in": ["fake", "y"], "weight": 0.5},
                "gan": {"type": f"{PARTS}:fooling", "network": "critic", "weight": 0.1},
            },
        },
        "critic": {"losses": {"gan": {"type": f"{PARTS}:Telling", "critic": "critic", "in": ["y", "fake"]}}},
    },
}


@pytest.fixture(scope="session")
def toy_gan():
    """The options of a small GAN. Each change has a dotted key, and `@name` in it is a part in graph_parts.py."""

    def expanded(value):
        if isinstance(value, dict):
            return {key: expanded(item) for key, item in value.items()}
        return f"{PARTS}:{value[1:]}" if isinstance(value, str) and value.startswith("@") else value

    def options(changes=None):
        result = copy.deepcopy(GAN)
        for key, value in (changes or {}).items():
            *parents, last = key.split(".")
            holder = result
            for parent in parents:
                holder = holder.setdefault(parent, {})
            holder[last] = expanded(value)
        return result

    return options


@pytest.fixture
def toy_job(toy_gan):
    def job(changes=None):
        torch.manual_seed(0)
        return build(**toy_gan(changes))

    return job


@pytest.fixture
def toy_trainer(tmp_path):
    """In this process. It logs every step."""

    def trainer(job, out="run", **config):
        defaults = {"steps": 4, "batch_size": 6, "workers": 0, "device": "cpu", "log": {"every": 1}}
        return samestep.Trainer(job, {**defaults, "optimizer": {"name": "sgd", "lr": 0.1}, **config}, tmp_path / out)

    return trainer
