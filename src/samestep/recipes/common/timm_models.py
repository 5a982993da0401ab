"""Making a timm model, with or without its published weights. timm is slow to import, so it is imported on use."""

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

import samestep
from samestep.recipes.common import downloads

TIMM_ERRORS = (RuntimeError, AssertionError, LookupError, ValueError, TypeError)


def card_of(model: str, key: str = "model", others: Sequence[str] = ()) -> Any:
    """What timm knows of a model: its input's size and scaling, and where its weights are.

    `others` are names that the setting `key` takes beside timm's.
    """
    import timm

    try:
        if timm.is_model(model):
            return timm.models.get_pretrained_cfg(model) or timm.models.PretrainedCfg()
    except (RuntimeError, ValueError):  # an unknown tag, or a path
        pass
    nearest = difflib.get_close_matches(model.lower(), [*others, *timm.list_models(), *timm.list_pretrained()], n=1)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    choices = f"{', '.join(others)}, or " if others else ""
    raise samestep.InputError(f"there is no network '{model}'.{hint} It is {choices}a timm model's name.", key=key)


def create(model: str, pretrained: bool, **arguments: Any) -> Any:
    import timm

    # Through timm's own loading, which knows each model's older keys.
    source = {"state_dict": samestep.load_weights(published(model))} if pretrained else None
    try:
        network = timm.create_model(model, pretrained, pretrained_cfg_overlay=source, **arguments)
    except TIMM_ERRORS as error:
        wanted = ", ".join(f"{name}={value}" for name, value in arguments.items())
        text = f"timm cannot make '{model}' with {wanted}: {in_one_line(error)}"
        raise samestep.InputError(text, key="model") from None
    for module in network.modules():  # it would keep the whole file alive
        getattr(module, "pretrained_cfg", {}).pop("state_dict", None)
    return network


def published(model: str, key: str = "pretrained") -> Path:
    card = card_of(model)
    if card.hf_hub_id:
        return downloads.from_hub(card.hf_hub_id, card.hf_hub_filename)
    if card.url:
        return downloads.from_url(card.url)
    raise samestep.InputError(f"timm has no weights for '{model}'. Turn this off, or name `weights`.", key=key)


def first_layers(network: nn.Module, share: float, without: nn.Module | None = None) -> list[nn.Module]:
    """That share of the layers that have parameters, in the network's own order."""
    left_out = set(without.modules()) if without is not None else set()
    layers = [m for m in network.modules() if m not in left_out and list(m.parameters(recurse=False))]
    return layers[: round(share * len(layers))]


def in_one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
