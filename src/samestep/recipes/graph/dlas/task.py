"""The graph with the script's optimisers and schedules, and the hooks that it calls on a user's network."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import samestep
from samestep.kit import is_scalar, suggest
from samestep.recipes.graph.dlas import optimizers
from samestep.recipes.graph.dlas.schedules import share_of_rate
from samestep.recipes.graph.dlas.settings import Script
from samestep.recipes.graph.networks import Networks
from samestep.recipes.graph.nodes import unregister
from samestep.recipes.graph.parts import Part
from samestep.recipes.graph.running import Node
from samestep.recipes.graph.spec import GraphSpec, NodeSpec
from samestep.recipes.graph.stages import pictures_are_due
from samestep.recipes.graph.task import Graph

_KEY = "options.dlas"


class ScriptGraph(Graph):
    def __init__(
        self, spec: GraphSpec, networks: Networks, nodes: Mapping[NodeSpec, Node], counters: bool, script: Script
    ) -> None:
        super().__init__(spec, networks, nodes, counters)
        self._script = script
        self.held_back: set[str] = set()
        """The parameters that only `DO_NOT_TRAIN` freezes. The script's SGD lists those too."""
        phases = [phase.name for phase in spec.phases if phase.trains]
        for name in {*script.optimizers, *script.schedules}.difference(phases):
            raise samestep.InputError(f"no phase '{name}' trains a network. {suggest(name, phases)}", key=_KEY)
        start = script.start
        for part in self._part_names:
            part._first_step = None if start.state_file else start.forced_step or start.step

    def phases(self) -> Iterator[samestep.Phase]:
        for phase in super().phases():
            schedule = self._script.schedules.get(phase.name)
            yield replace(
                phase,
                optimizer=self._factory(phase.name),
                schedule=functools.partial(share_of_rate, schedule) if schedule else None,
            )

    def _factory(self, phase: str) -> Callable[[nn.Module], torch.optim.Optimizer] | None:
        return functools.partial(self._make_optimizer, phase) if phase in self._script.optimizers else None

    def _make_optimizer(self, phase: str, network: nn.Module) -> torch.optim.Optimizer:
        entry, schedule = self._script.optimizers[phase], self._script.schedules.get(phase)
        optimizer = optimizers.make_optimizer(entry, network)

        def prepare(*_: object) -> None:
            self._before_update(phase)
            if entry.clip_norm is not None:
                nn.utils.clip_grad_norm_(network.parameters(), entry.clip_norm)

        optimizer.register_step_pre_hook(prepare)
        if schedule is not None and (schedule.group_starts or len({g["lr"] for g in optimizer.param_groups}) > 1):
            optimizers.correct_group_rates(optimizer, schedule, lambda: self.step)
        if self._script.state_on_cpu:
            optimizers.keep_state_on_cpu(optimizer)
        return optimizer

    def note_loaded(self) -> None:
        """A new run's networks have been filled from their files."""

    def _before_update(self, phase: str) -> None:
        """The gradients are summed and unscaled, and not yet clipped."""


