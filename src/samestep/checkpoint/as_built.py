"""Whether what is saved could be loaded into the task as its recipe builds it, which is all that a resume will have."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from samestep.checkpoint.encoding import Encoded, encode, snapshot
from samestep.checkpoint.loading import buffer_slots, is_equal, set_buffer
from samestep.errors import InputError, abridge

_LAZY = "lazy"


class AsBuilt:
    def __init__(self, task: nn.Module) -> None:
        """Before any weights are loaded."""
        self._buffers = _outline(task)
        self._parameters: dict[str, torch.Size] = {}
        self._constants = Encoded({})

    def reshaped_buffers(self, task: nn.Module) -> dict[str, bool]:
        """Those that have got, lost or changed their shape since, and whether each is persistent."""
        now = _outline(task)
        return {
            key: name not in owner._non_persistent_buffers_set
            for key, owner, name in buffer_slots(task)
            if self._buffers.get(key) not in (now[key], _LAZY)
        }

    def note_loaded(self, task: nn.Module) -> None:
        """Once the task has its first weights, which give lazy layers their shapes."""
        self._parameters = _shapes(task)
        self._constants = snapshot({"": encode(_never_loaded(task))})[""]

    def check_loadable(self, task: nn.Module) -> None:
        now = _shapes(task)
        changed = [name for name in self._parameters | now if self._parameters.get(name) != now.get(name)]
        if unloadable := [name for name in changed if not _loads_in_its_own_way(task, name)]:
            raise InputError(
                f"These parameters were added, removed or resized in training: {abridge(unloadable)}. A resume could "
                "not load them into the task as it is built, so no checkpoint is written.\n"
                "Build them at their full size from the start; to prune, call torch.nn.utils.prune.identity there."
            )
        if self._constants.structure:
            state = task.state_dict()
            for key, then in self._constants.decode().items():
                if key in state and not is_equal(encode(state[key]), encode(then)):
                    raise InputError(
                        f"'{key}' in the task's state has changed, but load_state_dict does not take it back, so no "
                        "checkpoint is written. Give its module a method set_extra_state, or a load hook."
                    )


def restore_reshaped_buffers(
    task: nn.Module, reshaped: Mapping[str, bool], values: Mapping[str, Any], device: torch.device
) -> None:
    """One that has no value was None."""
    modules = dict(task.named_modules(remove_duplicate=False))
    for key, is_persistent in reshaped.items():
        path, _, name = key.rpartition(".")
        if path in modules:
            set_buffer(modules[path], name, values[key].to(device, copy=True) if key in values else None, is_persistent)


def _outline(task: nn.Module) -> dict[str, Any]:
    buffers = {key: owner._buffers[name] for key, owner, name in buffer_slots(task)}
    return {k: b if b is None else _LAZY if is_lazy(b) else (b.shape, b.dtype, b.layout) for k, b in buffers.items()}


def _shapes(task: nn.Module) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in task.named_parameters(remove_duplicate=False)}


def _never_loaded(task: nn.Module) -> dict[str, Any]:
    """What `state_dict` gives and `load_state_dict` does not take. The tensors that hooks add are tried."""
    state, modules = task.state_dict(keep_vars=True), dict(task.named_modules(remove_duplicate=False))
    extra = {f"{path}._extra_state".lstrip("."): module for path, module in modules.items()}
    keys = [key for key in state if key in extra and type(extra[key]).set_extra_state is nn.Module.set_extra_state]
    if state.keys() - extra.keys() - _shapes(task).keys() - _outline(task).keys():
        tried = type(state)({key: value for key, value in state.items() if isinstance(value, Tensor)})
        tried._metadata = getattr(state, "_metadata", None)  # type: ignore[attr-defined]
        try:
            keys += task.load_state_dict(tried, strict=False).unexpected_keys
        except (KeyError, TypeError, AttributeError):  # its own way of loading needs the whole state, so it takes it
            return {}
    return {key: state[key] for key in keys if key in state}


def _loads_in_its_own_way(task: nn.Module, key: str) -> bool:
    """Whether a module around this parameter has code for loading, which may make room for it."""
    methods = ("load_state_dict", "_load_from_state_dict", "set_extra_state")
    return any(
        module._load_state_dict_pre_hooks or any(getattr(type(module), m) is not getattr(nn.Module, m) for m in methods)
        for path, module in task.named_modules(remove_duplicate=False)
        if not path or key.startswith(f"{path}.")
    )
