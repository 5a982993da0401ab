"""The graph as text, for `samestep graph show`. It builds no network."""

from collections.abc import Iterable, Mapping
from typing import Any

import samestep
from samestep.recipes.graph import checks, entries
from samestep.recipes.graph.data import DatasetSpec, read_datasets
from samestep.recipes.graph.part_spec import PartSpec
from samestep.recipes.graph.spec import GraphSpec, NodeSpec, PhaseSpec, read_spec


def describe(tuned_phases: Iterable[str] = (), /, **options: Any) -> str:
    """Takes the recipe's options, and makes the same checks as far as it can without the networks."""
    options = entries.with_variables(options)
    spec = read_spec(options)
    checks.check_networks(spec)
    names = [phase.name for phase in spec.phases]
    if unknown := [name for name in tuned_phases if name not in names]:
        raise samestep.InputError(f"phases.{unknown[0]}: the graph has no such phase. It has {', '.join(names)}.")
    train_spec, val_specs = read_datasets(options)
    sets = {"train": train_spec} | {f"val {name}".strip(): val_spec for name, val_spec in val_specs.items()}
    gives = {label: _names_in(dataset) for label, dataset in sets.items()}
    train, *val = gives.values()
    is_known = None not in gives.values()
    if is_known:
        checks.check_names(spec, train or (), [names or () for names in val])
    data = [[label, _call(sets[label].part), _arrow((), names or ["?"])] for label, names in gives.items()]
    blocks = [_table("data", data), _table("networks", [_network_row(spec, name) for name in spec.networks])]
    blocks += [_table(_heading(spec, phase), [_node_row(node) for node in phase.nodes]) for phase in spec.phases]
    evaluation = [_node_row(node) for node in spec.evaluators] + [["the training losses"]] * spec.val_losses
    blocks.append(_table("evaluation" if val else "evaluation (off: there is no validation set)", evaluation))
    often = f" (also every {spec.pictures_every} steps)" if spec.pictures_every else ""
    blocks.append(_table(f"pictures{often}", [_node_row(node) for node in spec.pictures]))
    blocks.append(_table("predict", [[_call(spec.predictor)]] if spec.predictor else []))
    if not is_known:
        blocks.append("The state names are not checked: give options.data, so that a sample can be read.")
    return "\n\n".join(filter(None, blocks))


def _names_in(dataset: DatasetSpec) -> list[str] | None:
    part = dataset.part
    lacks_folder = part.takes("data") and dataset.supplied["data"] is None and "data" not in part.arguments
    return dataset.declared_names if lacks_folder else dataset.make().names


def _call(part: PartSpec) -> str:
    name = part.type_name.rpartition("/")[2]
    if name == "call" and "network" in part.networks:
        method = part.arguments.get("method")
        average = " (averaged)" if part.arguments.get("ema") else ""
        return part.networks["network"] + (f".{method}" if method else "") + average
    inner = [*part.networks.values(), *map(_call, part.inner.values())]
    return f"{name}({', '.join(inner)})" if inner else name


def _arrow(inputs: Any, outputs: Any) -> str:
    return f"{', '.join(inputs)}{' -> ' if outputs else ''}{', '.join(outputs)}".strip()


def _unusual(entry: entries.Entry, *keys: str) -> list[str]:
    stated: Mapping[str, Any] = entry.model_dump(include=set(keys), exclude_defaults=True)
    return [f"{key} {str(stated[key]).lower()}" for key in keys if key in stated]


def _network_row(spec: GraphSpec, name: str) -> list[str]:
    network = spec.networks[name]
    phases = [phase.name for phase in spec.phases if name in spec.trained(phase)]
    notes = ["frozen" if network.entry.frozen else f"trained by {', '.join(phases)}" if phases else "not trained"]
    notes += _unusual(network.entry, "after")
    notes += [f"from {network.entry.weights.path}"] if network.entry.weights else []
    return [name, _call(network.part), ", ".join(notes)]


def _heading(spec: GraphSpec, phase: PhaseSpec) -> str:
    notes = [f"trains {' and '.join(spec.trained(phase))}" if phase.trains else "only computes"]
    notes += _unusual(phase.entry, "after", "before", "every")
    notes += [f"requires {' and '.join(phase.entry.requires)}"] if phase.entry.requires else []
    return f"phase {phase.name} ({', '.join(notes)})"


def _node_row(node: NodeSpec) -> list[str]:
    label = f"loss {node.name} × {node.entry.weight:g}" if node.kind == "losses" else node.name
    notes = _unusual(node.entry, "after", "before", "every", "ramp", "only", "grad", "autocast")
    return [label, _call(node.part), _arrow(node.inputs.names, node.outputs.names), ", ".join(notes)]


def _table(heading: str, rows: list[list[str]]) -> str:
    widths = [max((len(row[n]) for row in rows if len(row) > n + 1), default=0) for n in range(4)]
    lines = ["  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False)) for row in rows]
    return "\n".join([heading, *(line.rstrip() for line in lines)]) if rows else ""
