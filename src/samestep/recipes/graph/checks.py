"""What can be known to be wrong with a graph before anything is built."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations

from torch import nn

import samestep
from samestep.kit import suggest
from samestep.recipes.graph.spec import GraphSpec, NodeSpec, PhaseSpec
from samestep.recipes.graph.stages import Stage, evaluation_stages, training_stages

# If a writer's `every` does not divide its reader's, two multiples show it. The rest are a margin for `requires`.
_MULTIPLES_CHECKED = 6


def check_networks(spec: GraphSpec) -> None:
    for name, network in spec.networks.items():
        if name in spec.with_wrapped(network.part.used_networks):
            raise samestep.InputError("it wraps itself, directly or through others.", key=network.part.key)
        if network.entry.frozen and network.entry.after:
            raise samestep.InputError("it is frozen, so it never starts to train.", key=f"{network.part.key}.after")
    if not any(phase.trains for phase in spec.phases):
        raise samestep.InputError("the graph needs a phase with a loss that trains a network.", key="options.phases")
    for phase in spec.phases:
        called = spec.with_wrapped([name for node in phase.nodes for name in node.part.used_networks])
        for name in phase.trains:
            if not set(called) & set(spec.with_wrapped([name])):
                raise samestep.InputError(
                    f"it trains '{name}', but none of its injectors or losses uses that network, and what earlier "
                    "phases computed arrives without gradients. Call the network in this phase.",
                    key=phase.key,
                )


def check_trainable(spec: GraphSpec, networks: Mapping[str, nn.Module]) -> None:
    """A network that should learn and has no optimiser would stay at its random start, unnoticed."""
    settled = [name for name, network in spec.networks.items() if network.entry.frozen]
    for phase in spec.phases:
        settled += phase.trains
        if phase.trains and not any(p.requires_grad for name in phase.trains for p in networks[name].parameters()):
            raise samestep.InputError(f"'{phase.trains[0]}' has no parameter to train.", key=phase.key)
    served = {parameter for name in settled for parameter in networks[name].parameters()}
    for name, network in networks.items():
        if any(parameter.requires_grad and parameter not in served for parameter in network.parameters()):
            raise samestep.InputError(
                "no phase trains this network, so it has no optimiser. Name it under a phase's 'trains', "
                "or give it 'frozen: true'.",
                key=spec.networks[name].part.key,
            )


def check_names(spec: GraphSpec, train: Collection[str], val_sets: Sequence[Collection[str]]) -> None:
    """`train` and `val_sets` hold the names that the data sets give."""
    in_any_val = {name for val in val_sets for name in val}
    _check_defined(spec, {*train, *in_any_val})
    _check_unique(spec, train, in_any_val)
    for step in _steps_to_check(spec):
        _check_stages(training_stages(spec, step, train), train, f"at step {step}")
        for val in val_sets:
            _check_stages(evaluation_stages(spec, step, val), val, f"in an evaluation after step {step}")
    _check_losses_count(spec, train)


def _check_losses_count(spec: GraphSpec, batch: Collection[str]) -> None:
    """Windows that never meet, or a weight of 0, can leave a loss unused and a network at its random start."""
    updates = [stage for step in _steps_to_check(spec) for stage in training_stages(spec, step, batch) if stage.updates]
    for phase in (phase for phase in spec.phases if phase.trains):
        used = {node for stage in updates if stage.phase is phase for node in stage.nodes}
        if not any(node.kind == "losses" and node.entry.weight for node in used):
            raise samestep.InputError(
                f"it would never update '{phase.trains[0]}'. It needs a loss with a weight that is active in training "
                "while the phase is, and after the network's own 'after'.",
                key=phase.key,
            )
        for loss in (node for node in phase.nodes if node.kind == "losses" and node.entry.weight and node not in used):
            if loss.entry.only != "eval":
                text = "it is active at no step at which its phase updates. Check 'after', 'before' and 'every'."
                raise samestep.InputError(text, key=loss.key)
            if not spec.val_losses and not loss.outputs.names:
                text = "the losses are not evaluated, so this would never run. Add 'val_losses: true'."
                raise samestep.InputError(text, key=f"{loss.key}.only")


def _check_defined(spec: GraphSpec, batch: Collection[str]) -> None:
    writers = {name: node for node in spec.nodes() for name in node.outputs.names}
    known = set(batch)

    def check(names: Sequence[str], key: str) -> None:
        for name in names:
            if name not in known:
                late = f"It comes later, from {writers[name].key}." if name in writers else suggest(name, sorted(known))
                raise samestep.InputError(f"nothing has produced '{name}' at this point. {late}", key=key)

    for phase in spec.phases:
        check(phase.entry.requires, f"{phase.key}.requires")
        for node in phase.nodes:
            check(node.inputs.names, node.inputs.key)
            known.update(node.outputs.names)
    for node in (*spec.evaluators, *spec.pictures):
        check(node.inputs.names, node.inputs.key)


def _check_unique(spec: GraphSpec, train: Collection[str], val: Collection[str]) -> None:
    """A name may have several writers that never run together: one in training and one in evaluation, or in turn."""
    writes = [(phase, node, name) for phase in spec.phases for node in phase.nodes for name in node.outputs.names]
    for _, node, name in writes:
        if (name in train and node.entry.only != "eval") or (name in val and node.entry.only != "train"):
            raise samestep.InputError(f"'{name}' is defined twice: the data set gives it too.", key=node.outputs.key)
    for (phase, node, name), (later_phase, later, later_name) in combinations(writes, 2):
        if name == later_name and _overlap((phase, node), (later_phase, later)):
            raise samestep.InputError(f"'{name}' is defined twice: {node.key} gives it too.", key=later.outputs.key)


def _overlap(*writers: tuple[PhaseSpec, NodeSpec]) -> bool:
    windows = [item.entry for writer in writers for item in writer]
    start = max(window.after for window in windows)
    return all(window.covers(start) for window in windows) and {n.entry.only for _, n in writers} != {"train", "eval"}


def _steps_to_check(spec: GraphSpec) -> Iterator[int]:
    """The first few multiples of each `every`, after each step at which something begins or ends."""
    timed = [phase.entry for phase in spec.phases] + [node.entry for phase in spec.phases for node in phase.nodes]
    starts = {0, *(entry.after for entry in timed), *(network.entry.after for network in spec.networks.values())}
    starts.update(entry.before + 1 for entry in timed if entry.before is not None)
    periods = {math.lcm(phase.entry.every, node.entry.every) for phase in spec.phases for node in phase.nodes} | {1}
    steps = {
        start + -start % n + n * multiple for start in starts for n in periods for multiple in range(_MULTIPLES_CHECKED)
    }
    yield from sorted(steps)


def _check_stages(stages: Sequence[Stage], batch: Collection[str], when: str) -> None:
    known = set(batch)
    for node in (node for stage in stages for node in stage.nodes):
        for name in node.inputs.names:
            if name not in known:
                raise samestep.InputError(
                    f"nothing has produced '{name}' {when}, when this runs. Give this and its source the same "
                    "'after', 'before', 'every' and 'only', or list the name under the phase's 'requires'.",
                    key=node.inputs.key,
                )
        known.update(node.outputs.names)
