"""The Fréchet distance, and when it may be called FID."""

import hashlib
import math

import numpy as np
import pytest
import scipy.linalg
import torch
from safetensors.torch import save_file
from torch.nn import functional
from torchvision import models

import samestep
from samestep.recipes.graph.diffusion import features
from samestep.recipes.graph.diffusion.frechet import Frechet


def score(evaluator, real, generated, batch=1000):
    with torch.no_grad():
        parts = [evaluator(*pair) for pair in zip(real.split(batch), generated.split(batch), strict=True)]
    return evaluator.summarize({name: sum(part[name].value for part in parts) for name in parts[0]})


def smooth_images(count):
    images = functional.interpolate(torch.rand(count, 3, 3, 3), (16, 16), mode="bilinear")
    return (images * 255).round() / 127.5 - 1


@pytest.mark.parametrize("batch", [7, 200])
def test_summed_statistics_give_the_textbook_distance_in_any_batches(batch):
    torch.manual_seed(0)
    evaluator, real, generated = Frechet(), smooth_images(200), smooth_images(200).abs()
    a, b = (evaluator.features((images + 1) / 2).double().numpy() for images in (real, generated))
    root = scipy.linalg.sqrtm(np.cov(a.T) @ np.cov(b.T)).real
    expected = np.square(a.mean(0) - b.mean(0)).sum() + np.trace(np.cov(a.T) + np.cov(b.T) - 2 * root)
    assert score(evaluator, real, generated, batch) == {"frechet": pytest.approx(expected, rel=1e-5)}


def test_the_distance_grows_with_the_damage_even_with_fewer_images_than_features():
    torch.manual_seed(0)
    real, evaluator = smooth_images(10), Frechet()
    distances = [score(evaluator, real, real + noise * torch.randn_like(real))["frechet"] for noise in (0, 0.1, 0.3)]
    assert distances[0] == pytest.approx(0, abs=1e-5) and distances[0] < distances[1] < distances[2]
    assert math.isnan(score(evaluator, real[:1], real[:1])["frechet"])
    assert math.isnan(score(evaluator, real, real * math.nan)["frechet"])


def test_random_features_do_not_depend_on_the_seed():
    images = smooth_images(2)
    assert torch.equal(features.RandomFeatures()(images), features.RandomFeatures()(images))


def test_only_the_standard_inception_file_gives_a_fid(tmp_path, monkeypatch):
    file, images = tmp_path / "inception.safetensors", smooth_images(2)
    save_file(models.Inception3(1008, aux_logits=False, init_weights=False).state_dict(), file)
    other = Frechet("inception", file)
    assert other.features(images[:1]).shape == (1, 2048)
    moments = {"real": torch.eye(2) * 2, "generated": torch.eye(2) * 2}
    assert list(other.summarize(moments)) == ["frechet"]
    monkeypatch.setattr(features, "_STANDARD_INCEPTION_SHA256", hashlib.sha256(file.read_bytes()).hexdigest())
    assert list(Frechet("inception", file).summarize(moments)) == ["fid"]
    with pytest.raises(samestep.InputError, match=r"weights: .* is for another network"):
        Frechet("test_resnet", file)


def test_a_timm_network_takes_its_weights_from_a_file(tmp_path):
    import timm

    network, images = timm.create_model("test_resnet").eval(), torch.rand(1, 3, 160, 160)
    save_file(network.state_dict(), tmp_path / "net.safetensors")
    mean, std = (torch.tensor(network.pretrained_cfg[key]).reshape(3, 1, 1) for key in ("mean", "std"))
    expected = network.forward_features((images - mean) / std).mean((2, 3))
    torch.testing.assert_close(Frechet("test_resnet", tmp_path / "net.safetensors").features(images), expected)


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        ({"features": "inception"}, "weights: Inception needs its weights"),
        ({"features": "resnet81"}, "^features: there is no network 'resnet81'. Did you mean"),
        ({"weights": __file__}, "weights: random features take none"),
        ({"range": (1, 0)}, "range: "),
    ],
)
def test_mistakes_are_named(keys, text):
    with pytest.raises(samestep.InputError, match=text):
        Frechet(**keys)
