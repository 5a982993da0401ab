"""Preprocessing, losses and metrics against torchvision, timm and scikit-learn."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import log_loss, recall_score, top_k_accuracy_score
from timm.data.mixup import mixup_target
from timm.loss import SoftTargetCrossEntropy
from torch import nn
from torchvision import datasets, transforms

import samestep
from harness import real_data
from samestep.recipes.classification.data import Images, center_crop
from samestep.recipes.classification.networks import Network
from samestep.recipes.classification.recipe import build
from samestep.recipes.classification.task import Classifier, Mixing

ONE_LEVEL = 1 / 255 / 0.224


def job(**options):
    return build(real_data("photos"), **{"model": "test_resnet", "pretrained": False, **options})


def linear_task(num_classes, **options):
    head = nn.Linear(3 * 8 * 8, num_classes)
    return Classifier(Network(nn.Sequential(nn.Flatten(), head), head), list(map(str, range(num_classes))), **options)


@pytest.mark.parametrize("split", ["train", "val"])
def test_the_published_preprocessing_equals_torchvisions(split):
    mine = job(model="mobilenetv2")
    normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    steps = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor(), normalize])
    theirs = datasets.ImageFolder(real_data("photos") / split, steps)
    for index in range(0, 300, 15):
        image, label = getattr(mine, split)[index]
        batch = mine.task.normalize(image[None])
        assert label == theirs[index][1] and batch.is_contiguous(memory_format=torch.channels_last)
        torch.testing.assert_close(batch[0], theirs[index][0], rtol=0, atol=2.01 * ONE_LEVEL)


@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (4000, 3), (33, 32)])
def test_any_shape_gives_a_square(tmp_path, size):
    Image.new("RGB", size, (9, 8, 7)).save(tmp_path / "a.png")
    for resize in (32, 37):
        image, _ = Images([(str(tmp_path / "a.png"), 0)], partial(center_crop, size=32, resize=resize))[0]
        assert image.shape == (32, 32, 3) and (image == torch.tensor([9, 8, 7])).all()


@pytest.mark.parametrize(
    "option",
    [
        {"random_crop": 0.3},
        {"flip": True},
        {"color_jitter": 0.4},
        {"auto_augment": "randaugment"},
        {"auto_augment": "trivialaugment"},
    ],
    ids=str,
)
def test_augmentation_follows_the_seed_and_spares_validation(option):
    def draws(dataset):
        torch.manual_seed(0)
        return torch.stack([dataset[0][0] for _ in range(8)])

    augmented = job(image_size=32, eval_size=48, **option)
    assert draws(augmented.train).shape == (8, 32, 32, 3)
    assert torch.equal(draws(augmented.train), draws(augmented.train))
    assert len(draws(augmented.train).unique(dim=0)) > 1
    assert torch.equal(draws(augmented.val), draws(job(image_size=48).val))


@pytest.mark.parametrize("mixing", [Mixing(), Mixing(mixup=1), Mixing(cutmix=1), Mixing(0.8, 1)], ids=str)
def test_the_loss_weighs_labels_as_the_pixels_are_mixed(mixing):
    task = linear_task(4, label_smoothing=0.1, mixing=mixing)
    images, labels = torch.zeros(2, 8, 8, 3, dtype=torch.uint8), torch.tensor([3, 1])
    images[0] = 255
    seen = []
    task.net.register_forward_hook(lambda module, inputs, logits: seen.append((inputs[0], logits)))
    shares = set()
    for seed in range(6):
        random.seed(seed)
        loss = task.loss((images, labels))["loss"]
        inputs, logits = seen.pop()
        own = float((inputs[0] * task.scale + task.offset).mean() / 255)
        shares.add(round(own, 4))
        torch.testing.assert_close(loss, SoftTargetCrossEntropy()(logits, mixup_target(labels, 4, own, 0.1)))
    assert shares == {1} if mixing == Mixing() else len(shares) > 2


@pytest.mark.filterwarnings("ignore:.*perfect score")
@pytest.mark.parametrize("num_classes", [3, 5, 12])
def test_metrics_equal_scikit_learns(num_classes):
    torch.manual_seed(0)
    task = linear_task(num_classes, label_smoothing=0.2, mixing=Mixing(1, 1))
    batch = torch.randint(256, (200, 8, 8, 3), dtype=torch.uint8), torch.arange(200) % num_classes
    with torch.no_grad():
        results = task.evaluate(batch)
        counts = results.pop("counts").value
        mine = task.summarize(
            {name: float(values.float().mean()) for name, values in results.items()} | {"counts": counts}
        )
        truth, scores = batch[1].numpy(), np.asarray(task.predict(batch))
    theirs = {f"top{k}": top_k_accuracy_score(truth, scores, k=k) for k in (1, 5)}
    theirs |= {f"top1/{n}": share for n, share in enumerate(recall_score(truth, scores.argmax(1), average=None))}
    assert mine == pytest.approx({"loss": log_loss(truth, scores), **theirs}, abs=1e-5)


def test_a_network_of_one_size_refuses_another_for_evaluation():
    with pytest.raises(samestep.InputError, match=r"options\.eval_size"):
        job(model="test_vit", image_size=32, eval_size=64)
