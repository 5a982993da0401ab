"""Predictions and exports of a user's own task, in the form that the built-in recipes give theirs."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from samestep.checkpoint.loading import load_exactly
from samestep.data.batches import collate, to_device
from samestep.data.streams.validation import as_map_style
from samestep.engine.four_bit import keep_unpacked
from samestep.engine.packed_rows import turn_off_caches
from samestep.errors import InputError, SampleError, abridge, suggest
from samestep.fileio.folders import list_files
from samestep.job import Job, is_stream, validation_sets
from samestep.optim.ema import copy_for_average
from samestep.optim.shared_weights import frozen_in_both
from samestep.runs import hugging_face
from samestep.runs.saved_run import SavedRun
from samestep.runs.whole_weights import filling, initialize, whole_weights
from samestep.serving import Answer, Exports, Predictor, SavedModel, Traceable
from samestep.task import Task, context_of

logger = logging.getLogger(__name__)


class OwnTask:
    def __init__(self, build: Callable[[], Job], run: SavedRun, step: int) -> None:
        self._build, self._run, self._step = build, run, step

    def _restore(self, model: SavedModel, job: Job | None = None) -> Job:
        """The task as evaluation finds it."""
        average = self._run.find_weights("ema")
        # Now, before a live run prunes it.
        averaged = whole_weights(average.file, self._run, self._build) if average else None
        job = job or self._build()
        self._run.note_other_metadata(job.metadata)
        keep_unpacked(job.task)
        with filling(job, self._run):
            load_exactly(job.task, model.weights, resizes=True)
        job.task.step = self._step
        context_of(job.task).total_steps = self._run.summary.get("total_steps", self._step)
        job.task.to(model.device).eval()
        if averaged:
            context_of(job.task).ema = average_task = copy_for_average(job.task, frozen_in_both(job.task, averaged))
            load_exactly(average_task, averaged, resizes=True)
        return job

    def predictor(self, model: SavedModel, batch_size: Annotated[int, Field(ge=1)] = 1) -> Predictor:
        turn_off_caches(job := self._restore(model))
        return _OwnPredictor(job, model.device, batch_size)

    def exports(self, model: SavedModel, module: str = "", merge: bool = False) -> Exports:
        start = f"{module}." if module else ""
        weights = {key.removeprefix(start): value for key, value in model.weights.items() if key.startswith(start)}
        if not weights:
            names = dict.fromkeys(key.partition(".")[0] for key in model.weights)
            raise InputError(f"module: the task has no weights under '{module}'. {suggest(module, names)}")
        traceable = functools.partial(self._traceable, model, module, merge)
        save = functools.partial(self._save_folder, model, module, merge)
        return Exports(_Later(self._merged, model, module) if merge else weights, traceable, save_folder=save)

    def _merged(self, model: SavedModel, name: str) -> dict[str, Any]:
        task = self._restore(model).task
        return dict(hugging_face.merged(task.get_submodule(hugging_face.find_model(task, name))).state_dict())

    def _save_folder(self, model: SavedModel, name: str, merge: bool, folder: Path) -> None:
        job = self._build()
        name = hugging_face.find_model(job.task, name)
        network, start = job.task.get_submodule(name), f"{name}." if name else ""
        own = set(network.parameters())
        if beside := [key for key, p in job.task.named_parameters() if p.requires_grad and p not in own]:
            logger.warning("The folder holds '%s', and so not %s.", name, abridge(beside, 3))
        if hugging_face.has_adapter(network) and not merge:
            with filling(job, self._run):
                initialize(job, self._run)
            changed = hugging_face.changed_keys(job.task.state_dict(), model.weights)
            self._restore(model, job)
            hugging_face.save_adapter(network, {k.removeprefix(start) for k in changed if k.startswith(start)}, folder)
        else:
            hugging_face.save_whole(network, _example_call(self._restore(model, job), network), folder, merges=merge)
        hugging_face.save_tokenizer(job.tokenizer, folder)

    def _traceable(self, model: SavedModel, name: str, merge: bool) -> Traceable:
        """The module's example inputs are those that it gets when the task evaluates two samples."""
        job = self._restore(model)
        learners = [key for key, child in job.task.named_children() if any(True for _ in child.parameters())]
        if not name and type(job.task).forward is nn.Module.forward:
            if len(learners) != 1:
                raise InputError(f"Say which part of the task ONNX is to hold: module=NAME. {suggest('', learners)}")
            name = learners[0]
        module = job.task.get_submodule(name)
        arguments, _ = _example_call(job, module) or ((), {})
        if not arguments or not all(isinstance(argument, Tensor) for argument in arguments):
            raise InputError(f"module: evaluation does not call '{name or 'the task'}' on tensors alone. Name another.")
        if merge:  # in place, so the module has it too
            hugging_face.merged(job.task.get_submodule(hugging_face.find_model(job.task, name)))
        inputs = {f"input_{number}" if number > 1 else "input": x for number, x in enumerate(arguments, 1)}
        return Traceable(
            module, inputs, {key: {0: "batch"} for key, x in inputs.items() if x.shape[:1] == (2,)}, ["output"]
        )


