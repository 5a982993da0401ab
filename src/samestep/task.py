"""What a user writes: a task, its phases, the job that gives it data, and the results of evaluation."""

import inspect
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samestep.errors import InputError, SampleError


@dataclass(frozen=True, eq=False)
class Mean:
    """A weighted mean over the validation set. `value` and `weight` are scalars, or hold one number a sample."""

    value: Tensor | float
    weight: Tensor | float = 1.0


@dataclass(frozen=True, eq=False)
class Sum:
    """A tensor or number added up over the validation set, such as a confusion matrix."""

    value: Tensor | float


@dataclass(frozen=True, eq=False)
class Collect:
    """Records joined in the data set's order: a list, or a tensor whose first dimension counts them."""

    records: Tensor | Sequence[Any]


class SumOfLosses(Tensor):
    """Several phases' losses for a validation batch. Over the whole set, each of the `parts` has its own weights."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    parts: list[Tensor | Mean]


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
        _check_functions(self, f"Phase '{self.name}'")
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


def _check_functions(owner: "Phase | Job", title: str) -> None:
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


def compute_loss(phase: Phase, batch: Any, outputs: dict[str, Any]) -> "LossResult":
    """With `batch` as the whole batch."""
    arguments = loss_arguments(phase, batch, outputs)
    return LossResult(
        phase.loss(*arguments) if phase.encode is None else phase.loss(phase.encode(*arguments)), phase.name
    )


class LossResult:
    """What a loss returned, checked and taken apart."""

    __slots__ = ("gather", "loss", "outputs", "scalars", "sums", "weight")
    _RESERVED = frozenset(("step", "split", "lr", "grad_norm", "loss_scale", "samples_seen"))

    def __init__(self, returned: Any, phase: str) -> None:
        parts = dict(returned.items()) if isinstance(returned, Mapping) else {"loss": returned}
        loss = parts.pop("loss", None)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise InputError(
                f"The loss of phase '{phase}' must be a tensor with one element, or a dict with one under 'loss'; "
                f"found {found}. Return the mean over the batch."
            )
        self.loss: Tensor = loss.reshape(()) if loss.dim() else loss
        self.weight: Tensor | float | None = parts.pop("weight", None)
        self.outputs: dict[str, Any] | None = parts.pop("outputs", None)
        self.sums: dict[str, Any] | None = parts.pop("sums", None)
        self.gather: dict[str, Any] | None = parts.pop("gather", None)
        self.scalars: dict[str, Any] = {}
        if returned is not loss:
            self._check(parts, phase)

    def _check(self, rest: dict[str, Any], phase: str) -> None:
        for name in ("outputs", "sums", "gather"):
            if not isinstance(getattr(self, name), Mapping | None):
                raise InputError(f"Phase '{phase}' must return '{name}' as a dict from names to tensors.")
        if self.weight is not None and not is_scalar(self.weight):
            raise InputError(f"Phase '{phase}' must return one number as 'weight', such as its count of tokens.")
        # Anything else, such as the logits in a Hugging Face output, is not for the log.
        self.scalars = {
            name: value.reshape(()) if isinstance(value, Tensor) else value
            for name, value in rest.items()
            if is_scalar(value)
        }
        if taken := self._RESERVED.intersection(self.scalars):
            raise InputError(f"Phase '{phase}' returns '{min(taken)}', a name that the log uses itself. Rename it.")


def is_scalar(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()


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
        if name in LossResult._RESERVED or name == "loss":
            raise InputError(f"log_value('{name}'): the log uses this name itself. Choose another.")
        if (values := context_of(self).latest_values) is not None:
            if isinstance(value, Tensor) and value.is_cuda:  # it is read with the next train line
                values[name] = value.detach().reshape(()).clone()
            else:
                values[name] = value if type(value) is int else float(value)


@dataclass(frozen=True, eq=False)
class ImportedState:
    """Where another program's run had got to. `Job.initialize` loads its weights."""

    step: int
    samples_seen: int | None = None
    optimizers: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    """By phase and parameter name, the entries of `torch.optim`'s SGD or Adam."""
    average: dict[str, Any] = field(default_factory=dict)
    """Any part of the EMA's state dict."""
    rates: dict[str, float] = field(default_factory=dict)
    """By phase, the rate that it had reached."""


