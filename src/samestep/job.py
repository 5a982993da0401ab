"""A task with its data sets."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import nn

from samestep.errors import InputError
from samestep.task import Task, check_functions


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
        check_functions(self, "A Job")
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
