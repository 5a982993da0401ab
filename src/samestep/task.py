"""What a user writes: a task and its phases."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samestep.errors import InputError, SampleError
from samestep.results import LossResult, Mean, SumOfLosses


@dataclass(frozen=True, eq=False)
class Phase:
    """One update in each step: `module` alone is trained on `loss`.

    It runs at the steps where `after <= step <= before` and `step % every == 0`, counting from 0.
    A `loss` with a second parameter is given the outputs of the step's earlier phases.

    With `encode`, that function is given each micro-batch, and those outputs. What it returns is joined over the whole
    batch, and given to `loss`.
    """

    name: str
    module: nn.Module
    loss: Callable[..., Any]
    _: KW_ONLY
    after: int = 0
    before: int | None = None
    every: int = 1
    optimizer: Callable[[nn.Module], Any] | None = None
    """As a `Job`'s, for this phase alone."""
    schedule: Callable[[int, int], float] | None = None
    """The same."""
    encode: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name or "." in self.name or "/" in self.name:
            raise InputError(f"A phase's name must be text without '.' or '/', not {self.name!r}.")
        if not isinstance(self.module, nn.Module) or not callable(self.loss):
            raise InputError(f"Phase '{self.name}' needs a torch.nn.Module and a function: Phase(name, module, loss).")
        if self.every < 1 or self.after < 0 or (self.before is not None and self.before < self.after):
            raise InputError(f"Phase '{self.name}' would never run: it needs every >= 1 and 0 <= after <= before.")
        check_functions(self, f"Phase '{self.name}'")
        if self.encode is not None and (not callable(self.encode) or _takes_outputs(self.loss)):
            raise InputError(f"Phase '{self.name}' needs the functions encode(batch) and loss(encoded).")

    @cached_property
    def _takes_outputs(self) -> bool:
        return _takes_outputs(self.loss if self.encode is None else self.encode)


def _takes_outputs(function: Callable[..., Any]) -> bool:
    parameters = list(inspect.signature(function).parameters.values())
    if len(parameters) < 2 or parameters[1].kind != inspect.Parameter.POSITIONAL_OR_KEYWORD:
        return False
    return parameters[1].name == "outputs" or parameters[1].default is inspect.Parameter.empty


def check_functions(owner: object, title: str) -> None:
    examples = {
        "optimizer": "lambda module: torch.optim.AdamW(module.parameters())",
        "schedule": "lambda step, total_steps: 1 - step / total_steps",
        "fill": "lambda module: ...",
    }
    for name, example in examples.items():
        if (given := getattr(owner, name, None)) is not None and (not callable(given) or isinstance(given, type)):
            found = f"the class {given.__name__}" if isinstance(given, type) else f"a {type(given).__name__}"
            raise InputError(f"{title} takes a function as its {name}, such as `{example}`, not {found}.")


def is_active(phase: Phase, step: int) -> bool:
    return phase.after <= step and (phase.before is None or step <= phase.before)


def loss_arguments(phase: Phase, batch: Any, outputs: dict[str, Any]) -> tuple[Any, ...]:
    return (batch, dict(outputs)) if phase._takes_outputs else (batch,)


def compute_loss(phase: Phase, batch: Any, outputs: dict[str, Any]) -> LossResult:
    """With `batch` as the whole batch."""
    arguments = loss_arguments(phase, batch, outputs)
    return LossResult(
        phase.loss(*arguments) if phase.encode is None else phase.loss(phase.encode(*arguments)), phase.name
    )


@dataclass
class TaskContext:
    """What a trainer keeps on a task beside `step`. It is one attribute, so that it meets no name of the user's."""

    total_steps: int = 0
    ema: Any = None
    latest_values: dict[str, Any] | None = None
    """Where `log_value` writes."""
    media_sink: Callable[[str, str, Any], None] | None = None
    is_initialized: bool = False
    """Whether it has its first weights, so that `Job.initialize` is not called again."""
    trainable: set[str] = field(default_factory=set)
    """The parameters that were trainable before the first step."""
    frozen_by_groups: list[str] = field(default_factory=list)
    adapted_modules: list[str] = field(default_factory=list)
    """These two name what the next trainer must undo."""


def context_of(task: "Task") -> TaskContext:
    if task._samestep is None:
        task._samestep = TaskContext()
    return task._samestep


def has_hook(task: "Task", name: str) -> bool:
    """It may be a subclass's method, or a function that was assigned to the task."""
    return getattr(getattr(task, name), "__func__", None) is not getattr(Task, name)


def needs_verdict(task: "Task") -> bool:
    """Whether the host must learn if an update was skipped. An `after_update` that takes `applied` is told instead."""
    return has_hook(task, "after_update") and list(inspect.signature(task.after_update).parameters)[3:4] != ["applied"]


