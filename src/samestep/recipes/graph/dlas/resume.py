"""Where a run begins: at `start_step`, or from a `.state` file and the weights that belong to it."""

import functools
import logging
from pathlib import Path
from typing import Any

import torch
from torch import nn

import samestep
from samestep.kit import ImportedState, match_weights, read_torch_file
from samestep.recipes.common.checkpoints import last_rate, load_exactly, optimizer_entries
from samestep.recipes.graph.audio.music_quantizer import MusicQuantizer
from samestep.recipes.graph.byol.network import Byol
from samestep.recipes.graph.checking import checked_model
from samestep.recipes.graph.dlas.optimizers import biases_and_norms, width_multiple
from samestep.recipes.graph.dlas.settings import Script
from samestep.recipes.graph.dlas.task import ScriptGraph, ScriptGraphWithHooks
from samestep.recipes.graph.networks import Networks, imported
from samestep.recipes.graph.parts import Network
from samestep.recipes.graph.spec import GraphSpec
from samestep.recipes.graph.task import Graph, make_graph

logger = logging.getLogger(__name__)


def script_graph(given: Any, spec: GraphSpec, networks: Networks, *, counters: bool) -> tuple[Graph, "Start"]:
    script = checked_model(Script, given, "options.dlas")
    kind = functools.partial(ScriptGraphWithHooks if script.hooks else ScriptGraph, script=script)
    graph = make_graph(spec, networks, kind, counters=counters)
    assert isinstance(graph, ScriptGraph)
    return graph, Start(script, spec, graph)