@dataclass(frozen=True, eq=False)
class Job:
    """A task with its data sets. Without `train` it is only evaluated. A dict as `val` is logged as `NAME/result`.

    `collate` is by default PyTorch's, which here also takes dataclasses, `None`, and objects with a method `to`.
    """

    task: Task
    train: Any = None
    val: Any = None
    collate: Callable[[list[Any]], Any] | None = None
    _: KW_ONLY
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """Plain values, such as class names, for the header of every model file. A resume checks them."""
    observer: Callable[[dict[str, Any]], None] | None = None
    """Told of the run's start, each line of `metrics.jsonl`, each evaluation's start, and the end, on rank 0."""
    initialize: Callable[[], object] | None = None
    """Loads pretrained weights or the like. It is not called when a run's own weights are about to be loaded."""
    adapt_weights: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None
    """Renames the keys of the state dict that `init_from` has read, if they are those of another program."""
    sort_key: Callable[[int], Any] | None = None
    """From a training sample's index alone to, say, its length. Each batch is sorted by it before it is cut up."""
    sample_weights: Any = None
    """A number for each training sample. Samples are then drawn with replacement, in proportion to it."""
    unit: str | None = None
    """What the loss's `weight` counts, such as "tokens". The speed is then also given in those."""
    harmless_options: Sequence[str] = ()
    """The recipe's options that do not alter the steps, and so may change on resume. Dots lead into nested ones."""
    optimizer: Callable[[nn.Module], Any] | None = None
    """From a phase's module, placed and sharded, to its optimiser or a list of them."""
    schedule: Callable[[int, int], float] | None = None
    """From the steps done and the run's length to a factor on each group's own rate."""
    tokenizer: Any = None
    """A Hugging Face tokenizer, processor or tokenizer's name, which `export` puts into the model's folder."""
    test: Any = None
    """A data set, or a dict of several, that is scored once, at the end, with the best weights."""
    monitor_in_place_of: Mapping[str, str] = field(default_factory=dict)
    """Internal. For an `eval.monitor` that a preset names and this job does not give, the value to take."""
    fill: Callable[[nn.Module], object] | None = None
    """For a task that was built on the meta device. It is called with each module, after that has reset itself."""
    import_state: Callable[[int], ImportedState | None] | None = None
    """Internal. Given the steps in an epoch, it says where a new run is to begin."""

    def __post_init__(self) -> None:
        if not isinstance(self.task, Task):
            raise InputError(f"A Job's task must subclass samestep.Task; {type(self.task).__name__} does not.")
        members = {*self.task._modules, *self.task._buffers, *self.task._parameters}
        members |= {"step"} if not isinstance(self.task.step, int) else set()
        members |= {"ema"} if not isinstance(self.task.ema, Task | None) else set()
        if taken := members & {"step", "total_steps", "ema"}:
            raise InputError(f"samestep sets `self.{min(taken)}` on a task. Give yours another name.")
        _check_functions(self, "A Job")
        if not (isinstance(self.tokenizer, str | None) or hasattr(self.tokenizer, "save_pretrained")):
            raise InputError(f"A Job's tokenizer needs save_pretrained, which a {type(self.tokenizer).__name__} lacks.")
        if self.unit is not None and not (isinstance(self.unit, str) and self.unit.isidentifier()):
            raise InputError(f"A Job's unit is one word, such as 'tokens', not {self.unit!r}.")
        if isinstance(self.harmless_options, str):
            raise InputError(f"A Job's harmless_options is a list of names, such as [{self.harmless_options!r}].")
        if self.train is None and not validation_sets(self):
            raise InputError("A Job needs data: give it train=, val= or both.")
        for name, dataset in validation_sets(self).items():
            _check_dataset(dataset, f"validation set '{name}'" if name else "validation set")
        for dataset in self.test.values() if isinstance(self.test, Mapping) else [self.test] * (self.test is not None):
            _check_dataset(dataset, "test set")
        if self.train is not None:
            _check_dataset(self.train, "training set")
        try:
            json.dumps(dict(self.metadata), allow_nan=False)
        except (TypeError, ValueError) as error:
            raise InputError(f"A Job's metadata must hold only text, numbers, lists and dicts: {error}.") from None


def validation_sets(job: Job) -> dict[str, Any]:
    """By name; a single one has the empty name."""
    if isinstance(job.val, Mapping):
        return {str(name): dataset for name, dataset in job.val.items()}
    return {} if job.val is None else {"": job.val}


def is_stream(dataset: Any) -> bool:
    """Whether it can only be read from its start."""
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return isinstance(dataset, torch.utils.data.IterableDataset) or (isinstance(dataset, Iterable) and not is_indexed)


def _check_dataset(dataset: Any, role: str) -> None:
    found = f"The {role} is a {type(dataset).__name__}."
    if isinstance(dataset, torch.utils.data.DataLoader):
        raise InputError(f"{found} samestep makes the batches itself, so it needs the data set, and not a loader.")
    is_used_up = isinstance(dataset, Iterator) and type(dataset).__module__ in ("builtins", "itertools", "_io")
    if is_used_up or isinstance(dataset, set | frozenset):
        raise InputError(f"{found} A run must be able to read it again in the same order: give it a data set.")
    if is_stream(dataset) or getattr(dataset, "is_prepared_later", False):
        return
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise InputError(f"{found} A data set needs __len__ and __getitem__, or else __iter__.")
    if len(dataset) == 0:
        raise InputError(f"The {role} is empty.")
