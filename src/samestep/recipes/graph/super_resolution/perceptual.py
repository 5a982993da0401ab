"""The perceptual loss, and the pretrained networks whose features it compares."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

import samestep
from samestep.recipes.common import downloads, timm_models
from samestep.recipes.common.images import IMAGENET_MEAN, IMAGENET_STD
from samestep.recipes.graph.losses import pix
from samestep.recipes.graph.parts import Loss, Network

_VGG19_URL = "https://download.pytorch.org/models/vgg19-dcbb9e9d.pth"
_VGG19_STAGES = ((2, 64), (2, 128), (4, 256), (4, 512), (4, 512))


class Feature(Loss):
    """The perceptual loss: the distance between two images' features in `network`, added up over its layers."""

    def __init__(self, network: nn.Module, criterion: Literal["l1", "l2"] = "l1") -> None:
        super().__init__()
        self.network, self.criterion = network, criterion

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        with torch.no_grad():
            wanted = self._layers(target)
        pairs = zip(self._layers(output), wanted, strict=True)
        return torch.stack([pix(ours, theirs, self.criterion) for ours, theirs in pairs]).sum()

    def _layers(self, images: Tensor) -> Sequence[Tensor]:
        features = self.network(images)
        return [features] if isinstance(features, Tensor) else features


class _Features(Network):
    mean: Tensor
    std: Tensor

    def _expect(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self.register_buffer("mean", torch.tensor(mean).reshape(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).reshape(-1, 1, 1), persistent=False)


class Vgg19Features(_Features):
    """VGG-19's outputs at `layers`, such as conv5_4 (before its ReLU) or relu3_2, for RGB in [0, 1]."""

    def __init__(
        self, layers: Annotated[Sequence[str], Field(min_length=1)] = ("conv5_4",), pretrained: bool = True
    ) -> None:
        super().__init__()
        known = _vgg19_layers()
        if unknown := [name for name in layers if name not in known]:
            text = f"VGG-19 has no '{unknown[0]}'. Its layers are {', '.join(known)}."
            raise samestep.InputError(text, key="layers")
        self._taps = {list(known).index(name) for name in layers}
        self.features = nn.Sequential(*(make() for make in list(known.values())[: max(self._taps) + 1]))
        self._expect(IMAGENET_MEAN, IMAGENET_STD)
        if pretrained:
            self.load_state_dict(self.import_weights(samestep.load_weights(downloads.from_url(_VGG19_URL))))

    def forward(self, images: Tensor) -> list[Tensor]:
        x, tapped = (images - self.mean) / self.std, []
        for position, layer in enumerate(self.features):
            x = layer(x)
            if position in self._taps:
                tapped.append(x)
        return tapped

    def import_weights(self, weights: dict[str, Any]) -> dict[str, Any]:
        """torchvision's and timm's files go on past the last layer that is used."""
        own = self.state_dict()
        return {key: value for key, value in weights.items() if key in own}


def _vgg19_layers() -> dict[str, Callable[[], nn.Module]]:
    """How to make each, in torchvision's order, so that positions in the sequence are its keys."""
    layers: dict[str, Callable[[], nn.Module]] = {}
    before = 3
    for stage, (depth, width) in enumerate(_VGG19_STAGES, 1):
        for number in range(1, depth + 1):
            layers[f"conv{stage}_{number}"] = partial(nn.Conv2d, before, width, 3, padding=1)
            layers[f"relu{stage}_{number}"] = nn.ReLU
            before = width
        layers[f"pool{stage}"] = partial(nn.MaxPool2d, 2, ceil_mode=True)  # so that a tiny image does not vanish
    return layers


class TimmFeatures(_Features):
    """The feature maps of any timm `model` at `stages`, counted from 0 or from the end, for RGB in [0, 1]."""

    def __init__(
        self, model: str, stages: Annotated[Sequence[int], Field(min_length=1)] = (-1,), pretrained: bool = True
    ) -> None:
        super().__init__()
        model = model.removeprefix("timm/")
        card = timm_models.card_of(model)
        self.net = timm_models.create(model, pretrained, features_only=True, out_indices=tuple(stages))
        self._size = card.input_size[1:] if card.fixed_input_size else None
        self._expect(card.mean, card.std)

    def forward(self, images: Tensor) -> list[Tensor]:
        if self._size is not None:
            images = F.interpolate(images, self._size, mode="bilinear")
        return list(self.net((images - self.mean) / self.std))

    def import_weights(self, weights: dict[str, Any]) -> dict[str, Any]:
        """From a file of the whole model. To cut it short, timm either wraps it or turns `a.0` into `a_0`."""

        def plain(key: str) -> str:
            return key.removeprefix("net.").removeprefix("model.").replace(".", "_")

        own = {plain(key): key for key in self.state_dict()}
        return {own[plain(key)]: value for key, value in weights.items() if plain(key) in own}
