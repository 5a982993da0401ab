"""Changes to how some of a task's modules run: shared batch norm, recomputed activations, compilation."""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from samestep import patterns
from samestep.cpu_kernels.layers import has_own_forward, tuned_forward
from samestep.engine.buffers.buffers import LARGEST_FLAT_BYTES
from samestep.engine.buffers.caches import Attributes
from samestep.engine.buffers.copies import lazy_clone
from samestep.errors import InputError
from samestep.modes import set_attributes
from samestep.parallel.batch_norm import SharedStatistics
from samestep.parallel.settings import SharedBatchNormSettings
from samestep.parallel.shards import is_called
from samestep.parallel.world import World
from samestep.task import Task, context_of

logger = logging.getLogger(__name__)


def undo_adaptations(task: Task) -> None:
    """For a task that an earlier trainer has used."""
    adapted = context_of(task).adapted_modules
    for name, module in task.named_modules():
        if name in adapted:
            module._compiled_call_impl = None
            with contextlib.suppress(AttributeError):  # it was only compiled
                del module.forward
    adapted.clear()


def share_batch_norm(
    task: Task, settings: SharedBatchNormSettings, num_micro_batches: int, world: World
) -> SharedStatistics | None:
    """A collective."""
    layers = {name: m for name, m in task.named_modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)}
    size = world.size if settings.group_size == "all" else settings.group_size
    with world.together():
        patterns.check_patterns(list(layers), settings.match, "shared_batch_norm.match", "batch-norm layer")
        if world.size % size:
            raise InputError(f"shared_batch_norm: {world.size} process(es) cannot form groups of {size}.")
        if size > 1 and num_micro_batches % world.size:
            raise InputError(
                f"shared_batch_norm needs equal numbers of micro-batches, but {world.size} processes share "
                f"{num_micro_batches}. Choose batch_size and micro_batch_size to give a multiple of {world.size}."
            )
    if size == 1:
        return None
    logger.warning("Batch norm is shared by %d processes, so the result now depends on the process count.", size)
    shared = SharedStatistics(world, size)
    for name, layer in layers.items():
        if patterns.matches(name, settings.match):
            shared.install(layer)
            context_of(task).adapted_modules.append(name)
    return shared


def recompute(task: Task, wanted: list[str]) -> None:
    for name in called_modules(task, wanted, "activation_checkpointing"):
        module = task.get_submodule(name)
        inner = module.forward if has_own_forward(module) else functools.partial(tuned_forward, module)
        module.forward = functools.partial(_recomputed, module, inner)  # unlike a closure, it follows a deep copy
        context_of(task).adapted_modules.append(name)


def compile_modules(task: Task, wanted: bool | list[str], bitwise: bool) -> None:
    for name in called_modules(task, ["*"] * wanted if isinstance(wanted, bool) else wanted, "compile"):
        module = task.get_submodule(name)
        if any(True for _ in module.parameters()):
            # Left to itself, the compiler changes its kernels once a process has seen a second shape.
            module.compile(dynamic=False if bitwise else None)
            context_of(task).adapted_modules.append(name)


def called_modules(task: nn.Module, wanted: list[str], key: str) -> list[str]:
    """The outermost modules that match. A list of modules is never called itself, and stands for its members."""
    names = [name for name, module in task.named_modules() if name and is_called(module)]
    return patterns.outermost(names, wanted, key)


def _recomputed(module: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return inner(*args, **kwargs)
    if torch.compiler.is_compiling():  # the compiler recomputes without side effects by itself
        return checkpoint(inner, *args, use_reentrant=False, **kwargs)
    first = _FirstPass(module, inner, args, kwargs)
    contexts = (contextlib.nullcontext(), first)
    return checkpoint(first.call, *args, use_reentrant=False, context_fn=lambda: contexts, **kwargs)


class _FirstPass:
    """The second forward pass sees the buffers, their attributes and the arguments that the first saw, and leaves no
    mark on them. A key-value cache among the arguments has grown by then."""

    def __init__(self, module: nn.Module, inner: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self._inner, self._is_second = inner, False
        self._buffers = [(m, n, _copy(b)) for m in module.modules() for n, b in m._buffers.items()]
        self._attributes = [(m, Attributes(m)) for m in (module.modules() if self._buffers else ())]
        self._arguments = {key: _unshared(v) for key, v in chain(enumerate(args), kwargs.items()) if _may_grow(v)}

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        earlier = {key: _unshared(value) for key, value in self._arguments.items()} if self._is_second else {}
        return self._inner(
            *(earlier.get(n, v) for n, v in enumerate(args)), **{k: earlier.get(k, v) for k, v in kwargs.items()}
        )

    def __enter__(self) -> None:
        self._is_second = True
        self._live = [module._buffers[name] for module, name, _ in self._buffers]
        for module, name, buffer in self._buffers:
            module._buffers[name] = _copy(buffer)
        self._changes = [attributes.changes() for _, attributes in self._attributes]
        for (_, attributes), changes in zip(self._attributes, self._changes, strict=True):
            attributes.restore(changes)

    def __exit__(self, *error: object) -> None:
        for (module, name, _), live in zip(self._buffers, self._live, strict=True):
            module._buffers[name] = live
        for (module, _), changes in zip(self._attributes, self._changes, strict=True):
            set_attributes(module, changes)


def _copy(buffer: Tensor | None) -> Tensor | None:
    is_large = buffer is not None and buffer.layout == torch.strided and buffer.nbytes > LARGEST_FLAT_BYTES
    lazy = lazy_clone(buffer) if buffer is not None and is_large else None
    return lazy if lazy is not None or buffer is None else buffer.clone()


def _may_grow(value: Any) -> bool:
    is_cache = not isinstance(value, nn.Module | type) and any("Cache" in kind.__name__ for kind in type(value).__mro__)
    return type(value) in (list, dict) or (is_cache and hasattr(value, "__dict__"))


def _unshared(value: Any) -> Any:
    """New containers round the same tensors."""
    if not _may_grow(value):
        return value
    if type(value) is list:
        return [_unshared(item) for item in value]
    if type(value) is dict:
        return {key: _unshared(item) for key, item in value.items()}
    twin = copy.copy(value)
    twin.__dict__ = _unshared(value.__dict__)
    return twin
