"""What runs at a given step, and how long each state name must be kept. Training and the checks both follow it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from samestep.recipes.graph.spec import GraphSpec, NodeSpec, PhaseSpec


@dataclass
class Stage:
    """One phase's share of a step or of an evaluation. The stage of the evaluators has no phase."""

    phase: PhaseSpec | None
    nodes: list[NodeSpec]
    updates: bool = False
    runs_all: bool = False
    """Whether all its nodes run, even those whose results nothing reads."""
    kept: list[frozenset[str]] = field(default_factory=list)
    """The names that are still needed after each node."""
    passed_on: frozenset[str] = frozenset()
    """The names that it writes and later stages read."""


def pictures_are_due(spec: GraphSpec, step: int) -> bool:
    return spec.pictures_every is not None and step % spec.pictures_every == 0


def training_stages(spec: GraphSpec, step: int, batch: Collection[str]) -> list[Stage]:
    """A phase that makes no update runs only the injectors that later phases need."""
    stages = _active_stages(spec, step, batch, "train")
    for stage in stages:
        assert stage.phase is not None
        is_due = step % stage.phase.entry.every == 0
        has_network = any(spec.networks[name].entry.after <= step for name in spec.trained(stage.phase))
        stage.updates = is_due and has_network and any(node.kind == "losses" for node in stage.nodes)
        stage.runs_all = stage.updates or (is_due and not stage.phase.trains)
    _drop_unneeded(stages, roots=())
    if pictures_are_due(spec, step):
        # Pictures show only what is computed anyway, so that they never change the training.
        known, waiting = set(batch), spec.pictures
        for stage in stages:
            known.update(name for node in stage.nodes for name in node.outputs.names)
            if stage.nodes:
                stage.nodes += [picture for picture in waiting if known.issuperset(picture.inputs.names)]
                waiting = [picture for picture in waiting if picture not in stage.nodes]
    return _with_lifetimes(stages)


def evaluation_stages(spec: GraphSpec, step: int, batch: Collection[str]) -> list[Stage]:
    """`after` and `before` hold as at `step`, and `every` does not. Only what is read in the end is run."""
    stages = _active_stages(spec, step, batch, "eval")
    known = set(batch)
    for node in (node for stage in stages for node in stage.nodes):
        known.update(node.outputs.names if known.issuperset(node.inputs.names) else ())
    pictures = [picture for picture in spec.pictures if known.issuperset(picture.inputs.names)]
    stages.append(Stage(None, [*spec.evaluators, *pictures], runs_all=True))
    _drop_unneeded(stages, roots=("losses",) if spec.val_losses else ())
    return _with_lifetimes(stages)


def _active_stages(spec: GraphSpec, step: int, batch: Collection[str], mode: str) -> list[Stage]:
    stages, known = [], set(batch)
    for phase in spec.phases:
        if phase.entry.covers(step) and known.issuperset(phase.entry.requires):
            stages.append(Stage(phase, [node for node in phase.nodes if _is_active(node, step, mode)]))
            known.update(name for node in stages[-1].nodes for name in node.outputs.names)
    return stages


def _is_active(node: NodeSpec, step: int, mode: str) -> bool:
    entry = node.entry
    is_weightless = node.kind == "losses" and entry.weight_at(step) == 0 and not node.outputs.picks
    is_due = mode == "eval" or step % entry.every == 0
    return entry.only in (None, mode) and entry.covers(step) and is_due and not is_weightless


def _drop_unneeded(stages: Sequence[Stage], roots: Collection[str]) -> None:
    needed: set[str] = set()
    for stage in reversed(stages):
        kept = []
        for node in reversed(stage.nodes):
            if stage.runs_all or node.kind in roots or needed.intersection(node.outputs.names):
                kept.append(node)
                needed.update(node.inputs.names)
        stage.nodes = kept[::-1]


def _with_lifetimes(stages: list[Stage]) -> list[Stage]:
    needed: frozenset[str] = frozenset()
    for stage in reversed(stages):
        stage.passed_on = needed.intersection(name for node in stage.nodes for name in node.outputs.names)
        for node in reversed(stage.nodes):
            stage.kept.insert(0, needed)
            needed = needed.union(node.inputs.names)
    return stages
