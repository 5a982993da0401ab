"""Building the injectors, losses, evaluators and pictures that a config describes."""

from collections.abc import Collection, Iterable

import torch
from torch import nn

import samestep
from samestep.recipes.graph.injectors import Call
from samestep.recipes.graph.networks import Networks
from samestep.recipes.graph.part_spec import Function
from samestep.recipes.graph.parts import Part
from samestep.recipes.graph.running import Node
from samestep.recipes.graph.spec import NodeSpec


def build_node(node: NodeSpec, networks: Networks) -> Node:
    """The networks that it uses are not its submodules, or each would be saved once for every node."""
    part = node.part.make(networks)
    part = part if isinstance(part, nn.Module) else Function(part, {})
    unregister(part, set(networks.built.values()))
    if node.kind in ("injectors", "losses"):
        shared = {parameter for network in networks.built.values() for parameter in network.parameters()}
        if any(parameter.requires_grad and parameter not in shared for parameter in part.parameters()):
            raise samestep.InputError(
                "it has trainable parameters of its own, which no optimiser would move. Freeze them, "
                "or list them under 'networks' and take that network as an argument.",
                key=node.key,
            )
    if isinstance(part, Call):  # only now is the network's signature known
        return Node(part, node.inputs.bound_to(part.state_parameters(), f"'{node.part.networks['network']}'"))
    return Node(part, node.inputs)


def unregister(part: nn.Module, networks: Collection[nn.Module]) -> None:
    for name, child in list(part.named_children()):
        if child not in networks:
            unregister(child, networks)
        elif not isinstance(part, nn.Sequential | nn.ModuleList | nn.ModuleDict):
            delattr(part, name)
            object.__setattr__(part, name, child)  # nn.Module's own would register it again


def parts_in(modules: Iterable[nn.Module]) -> list[Part]:
    return list(dict.fromkeys(inner for module in modules for inner in module.modules() if isinstance(inner, Part)))


class Evaluators:
    """Evaluators and pictures. They are no submodules of the task, so they are neither saved nor averaged."""

    def __init__(self, nodes: dict[str, Node]) -> None:
        self.nodes = nodes
        self._modules = [node.call for node in nodes.values()]
        self.parts = parts_in(self._modules)
        self._device: torch.device | None = None

    def __deepcopy__(self, memo: object) -> "Evaluators":
        return self

    def move_to(self, device: torch.device) -> None:
        if device != self._device:
            for module in self._modules:
                module.to(device).eval()
            self._device = device
