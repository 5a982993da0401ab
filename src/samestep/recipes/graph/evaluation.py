"""Naming the results of an evaluation, and handing each evaluator its own totals."""

from collections.abc import Mapping
from typing import Any

import samestep
from samestep.recipes.graph.context import RunContext
from samestep.recipes.graph.parts import Evaluator
from samestep.recipes.graph.running import Node, StageResult
from samestep.recipes.graph.spec import GraphSpec
from samestep.recipes.graph.stages import Stage

_IS_WEIGHTED = "loss/"
"""Among the totals if a phase's loss has a weight. No loss or phase can have this name."""


def batch_results(spec: GraphSpec, outcomes: list[tuple[Stage, StageResult]]) -> dict[str, Any]:
    """The losses under the names that they have in training, and the evaluators' results as `NAME:key`."""
    results: dict[str, Any] = {}
    totals, weights = [], []
    for stage, outcome in outcomes:
        values = outcome.values
        if spec.val_losses and outcome.total is not None:
            values = {"loss": _weighted(outcome.total, outcome.weight)} | values
            totals.append(outcome.total)
            weights.append(outcome.weight)
        prefix = f"{stage.phase.name}/" if stage.phase and len(spec.phases) > 1 else ""
        results |= {prefix + name: value for name, value in values.items()} | outcome.results
    if len(spec.phases) > 1 and any(weight is not None for weight in weights):
        results[_IS_WEIGHTED] = samestep.Sum(1)
    return ({"loss": _weighted(sum(totals), weights[0])} if totals else {}) | results


def _weighted(value: Any, weight: Any) -> Any:
    return value if weight is None else samestep.Mean(value, weight)


def summary_of(
    spec: GraphSpec, totals: Mapping[str, Any], nodes: Mapping[str, Node], context: RunContext
) -> dict[str, Any]:
    summary, owned = dict(totals), {}
    if summary.pop(_IS_WEIGHTED, None) is not None:  # each phase's mean is over its own weights
        summary["loss"] = sum(summary.get(f"{phase.name}/loss", 0) for phase in spec.phases)
    for node in spec.evaluators:
        owned[node] = {key.partition(":")[2]: summary.pop(key) for key in totals if key.startswith(f"{node.name}:")}
    for node, results in owned.items():
        if isinstance(evaluator := nodes[node.key].call, Evaluator):
            context.running = node.name
            with context.activate():
                results = dict(evaluator.summarize(results))
        # A second evaluator of one type would overwrite the first.
        prefix = f"{node.name}/" if summary.keys() & results.keys() else ""
        summary |= {prefix + name: value for name, value in results.items()}
    return summary | context.take_values()
