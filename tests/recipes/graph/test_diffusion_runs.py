"""The diffusion presets as a user runs them, from training to predictions and exported weights."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import samestep
from harness import Command, Run
from samestep.recipes.graph.diffusion.unet import UNet

SHORT = ["steps=3", "batch_size=4", "micro_batch_size=2", "workers=0", "ema.decay=0.5", "eval.every=null"]
SHORT += ["options.vars.size=8", "options.vars.sampling_steps=2", "options.dataset.val_share=0.4"]
NARROW = ["width=8", "multipliers=[1,2]", "blocks=1", "attention=[2]"]
NARROW = [*(f"options.networks.unet.{key}" for key in NARROW), "options.evaluators.frechet.features=random"]


@pytest.fixture
def train(tmp_path):
    (tmp_path / "photos").mkdir()
    for number in range(10):
        pixels = np.random.default_rng(number).integers(0, 256, (5 + number, 11, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / "photos" / f"{number}.png")
    return lambda preset, *more: Run(tmp_path / "run", preset).train("options.data=photos", *SHORT, *more)


def test_the_small_preset_goes_from_training_through_eval_predict_and_export(train, tmp_path):
    run = train("diffusion/small")
    (logged,) = run.metrics("val")
    assert logged["samples"] == 4 and logged["frechet"] > 0 and "diffusion/mse_q4" in run.metrics("train")[0]
    assert sum(logged[f"diffusion/mse_q{n}"] for n in (1, 2, 3, 4)) / 4 == pytest.approx(logged["diffusion/mse"])
    assert {folder.name for folder in (run.out / "images").iterdir()} == {"hq", "lq", "implied", "sample"}

    output = Command(["eval", run.out], tmp_path).expect(0).output
    assert {"split": "val", **json.loads(output[output.index("{") :])} == logged

    (tmp_path / "broken.png").write_text("no image")
    Command(["predict", run.out, "broken.png", "photos/2.png", "--out", "big"], tmp_path).expect(2, "broken.png")
    assert [Image.open(file).size for file in (tmp_path / "big").iterdir()] == [(22, 14)]

    Command(["export", run.out, "--out", "unet.pth"], tmp_path).expect(0)
    UNet(16, (1, 2, 4), 1, (), condition_channels=5).load_state_dict(
        bare := samestep.load_weights(tmp_path / "unet.pth")
    )
    assert torch.equal(bare["out.2.weight"], run.weights("ema")["unet.out.2.weight"])


def test_the_unconditional_preset_draws_samples_without_an_input(train, tmp_path):
    run = train("diffusion/cifar10", *NARROW)
    Command(["predict", run.out, "count=3", "method=ddim", "--out", "drawn"], tmp_path).expect(0)
    sizes = {file.name: Image.open(file).size for file in (tmp_path / "drawn").iterdir()}
    assert sizes == {f"sample-000{number}.png": (8, 8) for number in range(3)}


def test_the_published_preset_samples_from_the_average_whichever_weights_are_evaluated(train, tmp_path):
    average = train("diffusion", *NARROW, "optimizer.lr=0.1").metrics("val")[0]
    live = ["eval.weights=live", "options.phases.unet.injectors.sample.ema=true", "options.data=photos"]
    run = Run(tmp_path / "live", "diffusion").train(*SHORT, *NARROW, "optimizer.lr=0.1", *live)
    assert run.metrics("val")[0]["frechet"] == average["frechet"] and run.metrics("val")[0]["loss"] != average["loss"]
