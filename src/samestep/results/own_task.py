"""Predictions and exports of a user's own task, in the form that the built-in recipes give theirs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from samestep.checkpoint.weights import match_weights
from samestep.data.batches import collate, to_device
from samestep.errors import InputError, SampleError, suggest
from samestep.recipes.common.folders import list_files
from samestep.recipes.common.serving import Answer, Exports, Predictor, SavedModel, Traceable
from samestep.task import Job, Task


class OwnTask:
    def __init__(self, build: Callable[[], Job], step: int) -> None:
        self._build, self._step = build, step

    def _restore(self, model: SavedModel) -> Job:
        job = self._build()
        if not (match := match_weights(job.task, model.weights)).is_exact:
            raise InputError(f"The weights do not fit the task, which must have been changed.{match.leftovers()}")
        job.task.load_state_dict(model.weights)
        vars(job.task)["step"] = self._step
        job.task.to(model.device).eval()
        return job

    def predictor(self, model: SavedModel, batch_size: Annotated[int, Field(ge=1)] = 1) -> Predictor:
        return _OwnPredictor(self._restore(model), model.device, batch_size)

    def exports(self, model: SavedModel, module: str = "") -> Exports:
        start = f"{module}." if module else ""
        weights = {key.removeprefix(start): value for key, value in model.weights.items() if key.startswith(start)}
        if not weights:
            names = dict.fromkeys(key.partition(".")[0] for key in model.weights)
            raise InputError(f"module: the task has no weights under '{module}'. {suggest(module, names)}")
        return Exports(weights, functools.partial(self._traceable, model, module))

    def _traceable(self, model: SavedModel, name: str) -> Traceable:
        """The module's example inputs are those that it gets when the task evaluates two samples."""
        job = self._restore(model)
        learners = [key for key, child in job.task.named_children() if any(True for _ in child.parameters())]
        if not name and type(job.task).forward is nn.Module.forward:
            if len(learners) != 1:
                raise InputError(f"Say which part of the task ONNX is to hold: module=NAME. {suggest('', learners)}")
            name = learners[0]
        module, calls = job.task.get_submodule(name), list[tuple[Any, ...]]()
        data = next(iter(job._val_sets.values()), job.train)
        with module.register_forward_pre_hook(lambda _, arguments: calls.append(arguments)), torch.no_grad():
            job.task.evaluate(to_device((job.collate or collate)([data[0], data[len(data) - 1]]), model.device))
        if not calls or not calls[0] or not all(isinstance(argument, Tensor) for argument in calls[0]):
            raise InputError(f"module: evaluation does not call '{name or 'the task'}' on tensors alone. Name another.")
        inputs = {f"input_{number}" if number > 1 else "input": x for number, x in enumerate(calls[0], 1)}
        return Traceable(
            module, inputs, {key: {0: "batch"} for key, x in inputs.items() if x.shape[:1] == (2,)}, ["output"]
        )


class _OwnPredictor(Predictor):
    def __init__(self, job: Job, device: torch.device, batch_size: int) -> None:
        self._job, self._device, self.batch_size = job, device, batch_size
        self._validation: dict[Path, tuple[Any, int]] = {}

    def find(self, folder: Path) -> Sequence[Path]:
        endings = (".npy",) if type(self._job.task).read_input is Task.read_input else ("",)
        return list(map(Path, list_files(folder, endings)))

    def without_input(self) -> Sequence[Path]:
        sets = self._job._val_sets.items()
        self._validation = {Path(name or "val", str(n)): (data, n) for name, data in sets for n in range(len(data))}
        return list(self._validation)

    def read(self, path: Path) -> Any:
        try:
            data, index = self._validation.get(path, (None, 0))
            return self._job.task.read_input(path) if data is None else data[index]
        except (ValueError, EOFError, RuntimeError) as error:
            raise SampleError(path, f"{type(error).__name__}: {error}") from None

    def answer(self, samples: Sequence[Any]) -> Sequence[Answer]:
        own = bool(self._validation) or type(self._job.task).read_input is not Task.read_input
        batch = ((own and self._job.collate) or collate)(list(samples))
        returned = self._job.task.predict(to_device(batch, self._device))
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
