"""Any timm network's feature maps under a feature pyramid (Lin et al., 2017) that narrows as it rises."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import samestep
from samestep.recipes.common.images import IMAGENET_MEAN, IMAGENET_STD
from samestep.recipes.common.timm_models import TIMM_ERRORS, card_of, first_layers, in_one_line, published

_FINEST_STRIDE = 4
# How timm's transformers are told to take any size: those like ViT, and those like Swin.
_ANY_SIZE: tuple[dict[str, Any], ...] = ({"dynamic_img_size": True}, {"strict_img_size": False})


def _normed(inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class Decoder(nn.Module):
    """Takes feature maps from the finest to the coarsest, and gives logits at the size of the finest."""

    def __init__(self, channels: Sequence[int], width: int, num_classes: int) -> None:
        super().__init__()
        widths = [width * 2 ** min(level, 2) for level in range(len(channels))]
        self.laterals = nn.ModuleList(_normed(inputs, own, 1) for inputs, own in zip(channels, widths, strict=True))
        self.blocks = nn.ModuleList(
            _normed(own, finer, 3) for own, finer in zip(widths, [width, *widths], strict=False)
        )
        self.classifier = nn.Conv2d(width, num_classes, 1)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        x = None
        for feature, lateral, block in reversed(list(zip(features, self.laterals, self.blocks, strict=True))):
            own = lateral(feature)
            x = own if x is None else own + F.interpolate(x, own.shape[-2:], mode="bilinear")
            x = block(x.relu())
        assert x is not None
        return self.classifier(x.relu())


class Pyramid(nn.Module):
    """From images of any size, normalised with ImageNet's statistics, to logits of that size."""

    gain: Tensor
    shift: Tensor
    log_prior: Tensor

    def __init__(
        self,
        name: str,
        num_classes: int,
        width: int,
        coarsest_stride: int = 32,
        freeze: float = 0.0,
        bn_momentum: float | None = None,
        class_prior: float = 0.0,
    ) -> None:
        super().__init__()
        self._name = name.removeprefix("timm/")
        card = card_of(self._name, "options.backbone")
        self.backbone, self._arguments = _make_backbone(self._name, card.fixed_input_size, coarsest_stride)
        self._stride = max(self.backbone.feature_info.reduction())
        self.decoder = Decoder(self.backbone.feature_info.channels(), width, num_classes)
        for module in self.modules():
            if bn_momentum and isinstance(module, nn.BatchNorm2d):
                module.momentum = bn_momentum
        self._frozen = first_layers(self.backbone, freeze)
        for parameter in (parameter for layer in self._frozen for parameter in layer.parameters(recurse=False)):
            parameter.requires_grad = False
        self._rescales = (tuple(card.mean), tuple(card.std)) != (IMAGENET_MEAN, IMAGENET_STD)
        mean, std, own_mean, own_std = (
            torch.tensor(values).view(-1, 1, 1) for values in (IMAGENET_MEAN, IMAGENET_STD, card.mean, card.std)
        )
        self.register_buffer("gain", std / own_std, persistent=False)
        self.register_buffer("shift", (mean - own_mean) / own_std, persistent=False)
        self._class_prior = class_prior
        self.register_buffer("log_prior", torch.zeros(num_classes, 1, 1))

    def set_prior(self, pixel_counts: Tensor) -> None:
        """A class that was not found counts as very rare, so that it can still be predicted."""
        shares = (pixel_counts.double() / pixel_counts.sum().clamp(min=1)).clamp(min=1e-4)
        self.log_prior.copy_(shares.log().view(-1, 1, 1))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self._frozen:
            layer.training = False  # a frozen batch norm keeps its statistics
        return self

    def forward(self, images: Tensor, drop_rate: float = 0.0, stride: int = 1) -> Tensor:
        """Logits for every `stride`th pixel. `drop_rate` is Auto-DeepLab's, and has no effect here."""
        height, width = images.shape[-2:]
        # With whole cells at every level, the maps line up in the same way at any size.
        images = F.pad(images, (0, -width % self._stride, 0, -height % self._stride))
        features = self.backbone(images * self.gain + self.shift if self._rescales else images)
        if getattr(self.backbone, "output_fmt", None) == "NHWC":
            features = [feature.movedim(-1, 1) for feature in features]
        logits = self.decoder(features)
        if self._class_prior and not self.training:  # training favours the rare classes, which are then over-predicted
            logits = logits + self._class_prior * self.log_prior
        return F.interpolate(logits, images.shape[-2:], mode="bilinear")[..., :height:stride, :width:stride]

    def load_backbone(self, weights: Path | None = None) -> None:
        """Through timm, which knows each network's older keys, but passes over weights that a file lacks."""
        import timm

        file = weights or published(self._name, "options.pretrained")
        stored = samestep.load_weights(file)
        from_a_run = {key.removeprefix("net."): value for key, value in stored.items() if key.startswith("net.")}
        source = {"state_dict": from_a_run or stored, "num_classes": 1}  # it drops a head, of whatever size
        built = []
        try:
            for overlay in (None, source):
                with torch.random.fork_rng(devices=[]):  # so what was not loaded is the same in both
                    network = timm.create_model(
                        self._name, bool(overlay), pretrained_cfg_overlay=overlay, **self._arguments
                    )
                built.append(dict(network.named_parameters()))
        except TIMM_ERRORS as error:
            raise self._misfit(file, in_one_line(error)) from None
        drawn, loaded = built
        missing = [key for key, value in drawn.items() if value.dim() > 1 and torch.equal(value, loaded[key])]
        if missing and weights:
            raise self._misfit(file, f"{len(missing)} weights, such as {missing[0]}, are missing.")
        self.backbone.load_state_dict(network.state_dict())

    def _misfit(self, file: Path, cause: str) -> samestep.InputError:
        return samestep.InputError(
            f"{file} does not fit '{self._name}': {cause} Set options.backbone to the network that the file is for.",
            key="options.weights",
        )


def _make_backbone(name: str, has_fixed_size: bool, coarsest_stride: int) -> tuple[Any, dict[str, Any]]:
    """Without the layers beyond its last map; and the arguments that build it."""
    import timm

    for any_size in _ANY_SIZE if has_fixed_size else ({},):
        arguments: dict[str, Any] = {"features_only": True, **any_size}
        try:
            info = timm.create_model(name, **arguments).feature_info
            strides = dict(zip(info.out_indices, info.reduction(), strict=True))
            arguments["out_indices"] = [i for i, s in strides.items() if _FINEST_STRIDE <= s <= coarsest_stride]
            if not arguments["out_indices"]:
                raise samestep.InputError(
                    f"the maps of '{name}' have the strides {list(strides.values())}. "
                    "Make it one of those, and 4 or more.",
                    key="options.backbone_stride",
                )
            backbone = timm.create_model(name, **arguments)
            if has_fixed_size:  # only trying tells whether it has taken the argument to heart
                stride = max(backbone.feature_info.reduction())
                with torch.no_grad():
                    backbone.eval()(torch.zeros(1, 3, 3 * stride, 5 * stride))
            return backbone.train(), arguments
        except TIMM_ERRORS as error:
            cause = in_one_line(error)
    raise samestep.InputError(
        f"'{name}' gives no feature maps for images of any size ({cause}). Choose another network.",
        key="options.backbone",
    )
