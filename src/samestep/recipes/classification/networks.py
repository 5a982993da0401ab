"""The four reference networks and any timm model, each with a new head and under its library's own keys."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torchvision import models

import samestep
from samestep.recipes.classification.data import Size, sides
from samestep.recipes.common.images import IMAGENET_MEAN, IMAGENET_STD
from samestep.recipes.common.timm_models import TIMM_ERRORS, card_of, first_layers, in_one_line


@dataclass(frozen=True)
class Network:
    module: nn.Module
    head: nn.Module
    """The new layer inside `module`."""
    name: str = ""
    """A key of `REFERENCES`, or timm's own."""
    card: Any = None
    """What timm knows of it. A torchvision network has none."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """What its library needs to build it again, beside the number of classes."""

    @property
    def mean(self) -> tuple[float, ...]:
        return tuple(self.card.mean) if self.card else IMAGENET_MEAN

    @property
    def std(self) -> tuple[float, ...]:
        return tuple(self.card.std) if self.card else IMAGENET_STD

    @property
    def has_fixed_size(self) -> bool:
        return "img_size" in self.arguments


class _MNASNet(models.MNASNet):
    # torchvision's insists on a version note that only a pickled state dict carries.
    _load_from_state_dict = nn.Module._load_from_state_dict

    def __init__(self) -> None:
        super().__init__(alpha=1.0)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 0.1  # at torchvision's 0.0003 the statistics would not follow a short fine-tune


class Reference(NamedTuple):
    make: Callable[[], nn.Module]
    architecture: str
    head_name: str
    url: str


REFERENCES = {
    "resnet": Reference(models.resnet18, "resnet18", "fc", models.ResNet18_Weights.IMAGENET1K_V1.url),
    "densenet": Reference(
        models.densenet121, "densenet121", "classifier", models.DenseNet121_Weights.IMAGENET1K_V1.url
    ),
    "mobilenetv2": Reference(
        models.mobilenet_v2, "mobilenet_v2", "classifier.1", models.MobileNet_V2_Weights.IMAGENET1K_V1.url
    ),
    "mnasnet": Reference(_MNASNet, "mnasnet1_0", "classifier.1", models.MNASNet1_0_Weights.IMAGENET1K_V1.url),
}


def make_network(name: str, num_classes: int, image_size: Size) -> Network:
    """With random weights."""
    if name not in REFERENCES:
        return _timm_network(name.removeprefix("timm/"), num_classes, image_size)
    reference = REFERENCES[name]
    module = reference.make()
    head = nn.Linear(module.get_submodule(reference.head_name).in_features, num_classes)  # type: ignore[arg-type]
    module.set_submodule(reference.head_name, head)
    for layer in module.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0  # the SageMaker example removes it along with the old head
        elif isinstance(layer, nn.ReLU6):
            layer.inplace = False  # in place, it first copies its input for the backward pass
    return Network(module, head, name)


def _timm_network(name: str, num_classes: int, image_size: Size) -> Network:
    import timm  # slow to import, and the reference networks do without

    card = card_of(name, "options.model", list(REFERENCES))
    arguments: dict[str, Any] = {"img_size": image_size} if card.fixed_input_size else {}
    try:
        module = timm.create_model(name, num_classes=num_classes, **arguments)
    except TIMM_ERRORS as error:
        raise samestep.InputError(
            f"timm cannot build '{name}' at {image_size} px: {in_one_line(error)}", key="options.model"
        ) from None
    head = module.get_classifier()
    head = head if isinstance(head, nn.Module) else nn.ModuleList(head)  # distilled models have two
    return Network(module, head, name, card, arguments)


def check_size(network: Network, size: Size, key: str) -> None:
    """Some of timm's networks need a least size, or a multiple of their patch. Only trying tells."""
    if network.card is None:
        return
    # A copy that shares the parameters, as some networks keep what they compute from them in evaluation.
    trial = copy.deepcopy(network.module, {id(parameter): parameter for parameter in network.module.parameters()})
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            trial.eval()(torch.zeros(1, 3, *sides(size)))
    except TIMM_ERRORS as error:
        raise samestep.InputError(
            f"'{network.name}' cannot take images of {size} px: {in_one_line(error)}\n"
            f"Its published size is {network.card.input_size[-1]}.",
            key=key,
        ) from None


def freeze_first_layers(network: Network, share: float) -> None:
    for layer in first_layers(network.module, share, without=network.head):
        for parameter in layer.parameters(recurse=False):
            parameter.requires_grad = False
