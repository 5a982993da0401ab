"""The networks whose features a Fréchet distance compares. Each turns images in [0, 1] into one vector an image."""

import hashlib
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import samestep
from samestep.recipes.graph.backbone import TimmBackbone

_STANDARD_INCEPTION_SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"
_STANDARD_INCEPTION_FILE = "pt_inception-2015-12-05-6726825d.pth"


class RandomFeatures(nn.Module):
    """Mean responses of three layers of fixed random filters: colour and texture, with nothing to download."""

    def __init__(self) -> None:
        super().__init__()
        generator = np.random.RandomState(0)  # NumPy promises never to change this stream
        self.layers = nn.ModuleList(nn.Conv2d(a, b, 3, 2, 1, bias=False) for a, b in pairwise((3, 16, 16, 16)))
        for number, weight in enumerate(self.parameters()):
            filters = generator.standard_normal(weight.shape) * (2 / weight[0].numel()) ** 0.5
            if number == 0:  # half of them see only edges and grain, which broad colours would drown
                filters[::2] = 4 * (filters[::2] - filters[::2].mean((2, 3), keepdims=True))
            weight.data = torch.from_numpy(filters).float()

    def forward(self, images: Tensor) -> Tensor:
        x = images * 2 - 1
        return torch.cat([(x := layer(x).relu()).mean((2, 3)) for layer in self.layers], 1)


class Inception(nn.Module):
    """TensorFlow's Inception of 2015, in the PyTorch port that defines FID: torchvision's, but for its pooling."""

    def __init__(self, weights: Path | None) -> None:
        from torchvision import models

        super().__init__()
        if weights is None:
            raise samestep.InputError(
                f"Inception needs its weights. Name pytorch-fid's file {_STANDARD_INCEPTION_FILE}.", key="weights"
            )
        self.net = models.Inception3(aux_logits=False, init_weights=False)
        self.net.fc = nn.Identity()
        load_features(self.net, weights)
        with weights.open("rb") as stream:
            self.is_standard = hashlib.file_digest(stream, "sha256").hexdigest() == _STANDARD_INCEPTION_SHA256
        for name in ("5b", "5c", "5d", "6b", "6c", "6d", "6e", "7b"):
            self._repool(name, lambda x: functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False))
        self._repool("7c", lambda x: functional.max_pool2d(x, 3, 1, 1))

    def _repool(self, name: str, pool: Callable[[Tensor], Tensor]) -> None:
        block, inputs = getattr(self.net, f"Mixed_{name}"), []
        block.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
        block.branch_pool.register_forward_pre_hook(lambda *_: pool(inputs.pop()))

    def forward(self, images: Tensor) -> Tensor:
        return self.net(functional.interpolate(images, (299, 299), mode="bilinear") * 2 - 1)


class PooledFeatures(nn.Module):
    def __init__(self, model: str, weights: Path | None) -> None:
        super().__init__()
        try:
            self.backbone = TimmBackbone(model, pretrained=weights is None)
        except samestep.InputError as error:
            raise samestep.InputError(str(error).removeprefix(f"{error.key}: "), key="features") from None
        if weights is not None:
            load_features(self.backbone.net, weights)

    def forward(self, images: Tensor) -> Tensor:
        size = (self.backbone.size, self.backbone.size)
        return self.backbone(functional.interpolate(images, size, mode="bilinear", antialias=True))


def load_features(network: nn.Module, file: Path) -> None:
    """The file's classifier is not needed, nor are batch norm's counters, which older files lack."""
    stored, own = samestep.load_weights(file), network.state_dict()
    needed = [name for name in own if not name.endswith("num_batches_tracked")]
    if unmatched := [name for name in needed if getattr(stored.get(name), "shape", None) != own[name].shape]:
        raise samestep.InputError(
            f"{file} is for another network: {len(unmatched)} weights, such as {unmatched[0]}, are missing or of "
            "another shape.",
            key="weights",
        )
    own.update({name: stored[name] for name in needed})
    network.load_state_dict(own)
