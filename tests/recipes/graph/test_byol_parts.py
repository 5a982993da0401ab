"""BYOL's backbone, target network, views and probes against plain versions of each."""

import copy
import math
import random

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.linear_model import RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.nn.functional import cosine_similarity

import samestep
from samestep.optim.lars import Lars
from samestep.recipes.graph.backbone import TimmBackbone
from samestep.recipes.graph.byol.data import ProbeImages, TwoViews
from samestep.recipes.graph.byol.probe import Probe
from samestep.recipes.graph.recipe import build


class FixedViews:
    def __init__(self):
        self.views = torch.randn(2, 6, 5, generator=torch.Generator().manual_seed(1))

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return {"a": self.views[0, index], "b": self.views[1, index]}


def linear_backbone():
    return nn.Linear(5, 4, bias=False)


def test_steps_equal_a_hand_written_byol_whose_target_starts_from_the_loaded_backbone(tmp_path, toy_trainer):
    torch.manual_seed(0)
    torch.save((backbone := linear_backbone()).state_dict(), tmp_path / "start.pth")
    job = build(
        dataset={"type": FixedViews},
        networks={
            "backbone": {"type": linear_backbone, "weights": str(tmp_path / "start.pth")},
            "byol": {"type": "byol", "backbone": "backbone", "features": 4, "hidden": 8, "output": 3, "decay": 0.8},
        },
        phases={
            "byol": {
                "injectors": {"pair": {"network": "byol", "in": ["a", "b"], "out": ["predictions", "targets"]}},
                "losses": {"byol": {"type": "byol"}},
            }
        },
    )
    online = nn.Sequential(backbone, copy.deepcopy(job.task.byol.projector))
    predictor, target = copy.deepcopy(job.task.byol.predictor), copy.deepcopy(online)
    matrices, vectors = ([p for p in nn.ModuleList([online, predictor]).parameters() if p.dim() == n] for n in (2, 1))
    optimizer = Lars([{"params": matrices}, {"params": vectors, "weight_decay": 0}], lr=0.5, trust=0.1)
    a, b = FixedViews().views
    for _ in range(4):
        optimizer.zero_grad()
        pairs = [(predictor(online(seen)), target(other).detach()) for seen, other in [(a, b), (b, a)]]
        sum(2 - 2 * cosine_similarity(*pair).mean() for pair in pairs).backward()
        optimizer.step()
        for mine, theirs in zip(target.parameters(), online.parameters(), strict=True):
            mine.data = 0.8 * mine.data + 0.2 * theirs.data
    lars = {"name": "lars", "lr": 0.5, "decay_norms_and_biases": False, "args": {"trust": 0.1}}
    toy_trainer(job, optimizer=lars).fit()
    for ours, expected in [(job.task.backbone, backbone), (job.task.byol.target, target)]:
        torch.testing.assert_close(list(ours.parameters()), list(expected.parameters()), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("model", "layer", "axes"), [("test_resnet", "layer2", (2, 3)), ("test_vit", "blocks.1", 1)])
def test_a_tapped_backbone_pools_that_layer_and_trains_nothing_after_it(model, layer, axes):
    backbone, images, seen = TimmBackbone(model, layer, size=32), torch.rand(2, 3, 32, 32), []
    vectors = backbone(images)
    backbone.net.get_submodule(layer).register_forward_hook(lambda _, __, output: seen.append(output))
    backbone.net((images - backbone.mean) / backbone.std)
    assert torch.equal(vectors, seen[0].mean(axes)) and vectors.shape == (2, backbone.num_features)
    vectors.sum().backward()
    assert {(p.requires_grad, p.grad is None) for p in backbone.parameters()} == {(True, False), (False, True)}


def test_a_tapped_backbone_can_be_exported():
    backbone, images = TimmBackbone("test_resnet", "bn1", size=32).eval(), torch.rand(2, 3, 32, 32)
    backbone.net.layer1 = backbone.net.layer2 = backbone.net.layer3 = backbone.net.layer4 = torch.nn.Identity()
    torch.testing.assert_close(torch.export.export(backbone, (images,)).module()(images), backbone(images))


