"""How runs of format 1 chose their layout, at every start: by reading the task's source. It is asked once more."""

import functools
import inspect
import logging
import re
from pathlib import Path

from torch import nn

logger = logging.getLogger(__name__)

# These take any layout.
_TRUSTED = ("builtins", "abc", "typing", "torch", "torchvision", "timm", "torchmetrics", "samestep")
_NEEDS_ROW_ORDER = re.compile(r"\.view(_as)?\(|\.data_ptr\(")


def takes_any_layout(task: nn.Module) -> bool:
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
