"""Making the injectors, losses, evaluators and pictures of a plan."""

from collections.abc import Collection, Iterable

import torch
from torch import nn

import samestep
from samestep.recipes.graph.blueprint import Function
from samestep.recipes.graph.injectors import Call
from samestep.recipes.graph.networks import Networks
from samestep.recipes.graph.parts import Part
from samestep.recipes.graph.plan import Node
from samestep.recipes.graph.running import Actor


def make_actor(node: Node, networks: Networks) -> Actor:
    """Its `call` is a module that does not hold the networks that it uses, so that none is saved twice."""
    part = node.blueprint.make(networks)
    part = part if isinstance(part, nn.Module) else Function(part, {})
    _let_go_of(part, set(networks.built.values()))
    if node.kind in ("injectors", "losses"):
        shared = {parameter for network in networks.built.values() for parameter in network.parameters()}
        if any(parameter.requires_grad and parameter not in shared for parameter in part.parameters()):
            raise samestep.InputError(
                "it has trainable parameters of its own, which no optimiser would move. Freeze them, "
                "or list them under 'networks' and take that network as an argument.",
                key=node.key,
            )
    if isinstance(part, Call):  # only now is the network's signature known
        return Actor(part, node.inputs.bound_to(part.state_parameters(), f"'{node.blueprint.networks['network']}'"))
    return Actor(part, node.inputs)


def _let_go_of(part: nn.Module, networks: Collection[nn.Module]) -> None:
    for name, child in list(part.named_children()):
        if child not in networks:
            _let_go_of(child, networks)
        elif not isinstance(part, nn.Sequential | nn.ModuleList | nn.ModuleDict):
            vars(part)[name] = part._modules.pop(name)


def parts_in(modules: Iterable[nn.Module]) -> list[Part]:
    return list(dict.fromkeys(inner for module in modules for inner in module.modules() if isinstance(inner, Part)))


class Onlookers:
    """Evaluators and pictures. They stand outside the task, so they are neither saved nor averaged."""

    def __init__(self, actors: dict[str, Actor]) -> None:
        self.actors = actors
        self._modules = [actor.call for actor in actors.values()]
        self.parts = parts_in(self._modules)
        self._device: torch.device | None = None

    def __deepcopy__(self, memo: object) -> "Onlookers":
        return self

    def follow(self, device: torch.device) -> None:
        if device != self._device:
            for module in self._modules:
                module.to(device).eval()
            self._device = device
