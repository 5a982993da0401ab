"""What modules hold beside their tensors: their mode, which parameters get gradients, and plain attributes."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

ABSENT = "samestep: no such attribute"


def start_training_mode(task: nn.Module) -> None:
    """Pretrained models often arrive in evaluation mode. A wholly frozen module is meant to stay as it is."""
    kept = {}
    for module in task.modules():
        if module is not task and module not in kept:
            trainable = [parameter.requires_grad for parameter in module.parameters()]
            if trainable and not any(trainable):
                kept.update({inner: inner.training for inner in module.modules()})
    task.train()
    for module, training in kept.items():
        module.training = training


@contextlib.contextmanager
def evaluation_mode(task: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in task.modules()]
    task.eval()
    try:
        yield
    finally:
        task.train(modes[0][1])  # for modules that do something when their mode changes
        for module, training in modes:
            module.training = training


class without_gradients:
    """Gradients pass through these, but none are computed for them."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._parameters = parameters

    def __enter__(self) -> None:
        self._held = [parameter for parameter in self._parameters if parameter.requires_grad]
        for parameter in self._held:
            parameter.requires_grad = False

    def __exit__(self, *error: object) -> None:
        for parameter in self._held:
            parameter.requires_grad = True


def set_attributes(module: nn.Module, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if not (isinstance(value, str) and value == ABSENT):
            setattr(module, name, value)
        elif hasattr(module, name):
            delattr(module, name)
