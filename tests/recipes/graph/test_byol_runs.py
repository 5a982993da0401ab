"""The BYOL presets as a user runs them, from training to embeddings and exported weights."""

import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torchvision import transforms

import samestep
from harness import Command, Run, assert_same_bits
from samestep.config.draft import read_source
from samestep.recipes.graph.recipe import build

SHORT = ["steps=4", "batch_size=11", "micro_batch_size=3", "bitwise=true", "workers=0", "log.every=1", "eval.every=2"]
SHORT += ["eval.batch_size=5", "options.vars.val_share=0.25", "options.networks.byol.hidden=16"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number in range(16):
        (folder / "ab"[number % 2]).mkdir(exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 256, (73, 77, 3), np.uint8)
        pixels[..., number % 2] //= 4
        Image.fromarray(pixels).save(folder / "ab"[number % 2] / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def trained(photos, tmp_path_factory):
    return Run(tmp_path_factory.mktemp("byol") / "run", "byol/small").train(f"options.data={photos}", *SHORT)


@pytest.mark.slow
def test_the_same_bits_on_one_two_and_three_processes_and_across_a_resume(trained, photos, tmp_path):
    run = Run(tmp_path / "run", "byol/small")
    run.train(f"options.data={photos}", *SHORT, "--stop-at", 2, nproc=2, status=75)
    key = "byol.target.0.net.conv1.0.weight"
    halfway = samestep.load_weights(run.checkpoints()[-1])[key]
    assert_same_bits(run.train(f"options.data={photos}", *SHORT, nproc=3), trained)
    weights = run.weights()
    assert not torch.equal(weights[key], halfway)
    assert not torch.equal(weights[key], weights["backbone.net.conv1.0.weight"])


def test_eval_repeats_the_probe_and_timm_repeats_the_embeddings(trained, photos, tmp_path):
    output = Command(["eval", trained.out], tmp_path).expect(0).output
    assert {"split": "val", **json.loads(output[output.index("{") :])} == trained.metrics("val")[-1]

    Command(["predict", trained.out, photos / "a" / "0.png", "--out", "vectors.json"], tmp_path).expect(0)
    Command(["export", trained.out, "--out", "backbone.pth"], tmp_path).expect(0)
    network = timm.create_model("test_resnet", num_classes=0).eval()
    network.load_state_dict(torch.load(tmp_path / "backbone.pth"))
    image = transforms.ToTensor()(transforms.CenterCrop(64)(Image.open(photos / "a" / "0.png")))
    expected = network(transforms.Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])(image)[None])
    (row,) = json.loads((tmp_path / "vectors.json").read_text())
    torch.testing.assert_close(torch.tensor([row["embedding"]]), expected)


def test_the_published_preset_trains_on_a_folder_without_classes(photos, tmp_path):
    smaller = ["options.vars.size=32", "options.vars.eval_size=32", "options.networks.backbone.model=test_resnet"]
    config = read_source("byol", [*SHORT, *smaller, "steps=2", "batch_size=6", "bitwise=false", "device=cpu"]).values
    job = build(**config.pop("options") | {"data": photos / "a"})
    del config["recipe"]
    scores = samestep.Trainer(job, config, tmp_path / "run").fit()["val"]
    assert scores["samples"] == 4 and scores["knn"] in (0, 0.5, 1)
