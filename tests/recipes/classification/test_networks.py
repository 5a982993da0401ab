"""The networks against torchvision's and timm's own, and where their weights come from."""

import functools
import hashlib
import http.server
import re
import threading

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import save_file
from torchvision import models

import samestep
from harness import real_data
from samestep.recipes.classification import networks
from samestep.recipes.classification.networks import freeze_first_layers, make_network
from samestep.recipes.classification.pretrained import load_body
from samestep.recipes.classification.recipe import build
from samestep.recipes.common import downloads


def loaded(name, num_classes, size, weights=None):
    load_body(network := make_network(name, num_classes, size), weights)
    return network


def trainable(module):
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)


def assert_same_body(network, original, head):
    mine = network.module.state_dict()
    body = {name: value for name, value in original.state_dict().items() if not name.startswith(head)}
    torch.testing.assert_close({name: mine[name] for name in body}, body, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "stock", "count", "head"),
    [
        ("resnet", models.resnet18, 11_181_642, "fc"),
        ("densenet", models.densenet121, 6_964_106, "classifier"),
        ("mobilenetv2", models.mobilenet_v2, 2_236_682, "classifier.1"),
        ("mnasnet", models.mnasnet1_0, 3_115_122, "classifier.1"),
    ],
)
def test_a_reference_network_has_its_published_size_and_takes_torchvisions_weights(tmp_path, name, stock, count, head):
    original = stock()
    # As the oldest published files are: no counters, and DenseNet's keys with a dot more.
    stored = {
        re.sub(r"(denselayer\d+\.(?:norm|conv))(\d)", r"\1.\2", key): value
        for key, value in original.state_dict().items()
        if "num_batches" not in key
    }
    torch.save(stored, tmp_path / "w.pth", _use_new_zipfile_serialization=False)
    network = loaded(name, 10, 224, weights=tmp_path / "w.pth")
    assert trainable(network.module) == count
    assert network.module.get_submodule(head) is network.head
    assert not any(m.p for m in network.module.modules() if isinstance(m, torch.nn.Dropout))
    assert_same_body(network, original, head)
    assert {m.momentum for m in network.module.modules() if isinstance(m, torch.nn.BatchNorm2d)} == {0.1}
    network.module.load_state_dict(dict(network.module.state_dict()))  # as a resume does: without PyTorch's notes
    assert network.module(torch.zeros(2, 3, 32, 32)).shape == (2, 10)


def test_a_transformer_takes_weights_of_another_size_and_keeps_its_own_normalisation(tmp_path):
    original = timm.create_model("test_vit")
    save_file(original.state_dict(), tmp_path / "w.safetensors")
    network = loaded("test_vit", 1000, 64, weights=tmp_path / "w.safetensors")
    assert network.has_fixed_size and network.mean == original.pretrained_cfg["mean"] == (0.5, 0.5, 0.5)
    assert torch.equal(network.module.blocks[0].attn.qkv.weight, original.blocks[0].attn.qkv.weight)
    assert not torch.equal(network.head.weight, original.head.weight)
    assert network.module(torch.zeros(1, 3, 64, 64)).shape == (1, 1000)


@pytest.mark.parametrize("name", ["mobilenetv2", "test_vit", "resnet10t"])
def test_weights_of_another_network_are_refused(tmp_path, name):
    save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "w.safetensors")
    with pytest.raises(samestep.InputError, match=rf"w\.safetensors does not fit '{name}'"):
        loaded(name, 3, 64, weights=tmp_path / "w.safetensors")


@pytest.mark.parametrize(("name", "meant"), [("mobilnetv2", "mobilenetv2"), ("resnet18.a1_1k", "resnet18.a1_in1k")])
def test_an_unknown_network_is_shown_with_the_nearest(name, meant):
    with pytest.raises(samestep.InputError, match=f"Did you mean '{meant}'"):
        make_network(name, 3, 64)


def test_a_size_that_the_network_cannot_take_is_refused():
    with pytest.raises(samestep.InputError, match=r"options.image_size: 'test_vit' cannot take images of 33 px"):
        build(real_data("photos"), model="test_vit", pretrained=False, image_size=33)


def test_freezing_goes_from_the_stem_to_the_head():
    network = make_network("resnet", 10, 224)
    for share, left in [(0.5, {"layer3", "layer4", "fc"}), (0.75, {"layer4", "fc"}), (1, {"fc"})]:
        freeze_first_layers(network, share)
        assert trainable(network.module) == sum(
            parameter.numel() for name in left for parameter in getattr(network.module, name).parameters()
        )


def test_cached_hub_weights_need_no_hub(tmp_path, monkeypatch):
    original = timm.create_model("test_resnet")
    repository = tmp_path / "models--timm--test_resnet.r160_in1k"
    for folder in ("refs", "snapshots/abc"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs" / "main").write_text("abc")
    save_file(original.state_dict(), repository / "snapshots" / "abc" / "model.safetensors")

    def unreachable(*arguments, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    assert_same_body(loaded("timm/test_resnet.r160_in1k", 3, 64), original, "fc")
    with pytest.raises(samestep.InputError, match=r"no route\n.*`weights`"):
        loaded("test_vit", 3, 64)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The address of a local server for `tmp_path`, with an empty cache."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_published_weights_are_downloaded_once(tmp_path, server, monkeypatch):
    original = models.mobilenet_v2()
    torch.save(original.state_dict(), file := tmp_path / "w.pth")
    file = file.rename(tmp_path / f"w-{hashlib.sha256(file.read_bytes()).hexdigest()[:8]}.pth")
    local = networks.REFERENCES["mobilenetv2"]._replace(url=f"{server}/{file.name}")
    monkeypatch.setitem(networks.REFERENCES, "mobilenetv2", local)
    assert_same_body(loaded("mobilenetv2", 3, 224), original, "classifier")
    file.unlink()
    assert_same_body(loaded("mobilenetv2", 3, 224), original, "classifier")


@pytest.mark.parametrize(("name", "cause"), [("absent.pth", "404"), ("w-00000000.pth", "hash")])
def test_a_failed_download_is_explained_and_not_cached(tmp_path, server, name, cause):
    (tmp_path / "w-00000000.pth").write_text("a login page")
    with pytest.raises(samestep.InputError, match=cause):
        downloads.from_url(f"{server}/{name}")
    assert not list((tmp_path / "cache" / "hub" / "checkpoints").iterdir())
