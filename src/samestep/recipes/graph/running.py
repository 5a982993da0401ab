"""One stage's nodes, run over the state."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

import samestep
from samestep.kit import is_scalar
from samestep.recipes.graph.checking import errors_at
from samestep.recipes.graph.context import RunContext
from samestep.recipes.graph.spec import NodeSpec
from samestep.recipes.graph.stages import Stage
from samestep.recipes.graph.wiring import Inputs


@dataclass
class StageResult:
    total: Tensor | None = None
    """The weighted sum of the losses that ran."""
    weight: Any = None
    """How much the batch counts, if a loss has said so."""
    values: dict[str, Any] = field(default_factory=dict)
    """Scalars, and `samestep.Mean` where they have a weight."""
    results: dict[str, Any] = field(default_factory=dict)
    """The evaluators', as `NAME:key`."""


@dataclass(frozen=True)
class Node:
    """An injector, loss, evaluator or picture, built."""

    call: nn.Module
    inputs: Inputs


def run_stage(
    stage: Stage, state: dict[str, Any], nodes: Mapping[str, Node], context: RunContext, step: int, device: torch.device
) -> StageResult:
    """Changes `state`: it gains the nodes' outputs, and loses each name once nothing later reads it."""
    outcome = StageResult()
    for node, kept in zip(stage.nodes, stage.kept, strict=True):
        context.running = node.name
        try:
            with errors_at(node.key):
                result = _call(node, nodes[node.key], state, device)
        except Exception as error:
            error.add_note(f"It was raised in {node.key}.")
            raise
        if node.kind == "losses":
            _add_loss(outcome, node, result, step)
        elif node.kind == "evaluators":
            named = result if isinstance(result, Mapping) else {} if result is None else {node.name: result}
            outcome.results |= {f"{node.name}:{name}": value for name, value in named.items()}
        elif node.kind == "pictures" and result is not None:
            context.draw("image", node.name, result)
        if node.outputs.picks:
            state |= node.outputs.take(result)
        del result
        for name in state.keys() - kept:
            del state[name]
    outcome.values |= context.take_values()
    return outcome


def _call(node: NodeSpec, built: Node, state: Mapping[str, Any], device: torch.device) -> Any:
    for name in built.inputs.names:
        if name not in state:
            text = f"this batch has no '{name}'. If only some have it, list it under the phase's 'requires'."
            raise samestep.InputError(text, key=node.inputs.key)
    take = state.__getitem__ if node.entry.autocast else lambda name: _as_float32(state[name])
    arguments = [take(name) for name in built.inputs.positional]
    keywords = {parameter: take(name) for parameter, name in built.inputs.keywords.items()}
    with contextlib.ExitStack() as switches:
        if not node.entry.autocast:
            switches.enter_context(torch.autocast(device.type, enabled=False))
        if node.kind == "pictures" or (node.kind == "injectors" and not node.entry.grad):
            switches.enter_context(torch.no_grad())
        try:
            return built.call(*arguments, **keywords)
        except RuntimeError as error:
            if node.kind != "losses" or torch.is_grad_enabled() or "does not require grad" not in str(error):
                raise
        with torch.enable_grad():  # a gradient penalty, in evaluation
            return built.call(*arguments, **keywords)


def _as_float32(value: Any) -> Any:
    is_narrow = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_narrow else value


def _add_loss(outcome: StageResult, node: NodeSpec, result: Any, step: int) -> None:
    entries = dict(result) if isinstance(result, Mapping) else {"loss": result}
    loss, weight = entries.pop("loss", None), entries.pop("weight", None)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        text = f"a loss must return its mean over the batch, or a dict with that under 'loss'; found {found}."
        raise samestep.InputError(text, key=node.key)
    loss = _as_float32(loss.reshape(()) if loss.dim() else loss)
    for pick in node.outputs.picks:
        entries.pop(pick.entry, None)
    values = {node.name: loss.detach()} | {f"{node.name}/{name}": v for name, v in entries.items() if _is_for_log(v)}
    for name, value in values.items():
        is_plain = weight is None or isinstance(value, samestep.Mean)
        outcome.values[name] = value if is_plain else samestep.Mean(value, weight)
    if outcome.weight is None:
        outcome.weight = weight
    if factor := node.entry.weight_at(step):  # times 0, a NaN would spread
        term = loss if factor == 1 else loss * factor
        outcome.total = term if outcome.total is None else outcome.total + term


def _is_for_log(value: Any) -> bool:
    return is_scalar(value) or isinstance(value, samestep.Mean)


def as_scalars(values: Mapping[str, Any], batch_weight: Any) -> dict[str, Any]:
    """For the training log, which weighs all values of a micro-batch alike."""
    scalars = {}
    for name, value in values.items():
        if not isinstance(value, samestep.Mean):
            scalars[name] = value
        elif value.weight is batch_weight or (_is_for_log(value.value) and type(value.weight) is int and value.weight):
            scalars[name] = value.value  # the common cases, in which the host need not wait for the device
        else:
            numbers = torch.as_tensor(value.value)
            numbers, weights = torch.broadcast_tensors(numbers, torch.as_tensor(value.weight, device=numbers.device))
            if weights.sum() > 0:
                scalars[name] = torch.where(weights > 0, numbers * weights, 0).sum() / weights.sum()
    return scalars