class Start:
    def __init__(self, script: Script, spec: GraphSpec, task: ScriptGraph) -> None:
        self._script, self._start, self._task = script, script.start, task
        self._trains = {phase.name: phase.trains[0] for phase in spec.phases if phase.trains}
        self._wanted = [name for name, network in spec.networks.items() if name in self._trains.values()]
        self._optional = [name for name in spec.networks if name not in self._wanted]
        self._file = script.start.state_file or Path()
        self._their_keys: dict[str, list[str]] = {}
        self._average: dict[str, Any] = {}
        self._rates: dict[str, float] = {}

    @functools.cached_property
    def _state(self) -> dict[str, Any]:
        state = read_torch_file(self._file)
        if not isinstance(state.get("iter"), int) or not isinstance(state.get("optimizers"), list):
            raise samestep.InputError(
                f"{self._file} is no training state of DL-Art-School: it lacks 'iter' or 'optimizers'."
            )
        return state

    def _weights_file(self, name: str) -> Path:
        folders = filter(None, (self._file.parent.parent / "models", self._start.models_dir))
        files = [folder / f"{self._state['iter']}_{name}.pth" for folder in folders]
        return next(filter(Path.is_file, files), files[0])

    def replaces(self, name: str) -> bool:
        """Whether the state has this network's weights, so that its pretrained file is not needed."""
        return self._start.state_file is not None and name in self._wanted

    def load_weights(self) -> None:
        for name in (*self._optional, *self._wanted) if self._start.state_file else ():
            file = self._weights_file(name)
            if name in self._wanted or file.is_file():  # the script saves no frozen network
                self._load_network(name, file)
        self._task.note_loaded()

    def _load_network(self, name: str, file: Path) -> None:
        network = self._task.get_submodule(name)
        self._their_keys[name] = list(weights := samestep.load_weights(file))
        load_exactly(network, imported(network, weights), file)
        if isinstance(network, Byol):  # the script moves the target before an iteration, and not after it
            with torch.no_grad():
                network.after_update({}, {})
        assumption = network.assumption if isinstance(network, Network) else ""
        logger.info("%s", f"Loaded '{name}' from {file}. {assumption}".strip())
        if (twin := file.with_stem(f"{file.stem}_ema")).is_file():
            match = match_weights(network, imported(network, samestep.load_weights(twin)))
            if not match.is_exact:
                raise samestep.InputError(f"{twin} does not fit the network.{match.leftovers()}")
            # The script never moves the average's buffers, so those of the live network are taken.
            paths = self._paths(name)
            self._average |= {path: value for key, value in match.loaded.items() for path in paths.get(key, ())}

    def _paths(self, name: str) -> dict[str, list[str]]:
        """For each of a network's parameters, its names in the task. That of a wrapped network has several."""
        paths: dict[nn.Parameter, list[str]] = {}
        for path, parameter in self._task.named_parameters(remove_duplicate=False):
            paths.setdefault(parameter, []).append(path)
        return {key: paths[p] for key, p in self._task.get_submodule(name).named_parameters(remove_duplicate=False)}

    def state(self, steps_per_epoch: int) -> ImportedState | None:
        start, optimizers = self._start, {}
        step, samples = start.step, start.samples
        if start.state_file is not None:
            step, samples = self._state["iter"] + 1, self._state.get("total_data_processed")
            optimizers = {} if start.reset_optimizers else self._optimizers()
            del self._state
        if start.forced_step is not None:
            step, samples, self._rates = start.forced_step, start.forced_samples, {}
        average, self._average = self._average, {}
        is_plain = not (step or samples or start.state_file)
        return None if is_plain else ImportedState(step, samples, optimizers, average, self._rates)

    def _optimizers(self) -> dict[str, dict[str, dict[str, Any]]]:
        kinds, stored = self._start.optimizers, list(self._state["optimizers"])
        entries: dict[str, dict[str, dict[str, Any]]] = {}
        counts = {phase: 2 if kind in ("lamb", "adamw_zero") else 1 for phase, kind in kinds.items()}
        if len(stored) != sum(counts.values()):
            raise samestep.InputError(
                f"{self._file} holds {len(stored)} optimiser(s), and the steps of the option file have "
                f"{sum(counts.values())}. Use the file that it was trained with, or set path.optimizer_reset."
            )
        for phase, kind in kinds.items():
            states = [stored.pop(0) for _ in range(counts[phase])]
            if (name := self._trains.get(phase)) is not None:
                groups = self._groups(phase, name, kind)
                parts = [groups] if len(states) == 1 else [[names] for names in reversed(groups)]
                convert, entries[phase] = functools.partial(self._converted, name), {}
                for state, names in zip(states, parts, strict=True):
                    entries[phase] |= optimizer_entries(state, names, convert, self._task, self._file)
                self._rates |= last_rate(phase, states[-1]) if kind != "mu_adamw" else {}
        return entries

    def _converted(self, name: str, key: str, tensors: dict[str, Any]) -> dict[str, Any]:
        own, paths = imported(self._task.get_submodule(name), tensors), self._paths(name)
        return {paths.get(ours, [ours])[0]: value for ours, value in own.items()}

    def _groups(self, phase: str, name: str, kind: str) -> list[list[str]]:
        """The script's names for the parameters of each of its groups, in its order."""
        network = self._task.get_submodule(name)
        if kind in ("sgd", "lars"):
            held_back = {self._task.get_parameter(path) for path in self._task.held_back}
            theirs = _exported(network, dict(network.named_parameters()))
            tags = list(entry.groups) if (entry := self._script.optimizers.get(phase)) else []
            groups: dict[str, list[str]] = {tag: [] for tag in ("", *tags)}
            for key in self._their_keys[name]:
                if key in theirs and (theirs[key].requires_grad or theirs[key] in held_back):
                    groups.get(getattr(theirs[key], "PARAM_GROUP", ""), groups[""]).append(key)
            return list(groups.values())
        # It sorts every module's parameters by name, so a tied one stands where its first name does.
        named = [
            (f"{path}.{key}".lstrip("."), p) for path, m in network.named_modules() for key, p in m.named_parameters()
        ]
        first_names = {parameter: key for key, parameter in sorted(named, key=lambda pair: pair[0], reverse=True)}
        theirs = _exported(network, {key: parameter for parameter, key in first_names.items()})
        spared = biases_and_norms(network, embeddings=True)
        undecayed = {key for key, parameter in theirs.items() if parameter in spared or key.endswith(".bias")}
        halves = [sorted(theirs.keys() - undecayed), sorted(undecayed)]
        if kind != "mu_adamw":
            return halves
        split = []
        for half in halves:  # μP gives each width multiple a group, and then the rest one
            by_width: dict[float | None, list[str]] = {}
            for key in half:
                by_width.setdefault(width_multiple(key, theirs[key]), []).append(key)
            rest = by_width.pop(None, [])
            split += [*by_width.values(), rest]
        return split


def _exported(network: nn.Module, parameters: dict[str, nn.Parameter]) -> dict[str, nn.Parameter]:
    """The script's names, each with the parameter that it stems from. Most networks have those names here too."""
    if not isinstance(network, MusicQuantizer | Byol):
        return parameters
    return {theirs: p for key, p in parameters.items() for theirs in network.export_weights({key: p}, "dlas")}
