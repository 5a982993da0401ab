"""Changes to how some of a task's modules run: shared batch norm, recomputed activations, compilation."""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from samestep import patterns
from samestep.cpu_kernels.layers import has_own_forward, tuned_forward
from samestep.errors import InputError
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
    before = [(m, name, b.clone()) for m in module.modules() for name, b in m._buffers.items() if b is not None]
    contexts = (contextlib.nullcontext(), _EarlierBuffers(before))
    return checkpoint(inner, *args, use_reentrant=False, context_fn=lambda: contexts, **kwargs)


class _EarlierBuffers:
    """The second forward pass sees the buffers that the first saw, and leaves no mark on them."""

    def __init__(self, before: list[tuple[nn.Module, str, Tensor]]) -> None:
        self._before = before

    def __enter__(self) -> None:
        self._live = [module._buffers[name] for module, name, _ in self._before]
        for module, name, buffer in self._before:
            module._buffers[name] = buffer.clone()

    def __exit__(self, *error: object) -> None:
        for (module, name, _), live in zip(self._before, self._live, strict=True):
            module._buffers[name] = live