class _TotalSteps:
    """Unlike a property, it gives way to an attribute of the same name."""

    def __get__(self, task: "Task | None", owner: type | None = None) -> int:
        return task._samestep.total_steps if task is not None and task._samestep is not None else 0


class _Average:
    """As an ordinary attribute, the average would become a submodule. TorchScript would compile a property."""

    def __get__(self, task: "Task | None", owner: type | None = None) -> "Task | None":
        return task._samestep.ema if task is not None and task._samestep is not None else None

    def __set__(self, task: "Task", value: Any) -> None:
        context_of(task).ema = value


class Task(nn.Module):
    """A model with its loss. Only `loss`, or `phases`, has to be written."""

    step: int = 0
    """Steps done so far."""
    total_steps = _TotalSteps()
    """Steps in the whole run, unless the task gives this name another meaning."""
    ema = _Average()
    """A copy of this task with the averaged weights, if the run keeps one."""
    _samestep: TaskContext | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle does not take the running trainer with it."""
        return {**super().__getstate__(), "_samestep": self._samestep and replace(self._samestep, media_sink=None)}

    def loss(self, batch: Any) -> Tensor | Mapping[str, Any]:
        """The mean loss of a micro-batch: a scalar, or a dict with "loss" whose other scalars are logged."""
        raise InputError(f"{type(self).__name__} needs a method loss(self, batch), or phases(self).")

    def phases(self) -> Iterable[Phase]:
        """The updates of one step, in order."""
        return [Phase("main", self, self.loss)]

    def before_step(self) -> None:
        """Called on every process before each step. It may freeze layers and change modes; both are saved."""

    def after_update(self, phase: str, sums: dict[str, Tensor], gather: dict[str, Any]) -> None:
        """Called on every process after a phase's update, with what its micro-batches returned, combined."""

    def evaluate(self, batch: Any) -> Mapping[str, Any]:
        """Named results for a validation batch: one value a sample, or `Mean`, `Sum` and `Collect`."""
        phases = list(self.phases())
        results: dict[str, Any] = {}
        outputs: dict[str, Any] = {}
        losses = []
        for phase in phases:
            try:
                result = compute_loss(phase, batch, outputs)
            except RuntimeError as error:
                if "does not require grad" not in str(error):
                    raise
                with torch.enable_grad():  # a gradient penalty
                    result = compute_loss(phase, batch, outputs)
            outputs.update(result.outputs or {})
            prefix = f"{phase.name}/" if len(phases) > 1 else ""
            for name, value in {"loss": result.loss, **result.scalars}.items():
                results[prefix + name] = value if result.weight is None else Mean(value, result.weight)
            losses.append(result.loss)
        if len(phases) == 1:
            return results
        total = torch.as_tensor(sum(losses)).as_subclass(SumOfLosses)
        total.parts = [results[f"{phase.name}/loss"] for phase in phases]
        return {"loss": total} | results

    def summarize(self, totals: dict[str, Any]) -> Mapping[str, Any]:
        """Turn the totals over the validation set into the numbers to log."""
        return totals

    def predict(self, batch: Any) -> Any:
        """The model's answer for each sample of a batch: a tensor, a list, or a dict of them."""
        raise InputError(f"{type(self).__name__} has no method predict(self, batch).")

    def read_input(self, path: Path) -> Any:
        """A file that `samestep predict` was given, as a sample. By default, it reads NumPy's .npy files."""
        if path.suffix != ".npy":
            raise SampleError(
                path, f"to read files other than .npy, give {type(self).__name__} a method read_input(self, path)"
            )
        return torch.from_numpy(np.load(path, allow_pickle=False))

    def log_image(self, name: str, images: Tensor) -> None:
        """Save an image (H×W or C×H×W) or a grid of up to 64 (N×C×H×W): uint8, or floats in [0, 1]."""
        if (sink := context_of(self).media_sink) is not None:
            sink("image", name, images)

    def log_histogram(self, name: str, values: Tensor) -> None:
        """Add a line to `histograms.jsonl`."""
        if (sink := context_of(self).media_sink) is not None:
            sink("histogram", name, values)

    def log_text(self, name: str, text: str | Sequence[str]) -> None:
        """Keep text, such as what a model has generated. Those of a list stand one below the other."""
        if (sink := context_of(self).media_sink) is not None:
            sink("text", name, text)

    def log_value(self, name: str, value: Tensor | float) -> None:
        """From `before_step` or `after_update`: a number that train lines show as it last stood."""
        if name in LossResult.RESERVED or name == "loss":
            raise InputError(f"log_value('{name}'): the log uses this name itself. Choose another.")
        if (values := context_of(self).latest_values) is not None:
            if isinstance(value, Tensor) and value.is_cuda:  # it is read with the next train line
                values[name] = value.detach().reshape(()).clone()
            else:
                values[name] = value if type(value) is int else float(value)
