"""The graph as a task: each of its phases is one of the engine's."""

import functools
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

import samestep
from samestep.recipes.graph import program
from samestep.recipes.graph.cast import Onlookers, make_actor, parts_in
from samestep.recipes.graph.counters import Counters
from samestep.recipes.graph.data import COUNTERS
from samestep.recipes.graph.evaluation import batch_results, summary_of
from samestep.recipes.graph.networks import Networks, in_evaluation_mode
from samestep.recipes.graph.parts import Part
from samestep.recipes.graph.plan import Node, PhasePlan, Plan
from samestep.recipes.graph.running import Actor, Outcome, as_scalars, run_turn
from samestep.recipes.graph.scene import Scene, tell_step

_IN_TRAINING = "train/"
_COUNTERS_HOME = ("dataset", "counters", "data")


class Graph(samestep.Task):
    """Each network is a submodule under its own name. Injectors and losses lie under `parts.PHASE`."""

    def __init__(self, plan: Plan, networks: Networks, actors: Mapping[Node, Actor], counters: bool) -> None:
        super().__init__()
        self._plan = plan
        for name in plan.networks:
            self._modules[name] = networks(name)
        self.parts = nn.Module()
        self._actors = {node.key: actors[node] for phase in plan.phases for node in phase.nodes}
        self._onlookers = Onlookers({node.key: actors[node] for node in (*plan.evaluators, *plan.pictures)})
        for phase in plan.phases:
            for node in phase.nodes:
                _put(self.parts, (phase.name, node.kind, node.name), actors[node].call)
        if counters:
            _put(self.parts, _COUNTERS_HOME, Counters())
        # For each part, its path in the task, and the name under which it logs.
        self._homes: dict[nn.Module, tuple[str, str]] = {
            module: (path, path.split(".")[3 if path.startswith("parts.") else 0])
            for path, module in self.named_modules()
            if isinstance(module, Part)
        }
        # The same networks must be the same module, for their phases to share an optimiser.
        self._trained = {frozenset(phase.trains): self._as_module(phase) for phase in plan.phases}
        # The step at which each parameter begins to train. For one that a wrapper shares, the later holds.
        self._waiting = [
            (f"{name}.{path}", network.entry.after)
            for name, network in sorted(plan.networks.items(), key=lambda item: item[1].entry.after)
            for path, parameter in networks(name).named_parameters()
            if network.entry.after and parameter.requires_grad
        ]
        self._learners: dict[str, dict[nn.Module, None]] = {}
        self.train()

    def _network(self, name: str) -> nn.Module:
        return self.get_submodule(name)

    @property
    def _counters(self) -> nn.Module | None:
        return next((part for part in self._homes if isinstance(part, Counters)), None)

    def _as_module(self, phase: PhasePlan) -> nn.Module:
        networks = [self._network(name) for name in phase.trains]
        if not self._frozen(borrowed=True):
            return networks[0] if len(networks) == 1 else nn.ModuleList(networks)
        # Another job trains a borrowed network, so it is held still here by being left out.
        held = {parameter for network in self._frozen(borrowed=True) for parameter in network.parameters()}
        return nn.ParameterList(
            parameter for parameter in nn.ModuleList(networks).parameters() if parameter not in held
        )

    def _frozen(self, *, borrowed: bool) -> list[nn.Module]:
        networks = self._plan.networks.items()
        return [self._network(name) for name, plan in networks if plan.entry.frozen and plan.is_borrowed == borrowed]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for network in self._frozen(borrowed=False):
            network.eval()
        return self

    def phases(self) -> Iterator[samestep.Phase]:
        for phase in self._plan.phases:
            entry, module = phase.entry, self._trained[frozenset(phase.trains)]
            loss = functools.partial(self._phase_loss, phase)
            yield samestep.Phase(phase.name, module, loss, after=entry.after, before=entry.before, every=entry.every)

    def before_step(self) -> None:
        for path, after in self._waiting:
            self.get_parameter(path).requires_grad = self.step >= after
        tell_step([*self._homes, *self._onlookers.parts], self)
        with self._training_scene().playing() as scene:
            for part in self._homes:
                part.before_step()  # type: ignore[operator]
        self._log_latest(scene)

    def _training_scene(self, learners: Mapping[nn.Module, None] | None = None) -> Scene:
        due = program.pictures_are_due(self._plan, self.step)
        return Scene(self, pictures_due=due, picture_prefix=_IN_TRAINING, learners=learners or ())

    def _log_latest(self, scene: Scene) -> None:
        for name, value in scene.take_values().items():
            self.log_value(name, value)

    def _learners_of(self, phase: PhasePlan) -> dict[nn.Module, None]:
        """The parts that the phase's update reaches at this step, in order."""
        networks = self._plan.networks
        resting = [name for name, plan in networks.items() if plan.entry.frozen or plan.entry.after > self.step]
        key = repr((phase.name, resting))
        if key not in self._learners:
            left_out = set(parts_in(self._network(name) for name in resting))
            modules = [*map(self._network, phase.trains), self.parts._modules[phase.name], self._counters]
            self._learners[key] = {
                part: None for part in parts_in(m for m in modules if m is not None) if part not in left_out
            }
        return self._learners[key]

    @property
    def _device(self) -> torch.device:
        return next(chain(self.parameters(), self.buffers())).device

    def _run(self, turn: program.Turn, state: dict[str, Any], scene: Scene, step: int) -> Outcome:
        if any(node.kind in ("evaluators", "pictures") for node in turn.nodes):
            self._onlookers.follow(self._device)
        actors = self._actors | self._onlookers.actors
        with scene.playing(), in_evaluation_mode(*self._frozen(borrowed=True)):
            return run_turn(turn, state, lambda node: actors[node.key], scene, step, self._device)

    def _phase_loss(self, phase: PhasePlan, batch: dict[str, Any], outputs: dict[str, Any]) -> dict[str, Any]:
        turns = program.training_turns(self._plan, self.step, batch)
        turn = next((turn for turn in turns if turn.phase is phase), program.Turn(phase, []))
        scene = self._training_scene(self._learners_of(phase) if turn.updates else None)
        state = batch | outputs
        with torch.set_grad_enabled(turn.updates):
            outcome = self._run(turn, state, scene, self.step)
        if self._counters is not None and turn is next((turn for turn in turns if turn.updates), None):
            with scene.playing():
                self._counters(batch.get(COUNTERS, ()))
        # Always there, even if empty: the engine then calls the phase off its beat, and the program decides what runs.
        result: dict[str, Any] = {"outputs": {name: state[name] for name in turn.passed_on}}
        if turn.updates and outcome.total is not None:
            result |= as_scalars(outcome.values, outcome.weight) | {"sums": scene.sums, "gather": scene.gather}
            return result | {"loss": outcome.total, "weight": outcome.weight}
        # Weight 0 makes no update. Off the beat there is none anyway, and batch norm is to count what it has seen.
        is_off_beat = self.step % phase.entry.every != 0
        return result | {"loss": torch.zeros((), device=self._device), "weight": None if is_off_beat else 0}

    def evaluate(self, batch: dict[str, Any]) -> dict[str, Any]:
        tell_step([*self._homes, *self._onlookers.parts], self)
        step = max(self.step - 1, 0)  # the last one taken
        scene, state = Scene(self, pictures_due=True), dict(batch)
        turns = program.evaluation_turns(self._plan, step, batch)
        return batch_results(self._plan, [(turn, self._run(turn, state, scene, step)) for turn in turns])

    def summarize(self, totals: dict[str, Any]) -> dict[str, Any]:
        return summary_of(self._plan, totals, self._onlookers.actors, Scene(self, pictures_due=True))


