"""Laying convolutions out channels-last where that is faster. The model decides, never a timing."""

import functools
import inspect
import logging
import re
from pathlib import Path

import torch
from torch import nn
from torch.nn.parameter import is_lazy

logger = logging.getLogger(__name__)

_FEWEST_CONVOLUTIONS = 6
# These take any layout.
_TRUSTED = ("builtins", "abc", "typing", "torch", "torchvision", "timm", "torchmetrics", "samestep")
_NEEDS_ROW_ORDER = re.compile(r"\.view(_as)?\(|\.data_ptr\(")


def set_memory_format(task: nn.Module, wanted: str) -> None:
    convolutions = [
        module
        for module in task.modules()
        if type(module) in (nn.Conv2d, nn.ConvTranspose2d) or type(module).__module__.startswith("timm.layers.conv2d")
        if isinstance(weight := module._parameters.get("weight"), nn.Parameter) and not is_lazy(weight)
    ]
    if wanted == "channels_last" or (wanted == "auto" and _gains(convolutions) and _takes_any_layout(task)):
        for module in convolutions:
            module.weight.data = module.weight.data.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _gains(convolutions: list[nn.Module]) -> bool:
    return len(convolutions) >= _FEWEST_CONVOLUTIONS and all(m.weight.dtype != torch.float64 for m in convolutions)


def _takes_any_layout(task: nn.Module) -> bool:
    """`view` fails on a channels-last tensor, perhaps only in a branch that is taken after hours. So read the code."""
    kinds = {kind for module in task.modules() for kind in type(module).__mro__}
    for kind in sorted(kinds, key=str):
        if kind.__module__.partition(".")[0] not in _TRUSTED and (reason := _objection(kind)):
            logger.info("Convolutions keep their layout, as %s. memory_format=channels_last may be faster.", reason)
            return False
    return True


def _objection(kind: type) -> str | None:
    methods = [inspect.unwrap(method) for method in vars(kind).values() if inspect.isfunction(method)]
    for file in sorted({m.__code__.co_filename for m in methods if inspect.isfunction(m)} - {"<string>"}):
        if (source := _read(file)) is None:
            return f"the code of {kind.__name__} cannot be read"
        if found := _NEEDS_ROW_ORDER.search(source):
            return f"{file} calls {found[0]})"
    return None


@functools.cache
def _read(file: str) -> str | None:
    try:
        return Path(file).read_text(errors="replace")
    except OSError:
        return None
