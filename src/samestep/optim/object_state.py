"""What an optimiser has learnt, as plain values and tensors, whatever attributes and objects it keeps that in.

An optimiser's own `state_dict` will not do. Many leave out an inner optimiser or a counter, and PyTorch's
`load_state_dict` casts every tensor to its parameter's type. So the objects themselves are walked. What is still as it
was built is a setting, and is left out. The rest is stored with these tags:

    @changed     members of a dict, list or object that exists from the start, and is updated in place
    @state_dict  of another object that exists from the start
    @object      one that was made later, by its class and attributes
    @tensor      with strides or a device that do not follow from its parameter; other tensors have no tag
    @view        of a tensor that is stored before it
    @same        an object that is stored before it
    @parameter   one of the task's, by name
"""

import enum
import functools
import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samestep.errors import InputError
from samestep.strides import is_dense

Path = tuple[Any, ...]

_UNCHANGED: Any = object()
_PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype, np.generic)
_FACTORIES = {factory.__name__: factory for factory in (dict, list, set, int, float)}
_NOT_WALKED = sys.stdlib_module_names - {"__main__"} | {"torch", "numpy", "samestep"}
_GENERATORS: dict[type, tuple[Any, Any]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (lambda g: g.bit_generator.state, lambda g, state: setattr(g.bit_generator, "state", state)),
}


def is_optimizer(value: Any) -> bool:
    """Some wrappers are no `torch.optim.Optimizer`."""
    return isinstance(getattr(value, "param_groups", None), list) and callable(getattr(value, "step", None))


