"""A pass whose changes to buffers and cache attributes are held apart from the task, until they are wanted.

`Buffers` writes the old values back after a pass, which would spoil a graph that is still to be differentiated.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from samestep.engine.buffers.buffers import LARGEST_FLAT_BYTES
from samestep.engine.buffers.caches import Attributes
from samestep.engine.buffers.copies import lazy_clone
from samestep.engine.buffers.mean import differs
from samestep.modes import set_attributes

_Place = tuple[Any, str]


@dataclass
class PassChanges:
    buffers: dict[_Place, Tensor | None] = field(default_factory=dict)
    """As the pass has left them. Some may have their old values."""
    unsaved: set[_Place] = field(default_factory=set)
    """Those that it has registered as not persistent."""
    attributes: dict[nn.Module, dict[str, Any]] = field(default_factory=dict)
    masks: dict[_Place, Tensor] = field(default_factory=dict)

    def narrow(self) -> None:
        """From now on, only the numbers that differ from the task's present ones are applied."""
        masks = {
            (module, name): differs(value.detach(), old)
            for (module, name), value in self.buffers.items()
            if name in module._buffers and value is not None and (old := module._buffers[name]) is not None
            if (old.shape, old.dtype, old.layout) == (value.shape, value.dtype, value.layout)
            if value.layout == torch.strided
        }
        any_differs = torch.stack([mask.any() for mask in masks.values()]).tolist() if masks else []
        for (place, mask), found in zip(masks.items(), any_differs, strict=True):
            if found:
                self.masks[place] = mask
            else:
                del self.buffers[place]

    def apply(self) -> None:
        for (module, name), value in self.buffers.items():
            if name not in module._buffers:
                module.register_buffer(name, value, persistent=(module, name) not in self.unsaved)
            elif value is not None and (mask := self.masks.get((module, name))) is not None:
                module._buffers[name] = torch.where(mask, value.detach(), module._buffers[name])
            else:
                module._buffers[name] = value
        for module, values in self.attributes.items():
            set_attributes(module, values)


@contextlib.contextmanager
def changes_set_aside(task: nn.Module) -> Iterator[PassChanges]:
    """The pass works on copies of the buffers. Afterwards the task is as it was, and the result has the changes."""
    modules = list(task.modules())
    originals, attributes = _buffers(modules), {module: Attributes(module) for module in modules}
    copies = {id(buffer): _copy(buffer) for buffer in originals.values()}
    for (module, name), buffer in originals.items():
        module._buffers[name] = copies[id(buffer)]
    changes = PassChanges()
    try:
        yield changes
    finally:
        for (module, name), buffer in _buffers(modules).items():
            if (module, name) not in originals:
                changes.unsaved |= {(module, name)} if name in module._non_persistent_buffers_set else set()
                delattr(module, name)
            elif buffer is copies[id(old := originals[module, name])] and (buffer is old or _is_unwritten(buffer)):
                continue
            changes.buffers[module, name] = buffer
        for (module, name), buffer in originals.items():
            module._buffers[name] = buffer
        for module, earlier in attributes.items():
            if found := earlier.changes():
                changes.attributes[module] = found
                earlier.restore(found)


def _buffers(modules: list[nn.Module]) -> dict[_Place, Any]:
    return {(module, name): buffer for module in modules for name, buffer in module._buffers.items()}


def _copy(buffer: Tensor | None) -> Tensor | None:
    """A large one takes memory only if it is written to."""
    if buffer is None or buffer.layout != torch.strided:
        return buffer
    lazy = lazy_clone(buffer) if buffer.nbytes > LARGEST_FLAT_BYTES else None
    return buffer.detach().clone() if lazy is None else lazy


def _is_unwritten(copy: Any) -> bool:
    return bool(torch._C._is_cow_tensor(copy))  # type: ignore[attr-defined]
