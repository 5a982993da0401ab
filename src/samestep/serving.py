"""What a recipe gives to `samestep predict` and `samestep export`.

A built-in recipe's `serving.py` has two functions, and the module that the setting `serving` names has one or both.
Their other parameters are the command's `key=value` options, and are checked against the signature. Those of a
built-in recipe need neither the training data nor the network.

    def predictor(model: SavedModel, ...) -> Predictor
    def exports(model: SavedModel, ...) -> Exports
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class SavedModel:
    options: dict[str, Any]
    """The recipe's, as the run's config.yaml has them."""
    metadata: dict[str, Any]
    """The job's."""
    weights: dict[str, Any]
    """The task's state dict: the last, best or averaged one, or a blend."""
    device: torch.device


@dataclass(frozen=True)
class Answer:
    record: Mapping[str, Any] = field(default_factory=dict)
    """Plain values, for the input's row in the CSV or JSON table."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """By the ending that each takes after the input's stem, such as `.png` or `.overlay.jpg`."""


class Predictor:
    """The command keeps the order, names and writes the files, reports failures, and turns gradients off."""

    batch_size = 1
    writes_files = False
    """Whether answers have files, so that the command needs a folder. Otherwise it prints the table."""

    def find(self, folder: Path) -> Sequence[Path]:
        """The inputs in a folder, in a fixed order. A file that the user names is an input as it is."""
        raise NotImplementedError

    def without_input(self) -> Sequence[Path]:
        """For a model that draws samples: made-up names, such as `sample-0003`, which `read` is then given."""
        return ()

    def read(self, path: Path) -> Any:
        """Raises `samestep.SampleError` if it cannot."""
        raise NotImplementedError

    def answer(self, samples: Sequence[Any]) -> Sequence[Answer]:
        """After a `samestep.SampleError`, it is given the samples one by one, and the bad ones are reported."""
        raise NotImplementedError

    def final_files(self) -> Sequence[str]:
        """The names that `finish` will give, so that a file in the way is found before the work."""
        return ()

    def finish(self) -> Mapping[str, bytes]:
        """Files about all the inputs, such as a submission, by name."""
        return {}


@dataclass(frozen=True)
class Traceable:
    """A network as ONNX is to hold it."""

    module: nn.Module
    inputs: Mapping[str, Tensor]
    """Examples, by name, in the order of `forward`'s parameters. Give free axes a size above 1."""
    free_axes: Mapping[str, Mapping[int, str]]
    """For each input, the axes that may take any size, such as `{"images": {0: "batch"}}`."""
    outputs: Sequence[str]


@dataclass(frozen=True)
class Exports:
    state_dict: Mapping[str, Any]
    """Bare, under the keys that torchvision, timm or the upstream tools expect."""
    traceable: Callable[[], Traceable] | None = None
    folder: Callable[[], Mapping[str, bytes]] | None = None
    """The files of a model folder that loads without samestep, by name."""
    save_folder: Callable[[Path], object] | None = None
    """In place of `folder`: it writes those files into an empty folder, as `save_pretrained` does."""