def test_a_backbone_takes_and_gives_timm_s_keys():
    backbone, classifier = TimmBackbone("timm/test_resnet", size=32), timm.create_model("test_resnet")
    backbone.load_state_dict(backbone.import_weights(classifier.state_dict()))
    assert backbone.import_weights(backbone.state_dict()).keys() == backbone.state_dict().keys()
    classifier.reset_classifier(0)
    torch.testing.assert_close(backbone.export_weights(backbone.state_dict(), None), dict(classifier.state_dict()))


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        ({"model": "test_resnt"}, "model: .* Did you mean 'test_resnet'"),
        ({"model": "test_resnet", "layer": "avgpool"}, "layer: .* global_pool"),
        ({"model": "test_vit", "size": 4}, "(size|model): "),
    ],
)
def test_a_backbone_s_mistakes_are_named(keys, text):
    with pytest.raises(samestep.InputError, match=text):
        TimmBackbone(**keys)


def test_the_probes_agree_with_scikit_learn():
    generator = np.random.default_rng(0)
    labels = generator.choice(4, 500, p=[0.1, 0.2, 0.3, 0.4])
    vectors = (generator.normal(size=(4, 12))[labels] / 2 + generator.normal(size=(500, 12))) * np.arange(12) + 5
    known = np.arange(500) < 100
    scaled = StandardScaler().fit(vectors[known]).transform(vectors)
    peers = {
        "knn": KNeighborsClassifier(20, metric="cosine", weights=lambda distance: np.exp(-distance / 0.07)),
        "linear": RidgeClassifier(alpha=0.1 * known.sum()),
    }
    expected = {k: p.fit(scaled[known], labels[known]).score(scaled[~known], labels[~known]) for k, p in peers.items()}
    totals = {name: part.records for name, part in Probe()(*map(torch.from_numpy, (vectors, labels, known))).items()}
    assert Probe().summarize(totals) == pytest.approx(expected)
    assert math.isnan(Probe().summarize(totals | {"embeddings": totals["embeddings"] / 0})["knn"])


def paint(root, reds):
    for name, red in reds.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (30, 9), (red, 40, 10)).save(root / name)


def listed(dataset):
    samples = [dataset[index] for index in range(len(dataset))]
    return {(round(float(s["image"][0].mean()) * 255), s["label"], s["is_reference"]) for s in samples}


def test_the_probe_matches_classes_by_name(tmp_path, caplog):
    paint(tmp_path, {"train/a/1.png": 1, "train/b/deep/2.png": 2, "val/b/3.png": 3, "val/new/4.png": 4})
    assert listed(ProbeImages(tmp_path, hold_out=True, size=8)) == {(1, 0, True), (2, 1, True), (3, 1, False)}
    assert "leaves out 1 validation image" in caplog.text


def test_without_classes_each_validation_image_is_its_own(tmp_path):
    paint(tmp_path, {"photos/1.png": 1, "others/2.png": 2, "others/3.png": 3})
    samples = listed(ProbeImages(tmp_path / "others", tmp_path / "photos", size=8))
    assert len(samples) == 4 and {red for red, _, _ in samples} == {2, 3}
    assert len({(red, label) for red, label, _ in samples}) == len({label for _, label, _ in samples}) == 2


def test_each_view_draws_its_own_changes_at_their_chances(tmp_path):
    paint(tmp_path, {"a.png": 200})
    random.seed(0)
    dataset = TwoViews(tmp_path, size=8)
    colours = torch.stack([torch.stack(list(dataset[0].values())).mean((2, 3)) for _ in range(400)]) * 255
    is_grey, is_plain = colours.std(2) < 1e-3, (colours - torch.tensor([200, 40, 10])).abs().amax(2) < 1e-3
    shares = [float(events.float().mean()) for events in (is_grey, is_grey.all(1), is_plain)]
    assert shares == pytest.approx([0.2, 0.04, 0.16], abs=0.04)
