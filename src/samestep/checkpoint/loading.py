"""Putting a state dict into a module. `load_state_dict` decides what fits, since modules may rename or resize."""

import contextlib
import logging
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from samestep.checkpoint import base
from samestep.checkpoint.encoding import Encoded, encode
from samestep.checkpoint.settings import InitSettings
from samestep.checkpoint.weights import Match, read_weights
from samestep.errors import InputError, abridge

logger = logging.getLogger(__name__)

# The names under which torch.compile, DDP, FSDP, activation checkpointing and Lightning Fabric hold a network.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\.")
_DATA_PARALLEL = re.compile(r"(?<![^.])module\.")
_REFUSED_KEY = re.compile(r'size mismatch for (.+?): copying|While copying the parameter named "(.+?)"')


def buffer_slots(module: nn.Module) -> Iterator[tuple[str, Any, str]]:
    """Each buffer's key, its module and its name there. Unlike `named_buffers`, it has those that are None."""
    for path, owner in module.named_modules(remove_duplicate=False):
        for name in list(owner._buffers.keys()):
            yield f"{path}.{name}".lstrip("."), owner, name


def unsaved_buffers(task: nn.Module) -> dict[str, Tensor]:
    """Those that `state_dict` leaves out."""
    return {
        f"{prefix}.{name}": buffer
        for prefix, module in task.named_modules()
        for name, buffer in module._buffers.items()
        if name in module._non_persistent_buffers_set and buffer is not None
    }


@torch.no_grad()
def set_buffer(module: Any, name: str, value: Tensor | None, is_persistent: bool) -> None:
    """In place where it can be, since other code may hold the tensor."""
    old = module._buffers[name] if name in module._buffers else None  # noqa: SIM401 (TorchScript's has no `get`)
    is_dense = old is not None and value is not None and old.layout == value.layout == torch.strided
    if is_dense and (old.shape, old.dtype) == (value.shape, value.dtype):  # type: ignore[union-attr]
        old.copy_(value)  # type: ignore[union-attr]
    elif name in module._buffers:
        module._buffers[name] = value
    else:
        module.register_buffer(name, value, persistent=is_persistent)


def load_matching(module: nn.Module, weights: Mapping[str, Any], *, resizes: bool = False) -> Match:
    """Loads what fits. A buffer that has no size yet takes the file's, and with `resizes` any buffer does."""
    device = next((parameter.device for parameter in module.parameters() if not parameter.is_meta), torch.device("cpu"))
    for key, owner, name in buffer_slots(module):
        old, new = owner._buffers[name], weights.get(key)
        if isinstance(new, Tensor) and name not in owner._non_persistent_buffers_set and not is_lazy(old):
            has_no_size = old is None or old.numel() == 0 or (old.layout != torch.strided and old.shape == new.shape)
            if has_no_size or (resizes and old.shape != new.shape):
                owner._buffers[name] = new.to(device if old is None or old.is_meta else old.device, copy=True)
    versions = getattr(module.state_dict(keep_vars=True), "_metadata", None)
    match = _load(module, weights, versions)
    if match.missing or match.unused:  # without their versions, modules take the keys of their older forms
        with contextlib.suppress(Exception):
            if (older := _load(module, weights, None)).is_exact or len(older.unused) < len(match.unused):
                return older
        return _load(module, weights, versions)
    return match


