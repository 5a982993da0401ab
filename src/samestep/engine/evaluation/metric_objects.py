"""torchmetrics objects in an evaluation.

Their own synchronisation sums by process, and fails where one had no batch. So their state is taken after each
batch, joined as any other total, and put back at the end. Where a state does not say how it is joined, which is
torchmetrics' default, the metric's inputs are kept instead, and it is given them all at the end, as in a plain loop.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from samestep.data.batches import on_cpu, to_device
from samestep.errors import InputError

_PAIRWISE: dict[str, Any] = {"dim_zero_sum": torch.add, "dim_zero_max": torch.maximum, "dim_zero_min": torch.minimum}


def is_metric(value: Any) -> bool:
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(value, library.Metric | library.MetricCollection)


@dataclass
class StateTotal:
    """One state of one metric, from several batches."""

    reduction: str
    pieces: list[Any]

    def join(self, later: "StateTotal") -> "StateTotal":
        if self.reduction in _PAIRWISE and isinstance(self.pieces[0], Tensor):
            return StateTotal(self.reduction, [_PAIRWISE[self.reduction](self.pieces[0], later.pieces[0])])
        return StateTotal(self.reduction, self.pieces + later.pieces)


@dataclass
class MetricResult:
    """Stands for a metric that `evaluate` returned, until its state is complete."""

    path: str

    def join(self, later: "MetricResult") -> "MetricResult":
        return self


class MetricObjects:
    def __init__(self, task: nn.Module) -> None:
        self._task = task
        self._paths = {id(module): path for path, module in task.named_modules() if is_metric(module)}
        modules = {path: task.get_submodule(path) for path in self._paths.values()}
        self._stateful: dict[str, Any] = {path: m for path, m in modules.items() if hasattr(m, "_reductions")}
        self._collections: list[Any] = [module for module in modules.values() if not hasattr(module, "_reductions")]

    def refer_to(self, name: str, metric: Any) -> MetricResult:
        if id(metric) not in self._paths:
            raise InputError(f"The metric '{name}' must be an attribute of the task, created in its __init__.")
        return MetricResult(self._paths[id(metric)])

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        # A collection's members would share their states once it had seen that they are equal, on some ranks only.
        for collection in self._collections:
            collection._enable_compute_groups = collection._groups_checked = False
        for metric in self._stateful.values():
            metric.sync_on_compute = metric._to_sync = metric.dist_sync_on_step = False
            metric.reset()
        self._inputs = {path: _Inputs(metric) for path, metric in self._stateful.items() if not _can_be_joined(metric)}
        try:
            yield
        finally:
            self._stop_recording()
            for metric in self._stateful.values():
                metric.reset()

    def take_states(self) -> dict[str, StateTotal]:
        states = {}
        for path, metric in self._stateful.items():
            if path in self._inputs:
                states[path] = StateTotal("", self._inputs[path].take())
                continue
            for name, reduction in metric._reductions.items() if metric.update_called else ():
                states[f"{path}/{name}"] = StateTotal(
                    getattr(reduction, "__name__", ""), [on_cpu(getattr(metric, name))]
                )
        for metric in self._stateful.values():
            metric.reset()
        return states

    def _stop_recording(self) -> None:
        while self._inputs:
            self._inputs.popitem()[1].stop()

    def put_states(self, states: Mapping[str, StateTotal]) -> None:
        self._stop_recording()
        for path, metric in self._stateful.items():
            for args, kwargs in to_device(states[path].pieces, metric.device) if path in states else ():
                metric.update(*args, **kwargs)
            for name, reduction in metric._reductions.items():
                if (state := states.get(f"{path}/{name}")) is not None:
                    setattr(metric, name, to_device(_reduce(state, reduction), metric.device))
                    metric._update_count = 1
        for metric in self._stateful.values():
            if not metric._reductions:  # a wrapper around others
                metric._update_count = 1

    def compute(self, name: str, result: MetricResult) -> dict[str, Any]:
        value = self._task.get_submodule(result.path).compute()  # type: ignore[operator]
        if not isinstance(value, Mapping):
            return {name: value}
        return {f"{name}/{key}" if name else key: item for key, item in value.items()}

    def directions(self, name: str, result: MetricResult) -> dict[str, bool]:
        """By the names of `compute`: whether higher is better, where the metric declares it."""
        metric: Any = self._task.get_submodule(result.path)
        members = {name: metric}
        if not hasattr(metric, "_reductions"):  # a collection
            members = {f"{name}/{key}" if name else key: member for key, member in metric.items()}
        return {key: m.higher_is_better for key, m in members.items() if isinstance(m.higher_is_better, bool)}


def _can_be_joined(metric: Any) -> bool:
    """Whether the states of single batches add up to what updating one state gives."""

    def is_joined(reduction: Any, default: Any) -> bool:
        name = getattr(reduction, "__name__", None)
        if not isinstance(default, Tensor):
            return name in (None, "dim_zero_cat")
        return name in ("dim_zero_max", "dim_zero_min") or (name == "dim_zero_sum" and not default.any())

    return all(is_joined(reduction, metric._defaults[name]) for name, reduction in metric._reductions.items())


class _Inputs:
    """Notes what a metric is given. Calling one may call its `update` twice, and counts once."""

    def __init__(self, metric: Any) -> None:
        self._metric, self._update, self._is_inside = metric, metric.update, False
        self._calls: list[Any] = []
        metric.update, metric.forward = (functools.partial(self._note, f) for f in (metric.update, metric.forward))

    def _note(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_inside:
            self._calls.append(on_cpu((args, kwargs)))
        was_inside, self._is_inside = self._is_inside, True
        try:
            return method(*args, **kwargs)
        finally:
            self._is_inside = was_inside

    def take(self) -> list[Any]:
        calls, self._calls = self._calls, []
        return calls

    def stop(self) -> None:
        self._metric.update = self._update
        del self._metric.forward


def _reduce(state: StateTotal, reduction: Any) -> Any:
    """As torchmetrics joins the states of several processes."""
    if not isinstance(state.pieces[0], Tensor):
        return [item for piece in state.pieces for item in piece]
    if state.reduction == "dim_zero_cat":
        return reduction(state.pieces)
    stacked = torch.stack(state.pieces)
    return stacked if reduction is None else reduction(stacked)
