"""Weights from a run, a safetensors file or a `.pth` file. Nothing is ever unpickled."""

import contextlib
import json
import logging
import os
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from samestep.checkpoint import base, tensor_file
from samestep.checkpoint.store import MODEL, CheckpointStore
from samestep.errors import InputError, abridge

logger = logging.getLogger(__name__)

# Where training scripts put the weights among other things, in order of preference.
_WRAPPERS = ("state_dict", "model_state_dict", "model", "params_ema", "params", "net")
_INDEX = ".index.json"
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")


def load_weights(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A state dict from a run folder (its last weights), a checkpoint folder, a safetensors file or a `.pth` file."""
    weights = read_weights(path)
    if absent := base.left_out(weights):
        logger.warning(
            "%s leaves out a frozen base of %d tensors. `samestep export` writes whole weights.", path, len(absent)
        )
    return base.without_left_out(weights)


def read_weights(path: str | os.PathLike[str], *, lazily: bool = False) -> dict[str, Any]:
    """With a `LeftOut` for each tensor that the file leaves out. `lazily`, large ones in safetensors are `Unread`."""
    file = Path(path).expanduser()
    if file.is_dir():
        file = _weights_in(file)
    if file.name.endswith(_INDEX):
        return {key: value for own in _listed_in(file) for key, value in read_weights(own, lazily=lazily).items()}
    try:
        with file.open("rb") as stream:
            is_safetensors = stream.read(9)[8:] == b"{"
    except OSError as error:
        raise InputError(f"Cannot read the weights {file}: {error.strerror}.") from None
    if not is_safetensors and file.suffix != ".safetensors":
        return _load_torch_file(file)
    with explaining_damage(file):
        return dict(tensor_file.read_file(file, lazily=lazily).decode())


@contextlib.contextmanager
def explaining_damage(file: Path) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is not a whole safetensors file ({error}). Copy or download it again.") from None


def _weights_in(folder: Path) -> Path:
    checkpoint, _ = CheckpointStore(folder / "checkpoints").newest()
    if checkpoint is not None:
        return checkpoint.folder / MODEL
    if not (folder / MODEL).is_file() and len(indexes := sorted(folder.glob(f"*.safetensors{_INDEX}"))) == 1:
        return indexes[0]
    if not (folder / MODEL).is_file():
        raise InputError(f"{folder} holds no weights: it has neither {MODEL} nor a whole checkpoint.")
    return folder / MODEL


def _listed_in(index: Path) -> list[Path]:
    """The files of a model that Hugging Face's libraries have saved in several."""
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except OSError as error:
        raise InputError(f"Cannot read the weights {index}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{index} has no 'weight_map' from names to files. Copy or download it again.") from None
    if odd := [name for name in names if Path(str(name)).name != name or name.endswith(_INDEX)]:
        raise InputError(f"{index} names {odd[0]}, which is no weights file beside it.")
    return [index.with_name(name) for name in names]


def _load_torch_file(file: Path) -> dict[str, Any]:
    try:
        content = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if needed := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(
                f"{file} holds a pickled {needed[1]}, and loading that could run any code. "
                "Where you trust it, load it once and save only its tensors: torch.save(model.state_dict(), path)."
            ) from None
        raise InputError(f"{file} is neither a safetensors file nor a PyTorch file of tensors.") from None
    except (RuntimeError, EOFError, ValueError, KeyError, IndexError, OSError, zipfile.BadZipFile):
        raise InputError(f"{file} is neither a safetensors file nor a whole PyTorch file.") from None
    if isinstance(content, Mapping):
        content = next((content[key] for key in _WRAPPERS if isinstance(content.get(key), Mapping)), content)
    if not isinstance(content, Mapping) or not any(isinstance(value, Tensor) for value in content.values()):
        keys = f" Its keys are {abridge(content)}." if isinstance(content, Mapping) else ""
        raise InputError(f"{file} holds no state dict.{keys}")
    weights = {str(key): value for key, value in content.items()}
    for prefix in _WRAPPER_PREFIXES:
        if all(key.startswith(prefix) for key in weights):
            weights = {key.removeprefix(prefix): value for key, value in weights.items()}
    return weights


@dataclass(frozen=True)
class Match:
    loaded: dict[str, Any]
    missing: list[str]
    unused: list[str]
    other_shape: list[str]

    @property
    def is_exact(self) -> bool:
        return not (self.missing or self.unused or self.other_shape)

    def leftovers(self) -> str:
        kinds = {"not in the file": self.missing, "not in the task": self.unused, "of another shape": self.other_shape}
        return "".join(f"\n  {len(names)} {kind}: {abridge(names)}" for kind, names in kinds.items() if names)


def match_weights(module: nn.Module, weights: Mapping[str, Any]) -> Match:
    """By names and shapes alone, without loading."""
    own = module.state_dict(keep_vars=True)
    loaded, other_shape = {}, []
    for name in (name for name in own if name in weights):
        mine, theirs = own[name], weights[name]
        is_fixed = isinstance(mine, Tensor) and not is_lazy(mine) and not name.endswith("_extra_state")
        if is_fixed and getattr(theirs, "shape", None) != mine.shape:
            other_shape.append(f"{name} ({tuple(getattr(theirs, 'shape', ()))} in place of {tuple(mine.shape)})")
        else:
            loaded[name] = theirs
    covered = {id(own[name]) for name in loaded}  # a tied weight may be stored under one of its names
    missing = [name for name in own if name not in weights and id(own[name]) not in covered]
    return Match(loaded, missing, [name for name in weights if name not in own], other_shape)


def load_into(module: nn.Module, weights: Mapping[str, Any]) -> nn.Module:
    state = module.state_dict(keep_vars=True)  # it carries the modules' versions, without which some refuse to load
    state.clear()
    state.update(weights)
    module.load_state_dict(state)
    return module
