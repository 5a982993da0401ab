"""What is trained. Each contender imports only what its own work needs, as a script would."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import Dataset

DATA = Path(os.environ.get("SAMESTEP_TEST_DATA", Path(__file__).resolve().parents[3] / "shared" / "data"))
IMAGE_SIZE = int(os.environ.get("BENCH_IMAGE_SIZE", 128))
SGD = {"name": "sgd", "lr": 1e-3, "momentum": 0.9}


@dataclass
class Work:
    net: nn.Module
    train: Dataset
    batch_size: int
    """For each process."""
    optimizer: dict[str, Any]
    loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy
    val: Dataset | None = None
    epochs: int = 10**6
    prepare: Callable[[Tensor], Tensor] = field(default=lambda inputs: inputs)

    def loading(self, tuned: bool) -> dict[str, Any]:
        """On the CPU a loader worker would only take its core from the model."""
        if self.val is None or not torch.cuda.is_available():
            return {}
        return {"num_workers": 8, "pin_memory": True, "persistent_workers": tuned}

    def make_optimizer(self, tuned: bool) -> torch.optim.Optimizer:
        settings = dict(self.optimizer)
        if (name := settings.pop("name")) != "lamb":
            kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[name]
            return kind(self.net.parameters(), **settings, **({"fused": True} if tuned else {}))
        if tuned:
            from samestep.optim.lamb import Lamb
        else:
            from timm.optim import Lamb
        return Lamb(self.net.parameters(), **settings)


class Pairs(Dataset):
    """An ordinary data set, read one sample at a time."""

    def __init__(self, inputs: Tensor, targets: Tensor, length: int | None = None) -> None:
        self.inputs, self.targets, self.length = inputs, targets, length or len(inputs)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        index %= len(self.inputs)
        return self.inputs[index], self.targets[index]


def mlp(samples: int = 8192, epochs: int = 10**6) -> Work:
    net = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
    data = Pairs(torch.randn(samples, 32), torch.randint(4, (samples,)))
    return Work(net, data, 32, {"name": "adamw", "lr": 1e-3}, epochs=epochs)


def mlp_sgd() -> Work:
    return replace(mlp(), optimizer=SGD)


def resnet_step() -> Work:
    from torchvision.models import resnet18

    return Work(resnet18(), Pairs(torch.randn(32, 3, 160, 160), torch.randint(1000, (32,)), 4096), 16, SGD)


def vit() -> Work:
    import timm

    data = Pairs(torch.randn(16, 3, 224, 224), torch.randint(1000, (16,)), 4096)
    return Work(timm.create_model("vit_small_patch16_224"), data, 8, {"name": "adamw", "lr": 1e-4})


def bert() -> Work:
    from transformers import BertConfig, BertForSequenceClassification

    net = BertForSequenceClassification(BertConfig(num_hidden_layers=6))
    data = Pairs(torch.randint(net.config.vocab_size, (16, 128)), torch.randint(2, (16,)), 4096)
    return Work(net, data, 8, {"name": "adamw", "lr": 1e-4}, lambda output, y: F.cross_entropy(output.logits, y))


def autodeeplab() -> Work:
    import inspect

    from samestep.recipes.segmentation.architecture import choose_architecture
    from samestep.recipes.segmentation.recipe import build, make_network

    options = {name: p.default for name, p in inspect.signature(build).parameters.items()} | {"size": "S"}
    net = make_network(options, choose_architecture(options["variant"], None, None), 19)
    return Work(net, Pairs(torch.randn(4, 3, 257, 257), torch.randint(19, (4, 257, 257)), 4096), 2, SGD)


def deepcam() -> Work:
    from samestep.recipes.climate.network import DeepCam

    data = Pairs(torch.randn(4, 16, 192, 288), torch.randint(3, (4, 192, 288)), 4096)
    return Work(DeepCam(), data, 2, {"name": "lamb", "lr": 2e-3, "weight_decay": 0.01})


def rrdb() -> Work:
    from samestep.recipes.graph.super_resolution.rrdb import RRDB

    data = Pairs(torch.rand(4, 3, 32, 32), torch.rand(4, 3, 128, 128), 4096)
    return Work(RRDB(), data, 2, {"name": "adam", "lr": 2e-4}, F.l1_loss)


def fine_tuning(model: str, tuned: bool) -> Work:
    """The weights are random, which takes the same time."""
    import torchvision
    from torchvision import datasets, transforms

    net = torchvision.models.get_model(model, num_classes=5)
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    if tuned:
        from samestep.recipes.classification.data import Geometry, Images, augmentations
        from samestep.recipes.classification.folders import find_splits

        splits = find_splits(DATA / "photos", None, 0.1, 0)
        geometry = Geometry.make(IMAGE_SIZE, "crop", 0.875, mean)
        train = Images(splits.train, partial(geometry.random, min_area=0.5), augmentations(True, 0.0, None))
        val = Images(splits.val, geometry.central)
        offset, scale = (255 * torch.tensor(values).view(3, 1, 1) for values in (mean, std))

        def prepare(images: Tensor) -> Tensor:
            return images.permute(0, 3, 1, 2).float().sub_(offset.to(images.device)).div_(scale.to(images.device))

        return Work(net, train, 16, SGD, val=val, epochs=3, prepare=prepare)
    crops = {
        "train": [transforms.RandomResizedCrop(IMAGE_SIZE, (0.5, 1.0)), transforms.RandomHorizontalFlip()],
        "val": [transforms.Resize(round(IMAGE_SIZE / 0.875)), transforms.CenterCrop(IMAGE_SIZE)],
    }
    finish = [transforms.ToTensor(), transforms.Normalize(mean, std)]
    train, val = (datasets.ImageFolder(DATA / "photos" / s, transforms.Compose(crops[s] + finish)) for s in crops)
    return Work(net, train, 16, SGD, val=val, epochs=3)


def make(name: str, tuned: bool = False) -> Work:
    torch.manual_seed(0)
    if name in ("resnet18", "mobilenet_v2"):
        return fine_tuning(name, tuned)
    if name == "48_steps":
        return mlp(48 * 64, epochs=1)
    return {work.__name__: work for work in (mlp, mlp_sgd, resnet_step, vit, bert, autodeeplab, deepcam, rrdb)}[name]()
