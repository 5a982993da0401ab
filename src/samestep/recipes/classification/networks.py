"""The four reference networks and any timm model, each with a new head."""

import difflib
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from torchvision import models

import samestep
from samestep.recipes.classification import downloads


@dataclass(frozen=True)
class Network:
    module: nn.Module
    head: nn.Module
    """The new layer inside `module`."""
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    has_fixed_size: bool = False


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
    head_name: str
    num_features: int
    url: str


REFERENCES = {
    "resnet": Reference(models.resnet18, "fc", 512, models.ResNet18_Weights.IMAGENET1K_V1.url),
    "densenet": Reference(models.densenet121, "classifier", 1024, models.DenseNet121_Weights.IMAGENET1K_V1.url),
    "mobilenetv2": Reference(models.mobilenet_v2, "classifier", 1280, models.MobileNet_V2_Weights.IMAGENET1K_V1.url),
    "mnasnet": Reference(_MNASNet, "classifier", 1280, models.MNASNet1_0_Weights.IMAGENET1K_V1.url),
}


def make_network(
    name: str, num_classes: int, image_size: int, *, pretrained: bool = False, weights: Path | None = None
) -> Network:
    """All but the head starts from `weights` if given, and otherwise, if `pretrained`, from the published ones."""
    if name not in REFERENCES:
        return _timm_network(name.removeprefix("timm/"), num_classes, image_size, pretrained, weights)
    reference = REFERENCES[name]
    module = reference.make()
    setattr(module, reference.head_name, head := nn.Linear(reference.num_features, num_classes))
    network = Network(module, head)
    if file := weights or (downloads.from_url(reference.url) if pretrained else None):
        # The published DenseNet file is so old that it says `norm.1` for `norm1`.
        stored = {re.sub(r"(denselayer\d+\.\w+)\.(\d)\.", r"\1\2.", key): value for key, value in _read(file).items()}
        own = module.state_dict()
        names = _body_names(network)
        _require_fit([n for n in names if getattr(stored.get(n), "shape", None) != own[n].shape], name, file)
        own.update({n: stored[n] for n in names})
        module.load_state_dict(own)
    return network


def _timm_network(name: str, num_classes: int, image_size: int, pretrained: bool, weights: Path | None) -> Network:
    import timm  # slow to import, and the reference networks do without

    card = _timm_card(name)
    arguments: dict[str, Any] = {"img_size": image_size} if card.fixed_input_size else {}
    file = weights or (_timm_download(name, card) if pretrained else None)
    stored = _read(file) if file else {}
    if file:
        # timm then adapts what needs it, such as a position embedding, and drops the head as being of another size.
        arguments |= {"pretrained": True, "pretrained_cfg_overlay": {"state_dict": stored, "num_classes": 0}}
    try:
        module = timm.create_model(name, num_classes=num_classes, **arguments)
    except (RuntimeError, AssertionError, KeyError, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        if weights:
            raise samestep.InputError(f"options.weights: {weights} does not fit '{name}': {cause}") from None
        raise samestep.InputError(f"options.model: timm cannot build '{name}' at {image_size} px: {cause}") from None
    module.pretrained_cfg.pop("state_dict", None)
    head = module.get_classifier()
    head = head if isinstance(head, nn.Module) else nn.ModuleList(head)  # distilled models have two
    network = Network(module, head, tuple(card.mean), tuple(card.std), card.fixed_input_size)
    if weights:
        _require_fit([n for n in _body_names(network) if n not in stored], name, weights)
    return network


def _timm_card(name: str) -> Any:
    import timm

    try:
        if timm.is_model(name):
            return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except (RuntimeError, ValueError):  # an unknown tag, or a path
        pass
    nearest = difflib.get_close_matches(name.lower(), [*REFERENCES, *timm.list_models(), *timm.list_pretrained()], n=1)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    raise samestep.InputError(
        f"options.model: there is no network '{name}'.{hint} It is {', '.join(REFERENCES)}, or a timm model's name."
    )


def _timm_download(name: str, card: Any) -> Path:
    if card.hf_hub_id:
        return downloads.from_hub(card.hf_hub_id, card.hf_hub_filename)
    if card.url:
        return downloads.from_url(card.url)
    raise samestep.InputError(
        f"options.pretrained: timm has no weights for '{name}'. "
        "Name a file in options.weights, or set options.pretrained=false."
    )


def _read(file: Path) -> dict[str, Any]:
    stored = samestep.load_weights(file)
    from_a_run = {key.removeprefix("net."): value for key, value in stored.items() if key.startswith("net.")}
    return from_a_run or stored


def _body_names(network: Network) -> list[str]:
    """What a weights file must hold. Older ones lack batch norm's counter, which changes no result."""
    head = set(map(id, network.head.state_dict(keep_vars=True).values()))
    own = network.module.state_dict(keep_vars=True)
    return [name for name, value in own.items() if id(value) not in head and not name.endswith("num_batches_tracked")]


def _require_fit(unmatched: list[str], name: str, file: Path) -> None:
    if unmatched:
        raise samestep.InputError(
            f"options.weights: {file} does not fit '{name}': {len(unmatched)} weights, such as {unmatched[0]}, are "
            "missing or of another shape. Set options.model to the network that the file is for."
        )


def freeze_first_layers(network: Network, share: float) -> None:
    """Counts the layers that have parameters, in the network's own order, without the head."""
    head = set(network.head.modules())
    layers = [m for m in network.module.modules() if m not in head and list(m.parameters(recurse=False))]
    for layer in layers[: round(share * len(layers))]:
        for parameter in layer.parameters(recurse=False):
            parameter.requires_grad = False
