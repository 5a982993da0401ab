"""Where in a pass values first stop being finite."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from samestep.data.batches import map_tensors


class Fault(NamedTuple):
    kind: str
    """`output`, `buffer`, or a gradient: `input gradient` or `output gradient`."""
    module: str
    class_name: str
    rows: list[int]
    """Along the first dimension, if that counts the samples."""
    had_finite_input: bool = True
    may_be_mask: bool = False
    """It holds only minus infinity."""
    place: int = -1
    """Equal for gradients of the same tensor."""

    @property
    def is_forward(self) -> bool:
        return self.kind in ("output", "buffer")


def float_tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        is_plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
        if is_plain and tensor.is_floating_point() and not torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            found.append(tensor)
        return tensor

    map_tensors(value, note)
    return found


def is_finite(value: Any) -> bool:
    return all(bool(tensor.detach().isfinite().all()) for tensor in float_tensors(value))


def largest_value(sample: Any) -> float:
    """In size, among a sample's floating-point numbers. It is NaN if one is."""
    if isinstance(sample, Tensor):
        return float(sample.detach().abs().max()) if float_tensors(sample) and sample.numel() else 0.0
    if isinstance(sample, np.ndarray | np.floating | float):
        return float(np.abs(sample).max(initial=0)) if np.asarray(sample).dtype.kind == "f" else 0.0
    members = sample.values() if hasattr(sample, "keys") else sample if isinstance(sample, list | tuple) else ()
    members = (
        vars(sample).values() if hasattr(sample, "__dataclass_fields__") and hasattr(sample, "__dict__") else members
    )
    return float(np.max([0.0, *map(largest_value, members)]))


@dataclass
class _Call:
    name: str
    class_name: str
    has_finite_input: bool
    has_finite_gradient: bool | None = None
    """At its output. None until the backward pass has got there."""


class _Watcher:
    def __init__(self, faults: list[Fault], samples: int) -> None:
        self._faults, self._samples = faults, samples
        self._open_calls: list[_Call] = []
        self._places: dict[Any, int] = {}
        self.handles: list[Any] = []

    def watch(self, name: str, module: nn.Module) -> None:
        spoilt = {key for key, buffer in module._buffers.items() if not is_finite(buffer)}

        def before(module: nn.Module, args: Any, kwargs: Any) -> None:
            self._open_calls.append(call := _Call(name, type(module).__name__, is_finite((args, kwargs))))
            self._watch_gradients((args, kwargs), self._at_input, call)

        def after(module: nn.Module, args: Any, output: Any) -> None:
            call = self._open_calls.pop()
            for tensor in float_tensors(output):
                self._look(tensor, "output", call)
            if not is_finite([buffer for key, buffer in module._buffers.items() if key not in spoilt]):
                self._faults.append(Fault("buffer", name, call.class_name, [], call.has_finite_input))
            self._watch_gradients(output, self._at_output, call)

        self.handles.append(module.register_forward_pre_hook(before, with_kwargs=True))
        self.handles.append(module.register_forward_hook(after))

    def _watch_gradients(self, value: Any, hook: Callable[[_Call, int, Tensor], None], call: _Call) -> None:
        for tensor in (tensor for tensor in float_tensors(value) if tensor.requires_grad):
            place = self._places.setdefault((tensor.grad_fn or id(tensor), tensor.output_nr), len(self._places))
            self.handles.append(tensor.register_hook(functools.partial(hook, call, place)))

    def _at_output(self, call: _Call, place: int, gradient: Tensor) -> None:
        is_sound = self._look(gradient, "output gradient", call, place)
        call.has_finite_gradient = is_sound and call.has_finite_gradient is not False

    def _at_input(self, call: _Call, place: int, gradient: Tensor) -> None:
        if call.has_finite_gradient:
            self._look(gradient, "input gradient", call, place)

    def _look(self, tensor: Tensor, kind: str, call: _Call, place: int = -1) -> bool:
        if is_finite(tensor):
            return True
        tensor, count = tensor.detach(), self._samples
        rows = (~tensor.isfinite()).reshape(count, -1).any(1).nonzero()[:, 0] if tensor.shape[:1] == (count,) else None
        is_mask = kind == "output" and bool((tensor < math.inf).all())
        listed = [] if rows is None else rows.tolist()
        self._faults.append(Fault(kind, call.name, call.class_name, listed, call.has_finite_input, is_mask, place))
        return False


@contextlib.contextmanager
def noting_faults(task: nn.Module, samples: int, faults: list[Fault]) -> Iterator[None]:
    """Adds to `faults`, in the order in which they arise. Of nested modules, the innermost ends first."""
    watcher = _Watcher(faults, samples)
    for name, module in task.named_modules():
        if name and not isinstance(module, torch.jit.ScriptModule):
            watcher.watch(name, module)
    try:
        yield
    finally:
        for handle in watcher.handles:
            handle.remove()


def first_fault(faults: Sequence[Fault], harmless: Collection[str]) -> Fault | None:
    """`harmless` names the modules whose output is not finite in a sound pass either."""
    forward = [fault for fault in faults if fault.is_forward and fault.module not in harmless]
    if forward:
        return next((fault for fault in forward if not fault.may_be_mask), forward[0])
    backward = [fault for fault in faults if not fault.is_forward]
    # Of the modules that take the first such tensor in, the innermost is the last to have asked for its gradient.
    takers = [fault for fault in backward if fault.place == backward[0].place and fault.kind == "input gradient"]
    return takers[-1] if takers else next(iter(backward), None)
