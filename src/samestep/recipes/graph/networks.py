"""Building the graph's networks, and filling them from files."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

import samestep
from samestep.recipes.graph.checking import placed_at
from samestep.recipes.graph.entries import Weights
from samestep.recipes.graph.parts import Network
from samestep.recipes.graph.plan import NetworkPlan

logger = logging.getLogger(__name__)


class Networks:
    """Called with a name, it gives that network, and builds it the first time."""

    def __init__(self, plans: Mapping[str, NetworkPlan], *, filled_later: bool = False) -> None:
        self._plans = plans
        self._filled_later = filled_later
        self.built: dict[str, nn.Module] = {}

    def __call__(self, name: str) -> nn.Module:
        if name not in self.built:
            plan = self._plans[name]
            # Nothing is downloaded for a network that a file is about to fill.
            is_filled = self._filled_later or (plan.entry.weights is not None and plan.entry.weights.strict)
            supplied = {"pretrained": False} if is_filled and plan.blueprint.takes("pretrained") else {}
            network = plan.blueprint.make(self, **supplied)
            if not isinstance(network, nn.Module):
                text = f"a network must be a torch.nn.Module, and this gives a {type(network).__name__}."
                raise samestep.InputError(text, key=f"{plan.blueprint.key}.type")
            if plan.entry.frozen and not plan.is_borrowed:
                network.requires_grad_(False).eval()
            self.built[name] = network
        return self.built[name]


@contextlib.contextmanager
def in_evaluation_mode(*networks: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for network in networks for module in network.modules()]
    for network in networks:
        network.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def under(prefix: str, weights: Mapping[str, Any]) -> dict[str, Any]:
    start = f"{prefix.removesuffix('.')}." if prefix else ""
    return {key.removeprefix(start): value for key, value in weights.items() if key.startswith(start)}


def with_versions(network: nn.Module, weights: Mapping[str, Any]) -> dict[str, Any]:
    """As the network's own state dict, which notes its modules' versions. Some, such as MNASNet, load no other."""
    state = network.state_dict(keep_vars=True)
    state.clear()
    state.update(weights)
    return state


def load_pretrained(name: str, network: nn.Module, settings: Weights) -> None:
    with placed_at(f"options.networks.{name}.weights"):
        stored, own = samestep.load_weights(settings.path), network.state_dict(keep_vars=True)
        # Another run's folder holds the network under its name, but a public file's keys may just begin alike.
        prefixes = (name, "") if settings.prefix is None else (settings.prefix,)
        readings = (_imported(network, under(prefix, stored)) for prefix in prefixes)
        weights = max(readings, key=lambda reading: len(reading.keys() & own.keys()))
        fitting = {key: value for key, value in weights.items() if key in own and _fits(own[key], value)}
        if not fitting:
            raise samestep.InputError(
                f"no weight in {settings.path} fits. Its keys are {_some(stored)}; the network's are {_some(own)}. "
                "Check the network's sizes, or give {path: ..., prefix: ...} with what to cut from the file's keys."
            )
        covered = {id(own[key]) for key in fitting}  # a tied weight may be stored under one of its names
        kinds = {
            "not in the file": [key for key in own if key not in weights and id(own[key]) not in covered],
            "not in the network": [key for key in weights if key not in own],
            "of another shape": [key for key in weights if key in own and key not in fitting],
        }
        left = "".join(f"\n  {len(keys)} {kind}: {_some(keys)}" for kind, keys in kinds.items() if keys)
        if left and settings.strict:
            raise samestep.InputError(
                f"{settings.path} does not fit the network.{left}\n"
                "Check the network's sizes, or load what fits with {path: ..., strict: false}."
            )
    network.load_state_dict(with_versions(network, own | fitting))
    level = logging.WARNING if left else logging.INFO
    logger.log(level, "Loaded %d tensors into '%s' from %s.%s", len(fitting), name, settings.path, left)


def _imported(network: nn.Module, weights: dict[str, Any]) -> dict[str, Any]:
    return network.import_weights(weights) if weights and isinstance(network, Network) else weights


def _fits(own: Any, stored: Any) -> bool:
    return not isinstance(own, Tensor) or is_lazy(own) or own.shape == getattr(stored, "shape", None)


def _some(keys: Any) -> str:
    keys = list(keys)
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
