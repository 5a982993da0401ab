"""The graph as text, for `samestep graph show`. It builds no network."""

from collections.abc import Iterable, Mapping
from typing import Any

import samestep
from samestep.recipes.graph import checks, entries
from samestep.recipes.graph.blueprint import Blueprint
from samestep.recipes.graph.data import DatasetPlan, read_datasets
from samestep.recipes.graph.plan import Node, PhasePlan, Plan, read_plan


def describe(tuned_phases: Iterable[str] = (), /, **options: Any) -> str:
    """Takes the recipe's options, and makes the same checks as far as it can without the networks."""
    options = entries.with_variables(options)
    plan = read_plan(options)
    checks.check_networks(plan)
    names = [phase.name for phase in plan.phases]
    if unknown := [name for name in tuned_phases if name not in names]:
        raise samestep.InputError(f"phases.{unknown[0]}: the graph has no such phase. It has {', '.join(names)}.")
    train_plan, val_plans = read_datasets(options)
    sets = {"train": train_plan} | {f"val {name}".strip(): val_plan for name, val_plan in val_plans.items()}
    gives = {label: _names_in(dataset) for label, dataset in sets.items()}
    train, *val = gives.values()
    is_known = None not in gives.values()
    if is_known:
        checks.check_names(plan, train or (), [names or () for names in val])
    data = [[label, _call(sets[label].blueprint), _arrow((), names or ["?"])] for label, names in gives.items()]
    blocks = [_table("data", data), _table("networks", [_network_row(plan, name) for name in plan.networks])]
    blocks += [_table(_heading(plan, phase), [_node_row(node) for node in phase.nodes]) for phase in plan.phases]
    evaluation = [_node_row(node) for node in plan.evaluators] + [["the training losses"]] * plan.val_losses
    blocks.append(_table("evaluation" if val else "evaluation (off: there is no validation set)", evaluation))
    often = f" (also every {plan.pictures_every} steps)" if plan.pictures_every else ""
    blocks.append(_table(f"pictures{often}", [_node_row(node) for node in plan.pictures]))
    blocks.append(_table("predict", [[_call(plan.predictor)]] if plan.predictor else []))
    if not is_known:
        blocks.append("The state names are not checked: give options.data, so that a sample can be read.")
    return "\n\n".join(filter(None, blocks))


def _names_in(dataset: DatasetPlan) -> list[str] | None:
    blueprint = dataset.blueprint
    lacks_folder = blueprint.takes("data") and dataset.supplied["data"] is None and "data" not in blueprint.arguments
    return dataset.declared_names if lacks_folder else dataset.make().names


def _call(blueprint: Blueprint) -> str:
    name = blueprint.type_name.rpartition("/")[2]
    if name == "call" and "network" in blueprint.networks:
        method = blueprint.arguments.get("method")
        average = " (averaged)" if blueprint.arguments.get("ema") else ""
        return blueprint.networks["network"] + (f".{method}" if method else "") + average
    inner = [*blueprint.networks.values(), *map(_call, blueprint.inner.values())]
    return f"{name}({', '.join(inner)})" if inner else name


def _arrow(inputs: Any, outputs: Any) -> str:
    return f"{', '.join(inputs)}{' -> ' if outputs else ''}{', '.join(outputs)}".strip()


def _unusual(entry: entries.Entry, *keys: str) -> list[str]:
    stated: Mapping[str, Any] = entry.model_dump(include=set(keys), exclude_defaults=True)
    return [f"{key} {str(stated[key]).lower()}" for key in keys if key in stated]


def _network_row(plan: Plan, name: str) -> list[str]:
    network = plan.networks[name]
    phases = [phase.name for phase in plan.phases if name in plan.trained(phase)]
    notes = ["frozen" if network.entry.frozen else f"trained by {', '.join(phases)}" if phases else "not trained"]
    notes += _unusual(network.entry, "after")
    notes += [f"from {network.entry.weights.path}"] if network.entry.weights else []
    return [name, _call(network.blueprint), ", ".join(notes)]


def _heading(plan: Plan, phase: PhasePlan) -> str:
    notes = [f"trains {' and '.join(plan.trained(phase))}" if phase.trains else "only computes"]
    notes += _unusual(phase.entry, "after", "before", "every")
    notes += [f"requires {' and '.join(phase.entry.requires)}"] if phase.entry.requires else []
    return f"phase {phase.name} ({', '.join(notes)})"


def _node_row(node: Node) -> list[str]:
    label = f"loss {node.name} × {node.entry.weight:g}" if node.kind == "losses" else node.name
    notes = _unusual(node.entry, "after", "before", "every", "ramp", "only", "grad", "autocast")
    return [label, _call(node.blueprint), _arrow(node.inputs.names, node.outputs.names), ", ".join(notes)]


def _table(heading: str, rows: list[list[str]]) -> str:
    widths = [max((len(row[n]) for row in rows if len(row) > n + 1), default=0) for n in range(4)]
    lines = ["  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False)) for row in rows]
    return "\n".join([heading, *(line.rstrip() for line in lines)]) if rows else ""