def _load(module: nn.Module, weights: Mapping[str, Any], versions: Any) -> Match:
    own = module.state_dict(keep_vars=True)

    def load(given: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        state: Any = OrderedDict(given)
        if versions is not None:
            state._metadata = versions
        try:
            return module.load_state_dict(state, strict=False) or ([], [])
        except (KeyError, TypeError):  # a module's own code that needs every key, or an override without `strict`
            state.update({key: value for key, value in own.items() if key not in given})
            module.load_state_dict(type(own)({key: state[key] for key in own}) if versions is None else state)
            return [key for key in own if key not in given], []

    refused: list[str] = []
    try:
        missing, unused = load(weights)
    except RuntimeError as error:
        refused = [key for found in _REFUSED_KEY.findall(str(error)) if (key := "".join(found)) in weights]
        if not refused:
            raise InputError(f"The weights cannot be loaded into the task. {error}") from None
        missing, unused = load({key: value for key, value in weights.items() if key not in refused})
    # A quantised layer lists its constants in its state dict, and takes none of them back.
    unused = [key for key in unused if key not in own or not is_equal(encode(own[key]), encode(weights[key]))]
    loaded = {key: value for key, value in weights.items() if key not in refused and key not in unused}
    covered = {id(own[key]) for key in loaded if key in own}  # a tied weight may be stored under one of its names
    missing = [key for key in missing if key in own and key not in refused and id(own[key]) not in covered]
    shapes = [[tuple(getattr(side.get(key), "shape", ())) for side in (weights, own)] for key in refused]
    return Match(
        loaded, missing, unused, [f"{k} ({a} in place of {b})" for k, (a, b) in zip(refused, shapes, strict=True)]
    )


def is_equal(a: Encoded, b: Encoded) -> bool:
    pairs = ((tensor.cpu(), b.tensors[name].cpu()) for name, tensor in a.tensors.items())
    return a.structure == b.structure and all(x.dtype == y.dtype and torch.equal(x, y) for x, y in pairs)


def load_exactly(module: nn.Module, weights: Mapping[str, Any], advice: str = "", *, resizes: bool = False) -> None:
    if not (match := load_matching(module, weights, resizes=resizes)).is_exact:
        raise InputError(
            f"The saved state does not fit the task, which must have been changed.{match.leftovers()}{advice}"
        )


def _unwrapped(key: str) -> str:
    return _DATA_PARALLEL.sub("", _WRAPPERS.sub("", key))


def rebuild_from(
    task: nn.Module, settings: InitSettings, adapt: Callable[[dict[str, Any]], Mapping[str, Any]] | None
) -> None:
    """`init_from` once more, for a run whose files leave out the frozen base."""
    try:
        start_from(task, settings, adapt)
    except InputError as error:
        raise InputError(
            f"{error}\nThe run's files leave out its frozen base (checkpoint.weights: trainable), so they need the "
            "weights that it began from. Put those back, or give their new place as init_from."
        ) from None


def start_from(
    task: nn.Module, settings: InitSettings, adapt: Callable[[dict[str, Any]], Mapping[str, Any]] | None
) -> Match:
    """The file's network, or the task's, may have been compiled or wrapped, in whole or in part."""
    prefix, into = (f"{text.removesuffix('.')}." if text else "" for text in (settings.prefix, settings.into))
    own, is_on_meta = task.state_dict(keep_vars=True), any(parameter.is_meta for parameter in task.parameters())
    stored = (adapt or dict)(read_weights(settings.path, lazily=is_on_meta))
    own_keys = {_unwrapped(key): key for key in own}
    renamed: dict[str, Any] = {}
    for key, value in stored.items():
        if spelling := next((each for each in (key, _unwrapped(key)) if each.startswith(prefix)), None):
            name = into + spelling.removeprefix(prefix)
            if name in own:
                renamed[name] = value
            else:
                renamed.setdefault(own_keys.get(_unwrapped(name), _WRAPPERS.sub("", name)), value)
    # What the file leaves out of its base counts as loaded where the task has it already.
    if other := own.keys() & base.other_than_left_out(renamed, own):
        logger.warning(
            "%s was trained on another base than this task's, and leaves it out. To start from that base too, "
            "write it whole with `samestep export`, and name that file.",
            settings.path,
        )
    same = {name: own[name] for name in base.left_out(renamed) if name in own and name not in other}
    match = load_matching(task, base.without_left_out(renamed) | same)
    match = replace(match, missing=[name for name in match.missing if name.startswith(into)])
    if not match.loaded:
        raise InputError(
            f"init_from: no weight in {settings.path} fits the task. Its keys are {abridge(stored, 3)}; "
            f"the task's are {abridge(own, 3)}.\n"
            "Set init_from.prefix to what to cut from the file's keys, and init_from.into to what to put before them."
        )
    if settings.strict and not match.is_exact:
        raise InputError(f"init_from.strict: {settings.path} does not fit the task exactly.{match.leftovers()}")
    return match
