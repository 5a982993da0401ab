"""The graph as its config states it, checked key by key. No network is built and no data is read for it."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

import samestep
from samestep.kit import suggest
from samestep.recipes.graph import entries
from samestep.recipes.graph.checking import checked_model, keys_of
from samestep.recipes.graph.entries import InjectorEntry, LossEntry, NetworkEntry, PhaseEntry, ReaderEntry
from samestep.recipes.graph.part_spec import PartSpec, read_part
from samestep.recipes.graph.wiring import Inputs, Outputs, read_inputs, read_outputs

_ENTRIES: dict[str, type[ReaderEntry]] = {"injectors": InjectorEntry, "losses": LossEntry}
# The log and the engine use these beside the losses' names.
_NOT_FOR_LOSSES = (
    *("loss", "weight", "outputs", "sums", "gather"),
    *("lr", "grad_norm", "loss_scale", "step", "split", "samples", "samples_seen"),
)


@dataclass(frozen=True, eq=False)
class NodeSpec:
    """An injector, a loss, an evaluator or a picture, as the config describes it."""

    kind: str
    name: str
    part: PartSpec
    entry: Any
    inputs: Inputs
    outputs: Outputs

    @property
    def key(self) -> str:
        return self.part.key


@dataclass(frozen=True, eq=False)
class NetworkSpec:
    part: PartSpec
    entry: NetworkEntry
    is_shared: bool
    """Given as a module that another job may train."""


@dataclass(frozen=True, eq=False)
class PhaseSpec:
    name: str
    entry: PhaseEntry
    trains: tuple[str, ...]
    nodes: tuple[NodeSpec, ...]
    """The injectors, then the losses."""

    @property
    def key(self) -> str:
        return f"options.phases.{self.name}"


@dataclass(eq=False)
class GraphSpec:
    networks: dict[str, NetworkSpec]
    phases: list[PhaseSpec] = field(default_factory=list)
    evaluators: list[NodeSpec] = field(default_factory=list)
    pictures: list[NodeSpec] = field(default_factory=list)
    pictures_every: int | None = None
    val_losses: bool = True
    predictor: PartSpec | None = None

    def __deepcopy__(self, memo: object) -> "GraphSpec":
        return self  # it never changes, and the averaged task shares it

    def nodes(self) -> Iterator[NodeSpec]:
        for phase in self.phases:
            yield from phase.nodes
        yield from (*self.evaluators, *self.pictures)

    def with_wrapped(self, names: Collection[str]) -> list[str]:
        """These networks, and those that they hold."""
        found = list(names)
        for name in found:
            found += [inner for inner in self.networks[name].part.used_networks if inner not in found]
        return found

    def trained(self, phase: PhaseSpec) -> list[str]:
        return [name for name in self.with_wrapped(phase.trains) if not self.networks[name].entry.frozen]


def read_spec(options: Mapping[str, Any]) -> GraphSpec:
    spec = GraphSpec(read_networks(options.get("networks")))
    for name, given in entries.present(options.get("phases"), "options.phases").items():
        spec.phases.append(_read_phase(name, given, spec.networks))
    for kind, nodes in (("evaluators", spec.evaluators), ("pictures", spec.pictures)):
        nodes += _read_nodes(kind, options.get(kind), f"options.{kind}", spec.networks)
    spec.pictures_every = options.get("pictures_every")
    spec.val_losses = not spec.evaluators if options.get("val_losses") is None else options["val_losses"]
    if options.get("predict") is not None:
        given = entries.as_mapping(options["predict"], "options.predict")
        spec.predictor = read_part("predictors", given, "options.predict", spec.networks)
    return spec


def read_networks(given_networks: Mapping[str, Any] | None) -> dict[str, NetworkSpec]:
    networks, listed = {}, entries.present(given_networks, "options.networks")
    for name, given in listed.items():
        key = f"options.networks.{name}"
        entry, rest = entries.split(NetworkEntry, given, key)
        part = read_part("networks", rest, key, listed, own_keys=keys_of(NetworkEntry))
        networks[name] = NetworkSpec(part, entry, isinstance(rest["type"], nn.Module))
    return networks


def _read_phase(name: str, given: Any, networks: Mapping[str, NetworkSpec]) -> PhaseSpec:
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
            text = f"there is no network '{network}'. {suggest(network, networks)}"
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
    return PhaseSpec(name, entry, tuple(trains), (*injectors, *losses))


def _read_nodes(kind: str, listed: Mapping[str, Any] | None, under: str, networks: Collection[str]) -> list[NodeSpec]:
    model, nodes = _ENTRIES.get(kind, ReaderEntry), []
    for name, given in entries.present(listed, under).items():
        key = f"{under}.{name}"
        if kind == "losses" and name in _NOT_FOR_LOSSES:
            raise samestep.InputError("the log uses this name itself. Choose another.", key=key)
        entry, rest = entries.split(model, given, key)
        part = read_part(kind, rest, key, networks, own_keys=keys_of(model))
        wanted = name if kind == "pictures" and entry.inputs is None else entry.inputs
        inputs = read_inputs(wanted, part.state_parameters(), f"'{part.type_name}'", key)
        declared = getattr(part.factory, "out", ()) if kind in _ENTRIES else ()
        outputs = read_outputs(getattr(entry, "out", None), declared, name if kind == "injectors" else None, key)
        nodes.append(NodeSpec(kind, name, part, entry, inputs, outputs))
    return nodes