class GraphWithUpdates(Graph):
    """Apart, because a task with `after_update` makes the host wait for the device in every phase."""

    def after_update(self, phase: str, sums: dict[str, Tensor], gather: dict[str, Any]) -> None:
        with self._training_scene().playing() as scene, torch.no_grad():
            for part in self._learners_of(next(plan for plan in self._plan.phases if plan.name == phase)):
                start = f"{self._homes[part][0]}:"
                own = ({k.removeprefix(start): v for k, v in d.items() if k.startswith(start)} for d in (sums, gather))
                part.after_update(*own)  # type: ignore[operator]
        self._log_latest(scene)


def make_graph(plan: Plan, networks: Networks, *, counters: bool) -> Graph:
    for name, network in plan.networks.items():
        if name in ("parts", "training") or name.startswith("_") or hasattr(Graph, name):
            raise samestep.InputError("the task uses this name itself. Choose another.", key=network.blueprint.key)
        networks(name)
    actors = {node: make_actor(node, networks) for node in plan.nodes()}
    parts = parts_in([*networks.built.values(), *(actor.call for actor in actors.values())])
    has_updates = counters or any(type(part).after_update is not Part.after_update for part in parts)
    return (GraphWithUpdates if has_updates else Graph)(plan, networks, actors, counters)


def _put(holder: nn.Module, path: tuple[str, ...], module: Any) -> None:
    """Past `add_module`, which refuses such natural names as `train` and `type`."""
    for name in path[:-1]:
        holder = holder._modules.setdefault(name, nn.Module())  # type: ignore[assignment]
    holder._modules[path[-1]] = module
