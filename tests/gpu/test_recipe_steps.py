"""The host never waits for the device in a step of a preset, here at toy sizes and on made-up data."""

import contextlib
import gc
import math

import pytest
import torch

import samestep
from gpu.presets import PRESETS, build, write_data
from gpu.test_step_costs import no_host_wait
from harness import Run
from samestep.recipes.graph.parts import Part
from samestep.recipes.graph.task import Graph

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    write_data(root := tmp_path_factory.mktemp("data"))
    return root


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    (tmp_path / "cache").mkdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    gc.collect()


def trainer(preset, data, out, *settings):
    return samestep.Trainer(*build(preset, data, *settings), out)


@pytest.mark.parametrize("preset", PRESETS)
def test_the_host_never_waits_in_a_step(preset, data, tmp_path):
    with contextlib.closing(trainer(preset, data, tmp_path / "run", "shared_batch_norm=null").steps()) as steps:
        next(steps), next(steps)
        with no_host_wait():
            assert next(steps) == 3


@pytest.mark.parametrize("preset", ["byol", "audio-quantizer"])
def test_state_that_is_masked_on_the_device_moves_as_if_the_host_had_waited(preset, data, tmp_path, monkeypatch):
    def spoilt_loss(task, phase, batch, outputs):
        result = loss(task, phase, batch, outputs)
        return result | {"loss": result["loss"] * (math.nan if task.step == 1 else 1)}

    loss, runs = Graph._phase_loss, [Run(tmp_path / name) for name in ("masked", "waited")]
    monkeypatch.setattr(Graph, "_phase_loss", spoilt_loss)
    for run in runs:
        torch.manual_seed(0)
        summary = trainer(preset, data, run.out, "log.every=3", "precision=fp32", "optimizer={name: sgd}").fit(
            stop_at=3
        )
        assert summary["skipped_updates"] == 1
        monkeypatch.setattr(Part, "_masks_update", False)
    masked, waited = (
        {name: value for name, value in samestep.load_weights(run.out).items() if torch.is_tensor(value)}
        for run in runs
    )
    torch.testing.assert_close(masked, waited, rtol=1e-5, atol=1e-6)
    masked, waited = (run.metrics("train")[-1] | {"data/files": 0} for run in runs)
    # As close as the weights: lerp rounds once, and the masked form twice.
    assert masked == {key: pytest.approx(v, rel=1e-5) if isinstance(v, float) else v for key, v in waited.items()}
