"""The test vectors that the upstream projects' own code made, and ways to train what `compat` translates."""

import json
import math

import safetensors.torch
import torch

import harness
from samestep.cli.job import call_recipe
from samestep.cli.train import read_command
from samestep.config.draft import Draft


class Case:
    def __init__(self, name):
        self.folder = harness.real_data("upstream") / name
        self.about = json.loads((self.folder / "case.json").read_text())
        self.vectors = safetensors.torch.load_file(self.folder / "vectors.safetensors")

    def weights(self):
        """Of a network that is too large to store, under upstream's names and in its order."""
        weights = {}
        for k, (name, shape, dtype, centre, spread, _) in enumerate(
            json.loads((self.folder / "tensors.json").read_text())
        ):
            i = torch.arange(1, math.prod(shape) + 1)
            h = (i * (7919 * i + 104729 * (k + 1)) + 15485863 * k) % 1000003
            weights[name] = (centre + spread * (2 * h.double() / 1000003 - 1)).to(getattr(torch, dtype)).reshape(shape)
        return weights

    def error(self, name, found):
        return difference(found, self.vectors[name])

    def check(self, **found):
        errors = {name: self.error(name, tensor) for name, tensor in found.items()}
        assert max(errors.values()) < 1e-5, errors


def difference(found, wanted):
    assert found.shape == wanted.shape
    return float((found.detach() - wanted).abs().max() / wanted.abs().max())


def job_of(translation, *overrides):
    """The job, and the config for a Trainer."""
    draft = Draft(translation.config)
    for assignment in ("workers=0", *overrides):
        draft.override(assignment)
    job = call_recipe(draft, read_command(draft)).job
    return job, {key: value for key, value in draft.values.items() if key not in ("recipe", "options")}
