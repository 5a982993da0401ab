"""What runs at a given step, and how long each state name must be kept. Training and the checks both follow it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from samestep.recipes.graph.plan import Node, PhasePlan, Plan


@dataclass
class Turn:
    """One phase's share of a step or of an evaluation. The turn of the evaluators has no phase."""

    phase: PhasePlan | None
    nodes: list[Node]
    updates: bool = False
    is_demanded: bool = False
    """Whether its nodes run whatever reads their results."""
    kept: list[frozenset[str]] = field(default_factory=list)
    """The names that are still needed after each node."""
    passed_on: frozenset[str] = frozenset()


def pictures_are_due(plan: Plan, step: int) -> bool:
    return plan.pictures_every is not None and step % plan.pictures_every == 0


def training_turns(plan: Plan, step: int, batch: Collection[str]) -> list[Turn]:
    """A phase that makes no update runs only the injectors that later phases need."""
    turns = _active_turns(plan, step, batch, "train")
    for turn in turns:
        assert turn.phase is not None
        on_beat = step % turn.phase.entry.every == 0
        has_learner = any(plan.networks[name].entry.after <= step for name in plan.trained(turn.phase))
        turn.updates = on_beat and has_learner and any(node.kind == "losses" for node in turn.nodes)
        turn.is_demanded = turn.updates or (on_beat and not turn.phase.trains)
    _drop_unneeded(turns, roots=())
    if pictures_are_due(plan, step):
        # Pictures demand nothing, so that looking never changes the training.
        known, waiting = set(batch), plan.pictures
        for turn in turns:
            known.update(name for node in turn.nodes for name in node.outputs.names)
            if turn.nodes:
                turn.nodes += [picture for picture in waiting if known.issuperset(picture.inputs.names)]
                waiting = [picture for picture in waiting if picture not in turn.nodes]
    return _with_lifetimes(turns)


def evaluation_turns(plan: Plan, step: int, batch: Collection[str]) -> list[Turn]:
    """`after` and `before` hold as at `step`, and `every` does not. Only what is read in the end is run."""
    turns = _active_turns(plan, step, batch, "eval")
    known = set(batch)
    for node in (node for turn in turns for node in turn.nodes):
        known.update(node.outputs.names if known.issuperset(node.inputs.names) else ())
    pictures = [picture for picture in plan.pictures if known.issuperset(picture.inputs.names)]
    turns.append(Turn(None, [*plan.evaluators, *pictures], is_demanded=True))
    _drop_unneeded(turns, roots=("losses",) if plan.val_losses else ())
    return _with_lifetimes(turns)


def _active_turns(plan: Plan, step: int, batch: Collection[str], mode: str) -> list[Turn]:
    turns, known = [], set(batch)
    for phase in plan.phases:
        if phase.entry.covers(step) and known.issuperset(phase.entry.requires):
            turns.append(Turn(phase, [node for node in phase.nodes if _is_active(node, step, mode)]))
            known.update(name for node in turns[-1].nodes for name in node.outputs.names)
    return turns


def _is_active(node: Node, step: int, mode: str) -> bool:
    entry = node.entry
    is_weightless = node.kind == "losses" and entry.weight_at(step) == 0 and not node.outputs.picks
    on_beat = mode == "eval" or step % entry.every == 0
    return entry.only in (None, mode) and entry.covers(step) and on_beat and not is_weightless


def _drop_unneeded(turns: Sequence[Turn], roots: Collection[str]) -> None:
    needed: set[str] = set()
    for turn in reversed(turns):
        kept = []
        for node in reversed(turn.nodes):
            if turn.is_demanded or node.kind in roots or needed.intersection(node.outputs.names):
                kept.append(node)
                needed.update(node.inputs.names)
        turn.nodes = kept[::-1]


def _with_lifetimes(turns: list[Turn]) -> list[Turn]:
    needed: frozenset[str] = frozenset()
    for turn in reversed(turns):
        turn.passed_on = needed.intersection(name for node in turn.nodes for name in node.outputs.names)
        for node in reversed(turn.nodes):
            turn.kept.insert(0, needed)
            needed = needed.union(node.inputs.names)
    return turns