class ScriptGraphWithHooks(ScriptGraph):
    """Every process calls the hooks alike, so what they change stays the same everywhere."""

    def __init__(
        self, spec: GraphSpec, networks: Networks, nodes: Mapping[NodeSpec, Node], counters: bool, script: Script
    ) -> None:
        super().__init__(spec, networks, nodes, counters, script)
        self._is_prepared = self._has_noted_loading = False
        self._refuse_hooks()
        if any(map(self._hooks, ("after_step", "get_debug_values", "visual_dbg"))):
            self.after_update = self._update_parts_and_call_hooks  # type: ignore[method-assign]
        for name in script.hooks:
            for path, parameter in self._network(name).named_parameters():
                if hasattr(parameter, "DO_NOT_TRAIN"):
                    self.held_back |= {f"{name}.{path}"} if parameter.requires_grad else set()
                    parameter.requires_grad = False
                elif parameter.requires_grad and (step := getattr(parameter, "DO_NOT_TRAIN_UNTIL", 0)):
                    self._start_steps.append((f"{name}.{path}", max(step, spec.networks[name].entry.after)))

    def _hooks(self, method: str) -> list[tuple[str, Callable[..., Any]]]:
        """A `Part` has a `before_step` of samestep's."""
        networks = {name: self._network(name) for name in self._script.hooks}
        return [
            (name, hook)
            for name, network in networks.items()
            if callable(hook := getattr(network, method, None))
            and not (isinstance(network, Part) and hasattr(Part, method))
        ]

    def _refuse_hooks(self) -> None:
        refused = {
            "after_backward": "each process would see only its own micro-batches' gradients, so the result would "
            "depend on their number. Move it to before_step(step), which sees their sum."
        }
        if any(phase.trains and phase.name not in self._script.optimizers for phase in self._spec.phases):
            why = "it needs whole gradients, which lamb, adamw_zero and an optimiser from --set do not show it."
            refused |= dict.fromkeys(("before_step", "get_grad_norm_parameter_groups"), why)
        if "://" in self._script.run_folder:
            refused["visual_dbg"] = "it needs a folder, and the run is in remote storage. Use checkpoint.mirror."
        for method, why in refused.items():
            for name, _ in self._hooks(method):
                raise samestep.InputError(f"its hook {method} cannot be called: {why}", key=f"options.networks.{name}")

    def _loaded_networks(self) -> list[str]:
        has_state = self._script.start.state_file is not None
        return [
            name for name, _ in self._hooks("network_loaded") if has_state or self._spec.networks[name].entry.weights
        ]

    def note_loaded(self) -> None:
        self._has_noted_loading = True
        for name in self._loaded_networks():
            self._network(name).network_loaded()  # type: ignore[operator]

    def _prepare(self) -> None:
        """Once in each process."""
        if self._is_prepared:
            return
        self._is_prepared = True
        # On a resume, network_loaded may set attributes again. What it does to the weights is in the checkpoint.
        for task in () if self._has_noted_loading else filter(None, (self, self.ema)):
            for network in map(task.get_submodule, self._loaded_networks()):
                weights = copy.deepcopy(network.state_dict())
                with torch.random.fork_rng(devices=()):
                    network.network_loaded()  # type: ignore[operator]
                network.load_state_dict(weights)
        if self.ema is not None:
            for name, hook in self._hooks("provide_ema"):
                hook(average := self.ema.get_submodule(name))
                unregister(self._network(name), set(average.modules()))  # or it would be saved and trained

    def before_step(self) -> None:
        self._prepare()
        super().before_step()
        for _, hook in self._hooks("update_for_step"):
            hook(self.step, self._script.run_folder)

    def evaluate(self, batch: dict[str, Any]) -> dict[str, Any]:
        self._prepare()
        return super().evaluate(batch)

    @property
    def _is_logged(self) -> bool:
        return (self.step + 1) % self._script.log_every == 0 or self.step + 1 == self.total_steps

    def _before_update(self, phase: str) -> None:
        for _, hook in self._hooks("before_step"):
            hook(self.step)
        trained = next(other.trains for other in self._spec.phases if other.name == phase)
        for name, hook in self._hooks("get_grad_norm_parameter_groups") if self._is_logged else ():
            for group, parameters in hook().items() if name in trained else ():
                gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
                self.log_value(f"{name}_{group}", nn.utils.get_total_norm(gradients))

    def _update_parts_and_call_hooks(self, phase: str, sums: dict[str, Tensor], gather: dict[str, Any]) -> None:
        self._update_parts(phase, sums, gather)
        for _, hook in self._hooks("after_step"):
            hook(self.step)
        due = [p for p in self._spec.phases if p.trains and p.entry.covers(self.step) and not self.step % p.entry.every]
        if phase != due[-1].name:
            return
        with torch.random.fork_rng(devices=()):  # only some steps and ranks call these
            for name, hook in self._hooks("get_debug_values") if self._is_logged else ():
                self._log_values(hook(self.step, name))
            if pictures_are_due(self._spec, self.step) and not (dist.is_initialized() and dist.get_rank()):
                for name, hook in self._hooks("visual_dbg"):
                    (folder := Path(self._script.run_folder, "visual_dbg", name)).mkdir(parents=True, exist_ok=True)
                    hook(self.step, str(folder))

    def _log_values(self, values: Mapping[str, Any], prefix: str = "") -> None:
        for key, value in values.items():
            if isinstance(value, Mapping):
                self._log_values(value, f"{prefix}{key}/")
            elif "histogram" in key or not is_scalar(value):
                self.log_histogram(prefix + key, torch.as_tensor(value))
            else:
                self.log_value(prefix + key, value)