def class_path(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


class ObjectState:
    """Make it before the first step. The `state` of each parameter is stored apart from the rest, under its name."""

    def __init__(self, optimizers: list[Any], parameters: Mapping[str, Tensor], task: nn.Module) -> None:
        self._optimizers, self._parameters = optimizers, parameters
        self._device = next(iter(parameters.values())).device
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._of_task = {id(part) for part in (*task.modules(), *task.parameters(), *task.buffers())}
        self._states = {id(p): own.state for own in optimizers if hasattr(own, "state") for p in parameters_of(own)}
        self._state_ids = {id(state) for state in self._states.values()}
        self._built: dict[int, tuple[Any, dict[Any, Any]]] = {}
        self._packages: set[str] = set()
        self._note(optimizers)

    def _note(self, value: Any) -> None:
        if id(value) not in self._built and (members := self._members(value)) is not None:
            self._built[id(value)] = (value, members)
            self._packages |= {_package(kind) for kind in type(value).__mro__} - _NOT_WALKED
            for member in members.values():
                self._note(member)

    def _members(self, value: Any) -> dict[Any, Any] | None:
        """None for what is not looked into."""
        if isinstance(value, (*_PLAIN, Tensor, type, enum.Enum)) or id(value) in self._of_task:
            return None
        if isinstance(value, dict):
            is_state = id(value) in self._state_ids
            return {self._key(k): item for k, item in value.items() if not (is_state and id(k) in self._states)}
        if isinstance(value, list | tuple | deque):
            return dict(enumerate(value))
        if is_optimizer(value) or isinstance(value, SimpleNamespace):
            return dict(vars(value))
        is_walked = _package(type(value)) not in _NOT_WALKED and hasattr(value, "__dict__")
        return dict(vars(value)) if is_walked and not _has_state_dict(value) else None

    def _key(self, key: Any) -> Any:
        if id(key) in self._names:
            return f"@parameter {self._names[id(key)]}"
        return f"@id {self._names[key]}" if type(key) is int and key in self._names else key

    def _live_key(self, key: Any) -> Any:
        tag, _, name = key.partition(" ") if isinstance(key, str) else ("", "", "")
        if tag in ("@parameter", "@id") and name in self._parameters:
            return self._parameters[name] if tag == "@parameter" else id(self._parameters[name])
        return key

    # Saving.

    def save(self, *, each_alone: bool) -> dict[str, Any]:
        """With `each_alone`, no parameter's state refers to another's, as other processes may come to hold them."""
        self._seen: dict[int, tuple[Path, bool, Any]] = {}
        """Where each object is stored, whether it was built there, and the object, so that its id stays its own."""
        changes = self._save_built(self._optimizers, ("optimizers",))
        by_name = {}
        for name, parameter in self._parameters.items():
            if parameter in (state := self._states.get(id(parameter), {})):
                self._seen = {} if each_alone else self._seen
                by_name[name] = self._save(state[parameter], (name,), parameter)
        self._seen = {}
        return {"parameters": by_name, "optimizers": None if changes is _UNCHANGED else changes}

    def _save_built(self, value: Any, path: Path) -> Any:
        """`value` is still the object that was built in this place."""
        if isinstance(value, _PLAIN) or id(value) in self._names or id(value) in self._of_task:
            return _UNCHANGED
        if id(value) in self._seen:
            where, is_built, _ = self._seen[id(value)]
            return _UNCHANGED if is_built else {"@same": where}
        if isinstance(value, (Tensor, np.ndarray, set, *_GENERATORS)):
            return self._save(value, path, None)
        if (members := self._members(value)) is None:
            return {"@state_dict": value.state_dict()} if _has_state_dict(value) else _UNCHANGED
        built = self._built[id(value)][1]
        if isinstance(value, list | deque) and len(members) != len(built):
            return self._save(value, path, None)
        self._seen[id(value)] = (path, True, value)
        changed = {
            key: self._save_built(item, (*path, key))
            if key in built and _is_same(item, built[key])
            else self._save(item, (*path, key), None)
            for key, item in members.items()
        }
        changed = {key: item for key, item in changed.items() if item is not _UNCHANGED}
        removed = [key for key in built if key not in members]
        return {"@changed": changed, "removed": removed} if changed or removed else _UNCHANGED

    def _save(self, value: Any, path: Path, like: Tensor | None) -> Any:
        if isinstance(value, enum.Enum):
            return {"@enum": self._class_path(value, path), "name": value.name}
        if isinstance(value, _PLAIN):
            return value
        if id(value) in self._names:
            return {"@parameter": self._names[id(value)]}
        if isinstance(value, torch.Size | torch.device):
            return {"@size": list(value)} if isinstance(value, torch.Size) else {"@device": value.type}
        if id(value) in self._seen:
            return {"@same": self._seen[id(value)][0]}
        if not isinstance(value, tuple):
            self._seen[id(value)] = (path, False, value)
        if isinstance(value, Tensor):
            return self._save_tensor(value, path, like)
        if isinstance(value, np.ndarray):
            return value
        if isinstance(value, set | frozenset):
            return {"@set": [self._save(item, (*path, number), None) for number, item in enumerate(value)]}
        if (kind := type(value)) in _GENERATORS:
            return {"@generator": class_path(kind), "state": _GENERATORS[kind][0](value)}
        return self._save_container(value, path, like)

    def _save_container(self, value: Any, path: Path, like: Tensor | None) -> Any:
        kind, name = type(value), None
        if kind not in (dict, OrderedDict, defaultdict, list, tuple, deque):
            name = self._class_path(value, path)
        members = self._members(value)
        saved = {k: self._save(v, (*path, k), like) for k, v in (vars(value) if members is None else members).items()}
        if name is not None:
            return {"@object": name, "members": saved}
        if kind in (list, tuple, deque):
            return deque(saved.values(), value.maxlen) if kind is deque else kind(saved.values())
        factory = getattr(getattr(value, "default_factory", None), "__name__", None)
        return saved if kind is dict else {"@dict": saved, "factory": factory}

    def _save_tensor(self, tensor: Any, path: Path, like: Tensor | None) -> Any:
        if hasattr(tensor, "__tensor_flatten__"):  # quantised state
            names, context = tensor.__tensor_flatten__()
            parts = [{name: getattr(tensor, name) for name in names}, context, tensor.shape, tensor.stride()]
            saved = [self._save(part, (*path, number), None) for number, part in enumerate(parts)]
            return {"@subclass": self._class_path(tensor, path), "parts": saved}
        if tensor.layout != torch.strided:
            return tensor
        if (base := tensor._base) is not None and id(base) in self._seen and base.dtype == tensor.dtype:
            offset = tensor.storage_offset() - base.storage_offset()
            return {"@view": self._seen[id(base)][0], "layout": (tuple(tensor.shape), tensor.stride(), offset)}
        # A product's rounding depends on its factors' strides.
        strides = tensor.stride() if is_dense(tensor) else _usual_strides(tensor, like)
        is_on_host = tensor.is_cpu and (self._device.type != "cpu" or _is_count(tensor, path))
        if strides == _usual_strides(tensor, like) and is_on_host == _is_count(tensor, path):
            return tensor
        return {"@tensor": tensor, "strides": strides, "is_on_host": is_on_host}

    def _class_path(self, value: Any, path: Path) -> str:
        kind = type(value)
        is_rebuilt = isinstance(value, Tensor | enum.Enum | dict | list | tuple) or hasattr(value, "__dict__")
        if not is_rebuilt or id(value) in self._of_task or self._find_class(class_path(kind)) is not kind:
            raise InputError(
                f"The optimiser keeps a {kind.__name__} at {'/'.join(map(str, path))}, which cannot be saved. Keep "
                "tensors, numbers, text, lists, dicts, or objects of the optimiser's own package that hold those."
            )
        return class_path(kind)

    def _find_class(self, path: str) -> Any:
        """A file can name only the classes that the optimisers' own packages have loaded. None of them is called."""
        module, _, name = path.partition(":")
        if path == class_path(SimpleNamespace):
            return SimpleNamespace
        kind = functools.reduce(
            lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module)
        )
        is_allowed = isinstance(kind, type) and (_package(kind) in self._packages or kind in _torch_optimizers())
        return kind if is_allowed else None

    # Loading.

    @torch.no_grad()
    def load(self, stored: dict[str, Any], names: Iterable[str]) -> None:
        """Of the parameters' state, only that of `names`."""
        self._made: dict[Path, Any] = {}
        self._filled: set[int] = set()
        if stored.get("optimizers") is not None:
            self._load(stored["optimizers"], self._optimizers, ("optimizers",), None)
        wanted = set(names)
        for name, saved in stored["parameters"].items():
            if name in wanted and (state := self._states.get(id(parameter := self._parameters[name]))) is not None:
                state[parameter] = self._load(saved, state.get(parameter), (name,), parameter)
        self._made = {}

    def _load(self, saved: Any, present: Any, path: Path, like: Tensor | None) -> Any:
        """What is `present` is filled in place where it fits, since other objects may refer to it."""
        tag = next(iter(saved), None) if isinstance(saved, dict) else None
        value: Any
        if isinstance(saved, Tensor) or tag == "@tensor":
            value = self._load_tensor(saved, present, path, like)
        elif tag in ("@changed", "@object", "@dict"):
            value = self._load_tagged_members(saved, present, path, like)
        elif isinstance(tag, str) and tag.startswith("@") and " " not in tag:
            value = self._load_tagged(saved, present, path)
        elif isinstance(saved, dict):
            value = self._fill(present if type(present) is dict else {}, saved, path, like)
        elif isinstance(saved, list | deque):
            value = self._fill(present if type(present) is type(saved) else saved.copy(), saved, path, like)
        elif isinstance(saved, tuple):
            value = tuple(self._fill([], list(saved), path, like))
        else:
            value = saved
        self._made[path] = value
        return value

    def _load_tagged(self, saved: dict[str, Any], present: Any, path: Path) -> Any:
        tag, content = next(iter(saved.items()))
        if tag == "@same":
            return self._made[content]
        if tag == "@view":
            (shape, strides, offset), base = saved["layout"], self._made[content]
            return base.as_strided(shape, strides, base.storage_offset() + offset)
        if tag == "@parameter":
            return self._parameters[content]
        if tag == "@state_dict":
            if _has_state_dict(present):
                present.load_state_dict(content)
            return present
        if tag == "@generator":
            kind = next(kind for kind in _GENERATORS if class_path(kind) == content)
            if type(present) is not kind:
                present = np.random.default_rng() if kind is np.random.Generator else kind()
            _GENERATORS[kind][1](present, saved["state"])
            return present
        if tag == "@subclass":
            return self._stored_class(content).__tensor_unflatten__(*self._fill([], saved["parts"], path, None))
        if tag == "@set":
            return set(self._fill([], content, path, None))
        if tag == "@enum":
            return self._stored_class(content)[saved["name"]]
        return torch.Size(content) if tag == "@size" else torch.device("cpu") if content == "cpu" else self._device

    def _load_tagged_members(self, saved: dict[str, Any], present: Any, path: Path, like: Tensor | None) -> Any:
        tag, content = next(iter(saved.items()))
        if tag == "@dict":
            factory = _FACTORIES.get(saved["factory"])
            empty: Any = defaultdict(factory) if factory else OrderedDict()
            return self._fill(present if isinstance(present, dict) else empty, content, path, like)
        if tag == "@object":
            kind, members = self._stored_class(content), saved["members"]
            if issubclass(kind, tuple):
                return tuple.__new__(kind, self._fill([], list(members.values()), path, like))
            base: Any = next(base for base in (SimpleNamespace, dict, list, object) if issubclass(kind, base))
            return self._fill(present if type(present) is kind else base.__new__(kind), members, path, like)
        if (members := self._members(present)) is None:  # the optimiser is now built in another way
            return present
        self._made[path] = present
        holder: Any = present if isinstance(present, dict | list | tuple | deque) else vars(present)
        for key, item in content.items():
            if key in members or isinstance(holder, dict):
                value = self._load(item, members.get(key), (*path, key), None)
                if key not in members or value is not members[key]:
                    holder[self._live_key(key)] = value
        for key in saved["removed"]:
            holder.pop(self._live_key(key), None)
        return present

    def _fill(self, target: Any, saved: Any, path: Path, like: Tensor | None) -> Any:
        self._made[path] = target
        if isinstance(target, list | deque):
            before = dict(enumerate(target))
            items = enumerate(saved.values() if isinstance(saved, dict) else saved)
            values = [self._load(item, before.get(n), (*path, n), like) for n, item in items]
            target.clear()
            target.extend(values)
            return target
        holder = target if isinstance(target, dict) else vars(target)
        before = dict(holder)
        holder.clear()
        for key, item in saved.items():
            holder[self._live_key(key)] = self._load(item, before.get(self._live_key(key)), (*path, key), like)
        return target

    def _load_tensor(self, saved: Any, present: Any, path: Path, like: Tensor | None) -> Tensor:
        tensor = saved if isinstance(saved, Tensor) else saved["@tensor"]
        if tensor.layout != torch.strided:
            return tensor.to(self._device)
        if isinstance(saved, Tensor):
            saved = {"strides": _usual_strides(tensor, like), "is_on_host": _is_count(tensor, path)}
        layout = (tensor.shape, tensor.dtype, saved["strides"])
        fits = type(present) is Tensor and (present.shape, present.dtype, present.stride()) == layout
        # A tensor that was built for several places may have been replaced in each.
        if fits and id(present) not in self._filled and id(present) not in self._of_task:
            self._filled.add(id(present))
            return present.copy_(tensor)
        device = "cpu" if saved["is_on_host"] else self._device
        return torch.empty_strided(tensor.shape, saved["strides"], dtype=tensor.dtype, device=device).copy_(tensor)

    def _stored_class(self, path: str) -> Any:
        if (kind := self._find_class(path)) is None:
            raise InputError(
                f"The stored optimiser has an object of the class {path}, which its package has not loaded. "
                "Install the version that the run began with, or resume with --reset-optimizer."
            )
        return kind


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _torch_optimizers() -> list[type]:
    return [kind for kind in vars(torch.optim).values() if isinstance(kind, type)]


def _has_state_dict(value: Any) -> bool:
    return not isinstance(value, type) and hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _is_same(value: Any, built: Any) -> bool:
    return value is built or (isinstance(value, _PLAIN) and type(value) is type(built) and value == built)


def _is_count(tensor: Tensor, path: Path) -> bool:
    """PyTorch's optimisers keep these on the host."""
    return path[-1] == "step" and tensor.dim() == 0


def _usual_strides(tensor: Tensor, like: Tensor | None) -> tuple[int, ...]:
    if like is not None and like.shape == tensor.shape and is_dense(like):
        return like.stride()
    return torch.empty(tensor.shape, device="meta").stride()
