"""Filling all of a network but its head, from the published weights or a user's file."""

import re
from pathlib import Path
from typing import Any

import samestep
from samestep.recipes.classification.networks import REFERENCES, Network
from samestep.recipes.common import downloads
from samestep.recipes.common.timm_models import TIMM_ERRORS, in_one_line, published


def load_body(network: Network, weights: Path | None = None) -> None:
    file = weights or _published(network)
    stored, own = _read(file), network.module.state_dict(keep_vars=True)
    head = set(map(id, network.head.state_dict(keep_vars=True).values()))
    # Older files lack batch norm's counter, which changes no result.
    needed = [key for key, value in own.items() if id(value) not in head and not key.endswith("num_batches_tracked")]
    unmatched = [key for key in needed if getattr(stored.get(key), "shape", None) != own[key].shape]
    if unmatched and network.card:
        # timm leaves some missing weights random, which is to be trusted only of a file that it has published.
        unmatched = [key for key in unmatched if key not in stored] if weights else []
        stored = stored if unmatched else _adapted_by_timm(network, stored, file)
    if unmatched:
        raise _misfit(
            network, file, f"{len(unmatched)} weights, such as {unmatched[0]}, are missing or of another shape."
        )
    network.module.load_state_dict(own | {key: stored[key] for key in needed})


def _published(network: Network) -> Path:
    if network.card is None:
        return downloads.from_url(REFERENCES[network.name].url)
    return published(network.name, "options.pretrained")


def _read(file: Path) -> dict[str, Any]:
    stored = samestep.load_weights(file)
    from_a_run = {key.removeprefix("net."): value for key, value in stored.items() if key.startswith("net.")}
    # The published DenseNet file is so old that it says `norm.1` for `norm1`.
    return from_a_run or {re.sub(r"(denselayer\d+\.\w+)\.(\d)\.", r"\1\2.", k): value for k, value in stored.items()}


def _adapted_by_timm(network: Network, stored: dict[str, Any], file: Path) -> dict[str, Any]:
    """timm renames old keys and resizes position embeddings, but only while it builds a network."""
    import timm

    source = {"state_dict": stored, "num_classes": 0}  # it drops a head of another size
    try:
        donor = timm.create_model(
            network.name, pretrained=True, pretrained_cfg_overlay=source, num_classes=1, **network.arguments
        )
    except TIMM_ERRORS as error:
        raise _misfit(network, file, in_one_line(error)) from None
    return donor.state_dict()


def _misfit(network: Network, file: Path, cause: str) -> samestep.InputError:
    return samestep.InputError(
        f"{file} does not fit '{network.name}': {cause} Set options.model to the network that the file is for.",
        key="options.weights",
    )
