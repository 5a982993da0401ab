"""Model files that say in their header how to rebuild the network."""

import contextlib
import dataclasses
import json
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch

import samestep
from samestep.recipes.forecasting.network import Design
from samestep.recipes.forecasting.task import Forecasting

_KEY = "forecasting"


def describe(design: Design) -> dict[str, Any]:
    return {_KEY: dataclasses.asdict(design)}


def find_model(path: Path) -> Path:
    """A file stands for itself. Of a run folder: its best weights, else its last, else its newest checkpoint's."""
    if path.is_file():
        return path
    if not path.is_dir():
        raise samestep.InputError(f"There is no run folder or model file {path}.")
    saved = sorted(path.glob("checkpoints/step-*[0-9]/manifest.json"), reverse=True)
    files = [path / "best.safetensors", path / "model.safetensors", *(m.with_name("model.safetensors") for m in saved)]
    if file := next((file for file in files if file.is_file()), None):
        return file
    raise samestep.InputError(f"{path} holds no weights. Give the --out folder of a run, or a model file.")


def load_model(file: Path) -> Forecasting:
    """The task with the file's weights, in evaluation mode."""
    weights = samestep.load_weights(file)
    try:
        with safetensors.safe_open(file, framework="pt") as opened:
            task = Forecasting(Design(**json.loads((opened.metadata() or {})[_KEY])))
        task.load_state_dict(weights)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError):
        raise samestep.InputError(
            f"{file} is not a model of the forecasting recipe. "
            "A checkpoint of SIMPL's own script is converted by: samestep forecasting import-weights"
        ) from None
    return task.eval()


def save_model(task: Forecasting, file: Path) -> None:
    header = {"format": "pt", **{key: json.dumps(value) for key, value in describe(task.design).items()}}
    with published(file) as partial:
        partial.write_bytes(safetensors.torch.save(task.state_dict(), header))


@contextlib.contextmanager
def published(file: Path) -> Iterator[Path]:
    """A path to write to, which becomes `file` only if all goes well."""
    if file.is_dir():
        raise samestep.InputError(f"{file} is a folder. Give the name of the file to write.")
    partial = file.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
    except OSError as error:
        raise samestep.InputError(f"Cannot write {file}: {error.strerror}.") from None
    try:
        yield partial
        partial.replace(file)
    except OSError as error:
        raise samestep.RunError(f"Cannot write {file}: {error.strerror or error}.") from None
    finally:
        partial.unlink(missing_ok=True)
