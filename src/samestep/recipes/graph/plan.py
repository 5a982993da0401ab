"""The graph as its config states it, checked key by key. No network is built and no data is read for it."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

import samestep
from samestep.recipes.graph import entries
from samestep.recipes.graph.blueprint import Blueprint, read_blueprint
from samestep.recipes.graph.checking import checked_model, hint, keys_of
from samestep.recipes.graph.entries import InjectorEntry, LossEntry, NetworkEntry, PhaseEntry, ReaderEntry
from samestep.recipes.graph.wiring import Inputs, Outputs, read_inputs, read_outputs

_ENTRIES: dict[str, type[ReaderEntry]] = {"injectors": InjectorEntry, "losses": LossEntry}
# The log and the engine use these beside the losses' names.
_NOT_FOR_LOSSES = (
    *("loss", "weight", "outputs", "sums", "gather"),
    *("lr", "grad_norm", "loss_scale", "step", "split", "samples", "samples_seen"),
)


@dataclass(frozen=True, eq=False)
class Node:
    """An injector, a loss, an evaluator or a picture."""

    kind: str
    name: str
    blueprint: Blueprint
    entry: Any
    inputs: Inputs
    outputs: Outputs

    @property
    def key(self) -> str:
        return self.blueprint.key


@dataclass(frozen=True, eq=False)
class NetworkPlan:
    blueprint: Blueprint
    entry: NetworkEntry
    is_borrowed: bool
    """Given as a module that another job may train."""


@dataclass(frozen=True, eq=False)
class PhasePlan:
    name: str
    entry: PhaseEntry
    trains: tuple[str, ...]
    nodes: tuple[Node, ...]
    """The injectors, then the losses."""

    @property
    def key(self) -> str:
        return f"options.phases.{self.name}"


@dataclass(eq=False)
class Plan:
    networks: dict[str, NetworkPlan]
    phases: list[PhasePlan] = field(default_factory=list)
    evaluators: list[Node] = field(default_factory=list)
    pictures: list[Node] = field(default_factory=list)
    pictures_every: int | None = None
    val_losses: bool = True
    predictor: Blueprint | None = None

    def __deepcopy__(self, memo: object) -> "Plan":
        return self  # it never changes, and the averaged task shares it

    def nodes(self) -> Iterator[Node]:
        for phase in self.phases:
            yield from phase.nodes
        yield from (*self.evaluators, *self.pictures)

    def with_wrapped(self, names: Collection[str]) -> list[str]:
        """These networks, and those that they hold."""
        found = list(names)
        for name in found:
            found += [inner for inner in self.networks[name].blueprint.used_networks if inner not in found]
        return found

    def trained(self, phase: PhasePlan) -> list[str]:
        return [name for name in self.with_wrapped(phase.trains) if not self.networks[name].entry.frozen]


def read_plan(options: Mapping[str, Any]) -> Plan:
    plan = Plan(read_networks(options.get("networks")))
    for name, given in entries.present(options.get("phases"), "options.phases").items():
        plan.phases.append(_read_phase(name, given, plan.networks))
    for kind, nodes in (("evaluators", plan.evaluators), ("pictures", plan.pictures)):
        nodes += _read_nodes(kind, options.get(kind), f"options.{kind}", plan.networks)
    plan.pictures_every = options.get("pictures_every")
    plan.val_losses = not plan.evaluators if options.get("val_losses") is None else options["val_losses"]
    if options.get("predict") is not None:
        given = entries.as_mapping(options["predict"], "options.predict")
        plan.predictor = read_blueprint("predictors", given, "options.predict", plan.networks)
    return plan


def read_networks(given_networks: Mapping[str, Any] | None) -> dict[str, NetworkPlan]:
    networks, listed = {}, entries.present(given_networks, "options.networks")
    for name, given in listed.items():
        key = f"options.networks.{name}"
        entry, rest = entries.split(NetworkEntry, given, key)
        blueprint = read_blueprint("networks", rest, key, listed, own_keys=keys_of(NetworkEntry))
        networks[name] = NetworkPlan(blueprint, entry, isinstance(rest["type"], nn.Module))
    return networks


def _read_phase(name: str, given: Any, networks: Mapping[str, NetworkPlan]) -> PhasePlan:
    key = f"options.phases.{name}"
    stated = {word: value for word, value in entries.as_mapping(given, key).items() if value is not None}
    for word in {"optimizer", "schedule"} & stated.keys():
        raise samestep.InputError(f"this belongs at the top level, as phases.{name}.{word}.", key=f"{key}.{word}")
    entry = checked_model(PhaseEntry, stated, key)
    injectors = _read_nodes("injectors", entry.injectors, f"{key}.injectors", networks)
    losses = _read_nodes("losses", entry.losses, f"{key}.losses", networks)
    trains = entry.trains if entry.trains is not None else [name] if losses and name in networks else []
    for network in trains:
        if network not in networks:
            text = f"there is no network '{network}'. {hint(network, networks)}"
            raise samestep.InputError(text, key=f"{key}.trains")
        if networks[network].entry.frozen:
            raise samestep.InputError(f"it trains '{network}', which is frozen.", key=key)
    if losses and not trains:
        text = (
            f"it has losses and trains no network. Name one under 'trains': {', '.join(networks) or 'there is none'}."
        )
        raise samestep.InputError(text, key=key)
    if not losses and (trains or not injectors):
        raise samestep.InputError("it has no loss to train on. Add one under 'losses'.", key=key)
    return PhasePlan(name, entry, tuple(trains), (*injectors, *losses))


def _read_nodes(kind: str, listed: Mapping[str, Any] | None, under: str, networks: Collection[str]) -> list[Node]:
    model, nodes = _ENTRIES.get(kind, ReaderEntry), []
    for name, given in entries.present(listed, under).items():
        key = f"{under}.{name}"
        if kind == "losses" and name in _NOT_FOR_LOSSES:
            raise samestep.InputError("the log uses this name itself. Choose another.", key=key)
        entry, rest = entries.split(model, given, key)
        blueprint = read_blueprint(kind, rest, key, networks, own_keys=keys_of(model))
        wanted = name if kind == "pictures" and entry.inputs is None else entry.inputs
        inputs = read_inputs(wanted, blueprint.state_parameters(), f"'{blueprint.type_name}'", key)
        declared = getattr(blueprint.factory, "out", ()) if kind in _ENTRIES else ()
        outputs = read_outputs(getattr(entry, "out", None), declared, name if kind == "injectors" else None, key)
        nodes.append(Node(kind, name, blueprint, entry, inputs, outputs))
    return nodes
