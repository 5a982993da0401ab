"""Naming the results of an evaluation, and handing each evaluator its own totals."""

from collections.abc import Mapping
from typing import Any

import samestep
from samestep.recipes.graph.parts import Evaluator
from samestep.recipes.graph.plan import Plan
from samestep.recipes.graph.program import Turn
from samestep.recipes.graph.running import Actor, Outcome
from samestep.recipes.graph.scene import Scene


def batch_results(plan: Plan, outcomes: list[tuple[Turn, Outcome]]) -> dict[str, Any]:
    """The losses under the names that they have in training, and the evaluators' results as `NAME:key`."""
    results: dict[str, Any] = {}
    totals, weights = [], []
    for turn, outcome in outcomes:
        values = outcome.values
        if plan.val_losses and outcome.total is not None:
            values = {"loss": _weighted(outcome.total, outcome.weight)} | values
            totals.append(outcome.total)
            weights.append(outcome.weight)
        prefix = f"{turn.phase.name}/" if turn.phase and len(plan.phases) > 1 else ""
        results |= {prefix + name: value for name, value in values.items()} | outcome.results
    return ({"loss": _weighted(sum(totals), weights[0])} if totals else {}) | results


def _weighted(value: Any, weight: Any) -> Any:
    return value if weight is None else samestep.Mean(value, weight)


def summary_of(plan: Plan, totals: Mapping[str, Any], actors: Mapping[str, Actor], scene: Scene) -> dict[str, Any]:
    summary, owned = dict(totals), {}
    for node in plan.evaluators:
        owned[node] = {key.partition(":")[2]: summary.pop(key) for key in totals if key.startswith(f"{node.name}:")}
    for node, results in owned.items():
        if isinstance(evaluator := actors[node.key].call, Evaluator):
            scene.running = node.name
            with scene.playing():
                results = dict(evaluator.summarize(results))
        # A second evaluator of one type would overwrite the first.
        prefix = f"{node.name}/" if summary.keys() & results.keys() else ""
        summary |= {prefix + name: value for name, value in results.items()}
    return summary | scene.take_values()