def _example_call(job: Job, module: nn.Module) -> hugging_face.Call | None:
    """The first that it gets when the task evaluates two samples."""
    calls: list[hugging_face.Call] = []
    data = next(iter(validation_sets(job).values()), job.train)
    samples = list(itertools.islice(data, 2)) if is_stream(data) else [data[0], data[len(data) - 1]]
    with module.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True), torch.no_grad():
        job.task.evaluate((job.collate or collate)(samples))
    return calls[0] if calls else None


class _Later(Mapping[str, Any]):
    """A state dict that is made only if a format asks for it."""

    def __init__(self, make: Callable[..., dict[str, Any]], *arguments: Any) -> None:
        self._made = functools.cache(functools.partial(make, *arguments))

    def __getitem__(self, key: str) -> Any:
        return self._made()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._made())

    def __len__(self) -> int:
        return len(self._made())


class _OwnPredictor(Predictor):
    def __init__(self, job: Job, device: torch.device, batch_size: int) -> None:
        self._job, self._device, self.batch_size = job, device, batch_size
        self._reads_npy = type(job.task).read_input is Task.read_input
        self._validation: dict[Path, tuple[Any, int]] = {}

    def find(self, folder: Path) -> Sequence[Path]:
        return list(map(Path, list_files(folder, (".npy",) if self._reads_npy else ("",))))

    def without_input(self) -> Sequence[Path]:
        sets = [(name, as_map_style(data)) for name, data in validation_sets(self._job).items()]
        self._validation = {Path(name or "val", str(n)): (data, n) for name, data in sets for n in range(len(data))}
        return list(self._validation)

    def read(self, path: Path) -> Any:
        try:
            data, index = self._validation.get(path, (None, 0))
            return self._job.task.read_input(path) if data is None else data[index]
        except (ValueError, TypeError, EOFError, RuntimeError) as error:
            raise SampleError(path, f"{type(error).__name__}: {error}") from None

    def answer(self, samples: Sequence[Any]) -> Sequence[Answer]:
        are_arrays = self._reads_npy and not self._validation
        if are_arrays and len({sample.shape for sample in samples}) > 1:
            raise SampleError("", "the arrays differ in shape")
        try:
            batch = (collate if are_arrays else self._job.collate or collate)(list(samples))
            returned = self._job.task.predict(to_device(batch, self._device))
        except (RuntimeError, ValueError, IndexError) as error:
            if not are_arrays:  # the user's code made these samples, so the fault is in it
                raise
            array = f"{str(samples[0].dtype).removeprefix('torch.')} array of shape {tuple(samples[0].shape)}"
            raise SampleError("", f"predict does not take this {array} ({error})") from None
        columns = dict(returned) if isinstance(returned, Mapping) else {"prediction": returned}
        for name, values in columns.items():
            columns[name] = values = _plain(values)
            if not isinstance(values, list) or len(values) != len(samples):
                raise InputError(
                    f"predict must return one '{name}' for each sample: a tensor, a list, or a dict of them."
                )
        return [Answer({name: values[n] for name, values in columns.items()}) for n in range(len(samples))]


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if isinstance(value, str | int | float | None) else str(value)
