"""Building the graph's networks, and filling them from files."""

import logging
from collections.abc import Mapping
from typing import Any

from torch import nn

import samestep
from samestep.kit import abridge, load_into, match_weights
from samestep.recipes.graph.checking import errors_at
from samestep.recipes.graph.entries import Weights
from samestep.recipes.graph.parts import Network
from samestep.recipes.graph.spec import NetworkSpec

logger = logging.getLogger(__name__)


class Networks:
    """Called with a name, it gives that network, and builds it the first time."""

    def __init__(self, specs: Mapping[str, NetworkSpec], *, filled_later: bool = False) -> None:
        self._specs = specs
        self._filled_later = filled_later
        self.built: dict[str, nn.Module] = {}

    def __call__(self, name: str) -> nn.Module:
        if name not in self.built:
            spec = self._specs[name]
            # Nothing is downloaded for a network that a file is about to fill.
            is_filled = self._filled_later or (spec.entry.weights is not None and spec.entry.weights.strict)
            supplied = {"pretrained": False} if is_filled and spec.part.takes("pretrained") else {}
            network = spec.part.make(self, **supplied)
            if not isinstance(network, nn.Module):
                text = f"a network must be a torch.nn.Module, and this gives a {type(network).__name__}."
                raise samestep.InputError(text, key=f"{spec.part.key}.type")
            if spec.entry.frozen and not spec.is_shared:
                network.requires_grad_(False).eval()
            self.built[name] = network
        return self.built[name]


def under(prefix: str, weights: Mapping[str, Any]) -> dict[str, Any]:
    start = f"{prefix.removesuffix('.')}." if prefix else ""
    return {key.removeprefix(start): value for key, value in weights.items() if key.startswith(start)}


def load_pretrained(name: str, network: nn.Module, settings: Weights) -> None:
    with errors_at(f"options.networks.{name}.weights"):
        stored = samestep.load_weights(settings.path)
        # Another run's folder holds the network under its name, but a public file's keys may just begin alike.
        prefixes = (name, "") if settings.prefix is None else (settings.prefix,)
        readings = [imported(network, under(prefix, stored)) for prefix in prefixes]
        own = network.state_dict(keep_vars=True)  # only now, as it may have taken the file's form
        weights = max(readings, key=lambda reading: len(reading.keys() & own.keys()))
        match = match_weights(network, weights)
        if not match.loaded:
            raise samestep.InputError(
                f"no weight in {settings.path} fits. Its keys are {abridge(stored, 3)}; the network's are "
                f"{abridge(own, 3)}. Check the network's sizes, or give {{path: ..., prefix: ...}} with what to cut "
                "from the file's keys."
            )
        if settings.strict and not match.is_exact:
            raise samestep.InputError(
                f"{settings.path} does not fit the network.{match.leftovers()}\n"
                "Check the network's sizes, or load what fits with {path: ..., strict: false}."
            )
    load_into(network, own | match.loaded)
    level = logging.INFO if match.is_exact else logging.WARNING
    logger.log(
        level, "Loaded %d tensors into '%s' from %s.%s", len(match.loaded), name, settings.path, match.leftovers()
    )
    if isinstance(network, Network) and network.assumption:
        logger.info("%s", network.assumption)


def imported(network: nn.Module, weights: dict[str, Any]) -> dict[str, Any]:
    return network.import_weights(weights) if weights and isinstance(network, Network) else weights
