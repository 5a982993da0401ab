"""The graph as a task: each of its phases is one of the engine's."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

import samestep
from samestep.kit import evaluation_mode
from samestep.recipes.graph.context import RunContext, set_step
from samestep.recipes.graph.counters import Counters
from samestep.recipes.graph.data import COUNTERS
from samestep.recipes.graph.evaluation import batch_results, summary_of
from samestep.recipes.graph.lengths import with_host_lengths
from samestep.recipes.graph.networks import Networks
from samestep.recipes.graph.nodes import Evaluators, build_node, parts_in
from samestep.recipes.graph.parts import Part
from samestep.recipes.graph.running import Node, StageResult, as_scalars, run_stage
from samestep.recipes.graph.spec import GraphSpec, NodeSpec, PhaseSpec
from samestep.recipes.graph.stages import Stage, evaluation_stages, pictures_are_due, training_stages

_IN_TRAINING = "train/"
_COUNTERS_PATH = ("dataset", "counters", "data")


class Graph(samestep.Task):
    """Each network is a submodule under its own name. Injectors and losses lie under `parts.PHASE`."""

    def __init__(self, spec: GraphSpec, networks: Networks, nodes: Mapping[NodeSpec, Node], counters: bool) -> None:
        super().__init__()
        self._spec = spec
        for name in spec.networks:
            self._modules[name] = networks(name)
        self.parts = nn.Module()
        self._nodes = {node.key: nodes[node] for phase in spec.phases for node in phase.nodes}
        self._evaluators = Evaluators({node.key: nodes[node] for node in (*spec.evaluators, *spec.pictures)})
        for phase in spec.phases:
            for node in phase.nodes:
                _register(self.parts, (phase.name, node.kind, node.name), nodes[node].call)
        if counters:
            _register(self.parts, _COUNTERS_PATH, Counters())
        # For each part, its path in the task, and the name under which it logs.
        self._part_names: dict[Part, tuple[str, str]] = {
            module: (path, path.split(".")[3 if path.startswith("parts.") else 0])
            for path, module in self.named_modules()
            if isinstance(module, Part)
        }
        # The same networks must be the same module, for their phases to share an optimiser.
        self._trained = {frozenset(phase.trains): self._as_module(phase) for phase in spec.phases}
        # The step at which each parameter begins to train. One that is in two networks waits for the later.
        self._start_steps = [
            (f"{name}.{path}", network.entry.after)
            for name, network in sorted(spec.networks.items(), key=lambda item: item[1].entry.after)
            for path, parameter in networks(name).named_parameters()
            if network.entry.after and parameter.requires_grad
        ]
        self._updated: dict[str, dict[Part, None]] = {}
        # The hook is set only where it is needed, and in the form that spares the host a wait if all parts allow it.
        if updating := [part for part in self._part_names if part._has_update]:
            all_mask = all(part._masks_update for part in updating)
            self.after_update = self._update_parts_if if all_mask else self._update_parts  # type: ignore[method-assign]
        self.train()

    def _network(self, name: str) -> nn.Module:
        return self.get_submodule(name)

    @property
    def _counters(self) -> nn.Module | None:
        return next((part for part in self._part_names if isinstance(part, Counters)), None)

    def _as_module(self, phase: PhaseSpec) -> nn.Module:
        networks = [self._network(name) for name in phase.trains]
        if not self._frozen(shared=True):
            return networks[0] if len(networks) == 1 else nn.ModuleList(networks)
        # Another job trains a shared network, so it cannot be frozen. It is left out of the optimiser instead.
        held = {parameter for network in self._frozen(shared=True) for parameter in network.parameters()}
        return nn.ParameterList(
            parameter for parameter in nn.ModuleList(networks).parameters() if parameter not in held
        )

    def _frozen(self, *, shared: bool) -> list[nn.Module]:
        networks = self._spec.networks.items()
        return [self._network(name) for name, spec in networks if spec.entry.frozen and spec.is_shared == shared]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for network in self._frozen(shared=False):
            network.eval()
        return self

    def phases(self) -> Iterator[samestep.Phase]:
        for phase in self._spec.phases:
            entry, module = phase.entry, self._trained[frozenset(phase.trains)]
            loss = functools.partial(self._phase_loss, phase)
            yield samestep.Phase(phase.name, module, loss, after=entry.after, before=entry.before, every=entry.every)

    def before_step(self) -> None:
        for path, after in self._start_steps:
            self.get_parameter(path).requires_grad = self.step >= after
        set_step([*self._part_names, *self._evaluators.parts], self)
        with self._training_context().activate() as context:
            for part in self._part_names:
                part.before_step()
        self._log_latest(context)

    def _training_context(self, updated: Mapping[Part, None] | None = None) -> RunContext:
        due = pictures_are_due(self._spec, self.step)
        return RunContext(self, pictures_due=due, picture_prefix=_IN_TRAINING, updated=updated or ())

    def _log_latest(self, context: RunContext) -> None:
        for name, value in context.take_values().items():
            self.log_value(name, value)

    def _parts_updated_by(self, phase: PhaseSpec) -> dict[Part, None]:
        """The parts that the phase's update reaches at this step, in order."""
        networks = self._spec.networks
        idle = [name for name, spec in networks.items() if spec.entry.frozen or spec.entry.after > self.step]
        key = repr((phase.name, idle))
        if key not in self._updated:
            left_out = set(parts_in(self._network(name) for name in idle))
            modules = [*map(self._network, phase.trains), self.parts._modules[phase.name], self._counters]
            self._updated[key] = {
                part: None for part in parts_in(m for m in modules if m is not None) if part not in left_out
            }
        return self._updated[key]

    @property
    def _device(self) -> torch.device:
        return next(chain(self.parameters(), self.buffers())).device

    def _run(self, stage: Stage, state: dict[str, Any], context: RunContext, step: int) -> StageResult:
        if any(node.kind in ("evaluators", "pictures") for node in stage.nodes):
            self._evaluators.move_to(self._device)
        nodes = self._nodes | self._evaluators.nodes
        with context.activate(), contextlib.ExitStack() as modes:
            for network in self._frozen(shared=True):
                modes.enter_context(evaluation_mode(network))
            return run_stage(stage, state, nodes, context, step, self._device)

    def _phase_loss(self, phase: PhaseSpec, batch: dict[str, Any], outputs: dict[str, Any]) -> dict[str, Any]:
        stages = training_stages(self._spec, self.step, batch)
        stage = next((stage for stage in stages if stage.phase is phase), Stage(phase, []))
        context = self._training_context(self._parts_updated_by(phase) if stage.updates else None)
        state = with_host_lengths(batch) | outputs
        with torch.set_grad_enabled(stage.updates):
            outcome = self._run(stage, state, context, self.step)
        if self._counters is not None and stage is next((stage for stage in stages if stage.updates), None):
            with context.activate():
                self._counters(batch.get(COUNTERS, ()))
        # Given `outputs`, even empty, the engine calls the phase between its updates too. The stage says what runs.
        result: dict[str, Any] = {"outputs": {name: state[name] for name in stage.passed_on}}
        if stage.updates and outcome.total is not None:
            result |= as_scalars(outcome.values, outcome.weight) | {"sums": context.sums, "gather": context.gather}
            return result | {"loss": outcome.total, "weight": outcome.weight}
        # Weight 0 skips the update. Between updates it would only discard batch norm's new statistics.
        is_between_updates = self.step % phase.entry.every != 0
        return result | {"loss": torch.zeros((), device=self._device), "weight": None if is_between_updates else 0}

    def evaluate(self, batch: dict[str, Any]) -> dict[str, Any]:
        set_step([*self._part_names, *self._evaluators.parts], self)
        step = max(self.step - 1, 0)  # the last one taken
        context, state = RunContext(self, pictures_due=True), dict(batch)
        stages = evaluation_stages(self._spec, step, batch)
        return batch_results(self._spec, [(stage, self._run(stage, state, context, step)) for stage in stages])

    def summarize(self, totals: dict[str, Any]) -> dict[str, Any]:
        return summary_of(self._spec, totals, self._evaluators.nodes, RunContext(self, pictures_due=True))

    def _update_parts(self, phase: str, sums: dict[str, Tensor], gather: dict[str, Any]) -> None:
        self._update_parts_if(phase, sums, gather)

    def _update_parts_if(
        self, phase: str, sums: dict[str, Tensor], gather: dict[str, Any], applied: Tensor | None = None
    ) -> None:
        with self._training_context().activate() as context, torch.no_grad():
            for part in self._parts_updated_by(next(other for other in self._spec.phases if other.name == phase)):
                start = f"{self._part_names[part][0]}:"
                own = [{k.removeprefix(start): v for k, v in d.items() if k.startswith(start)} for d in (sums, gather)]
                if applied is None:
                    part.after_update(*own)
                elif part._has_update:
                    part._after_update_if(applied, *own)
        self._log_latest(context)


def make_graph(spec: GraphSpec, networks: Networks, kind: Callable[..., Graph] = Graph, *, counters: bool) -> Graph:
    for name, network in spec.networks.items():
        if name in ("parts", "training") or name.startswith("_") or hasattr(Graph, name):
            raise samestep.InputError("the task uses this name itself. Choose another.", key=network.part.key)
        networks(name)
    nodes = {node: build_node(node, networks) for node in spec.nodes()}
    return kind(spec, networks, nodes, counters)


def _register(holder: nn.Module, path: tuple[str, ...], module: Any) -> None:
    """Not by `add_module`, which refuses such natural names as `train` and `type`."""
    for name in path[:-1]:
        holder = holder._modules.setdefault(name, nn.Module())  # type: ignore[assignment]
    holder._modules[path[-1]] = module
