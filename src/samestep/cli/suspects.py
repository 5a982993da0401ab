"""What in a job may be the reason when two runs of it differ."""

import hashlib
import os
import random
import sys
import sysconfig
import traceback
import types
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from samestep.job import Job

Survey = dict[str, tuple[bool, object]]
"""By name: whether it is a generator, and a fingerprint of its value."""

_DEEPEST, _MOST_ITEMS = 12, 50
_SAMESTEP = f"{Path(__file__).parents[1]}{os.sep}"
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), _SAMESTEP)
# The engine's own marks on a task, and what PyTorch keeps in every module.
_NOT_THE_USERS = {"step", "_samestep", "training", "_parameters", "_buffers"}

_listing_places: dict[str, None] = {}


def _is_own(file: str | None) -> bool:
    return bool(file) and not str(file).startswith((*_LIBRARIES, "<"))


class _Entries:
    """What os.scandir returns."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def close(self, *error: object) -> None:
        self._entries = iter(())

    __exit__ = close


def watch_listings(*, reverse: bool) -> None:
    """Note where the user's code lists folders. Another file system may give the entries in another order."""
    listdir, scandir = os.listdir, os.scandir

    def ordered(entries: list[Any]) -> list[Any]:
        callers = reversed(traceback.extract_stack()[:-2])
        caller = next((f for f in callers if _is_own(f.filename) or f.filename.startswith(_SAMESTEP)), None)
        if (
            caller
            and _is_own(caller.filename)
            and not any(word in (caller.line or "") for word in ("sorted(", "import "))
        ):
            _listing_places[f"{caller.filename}, line {caller.lineno}"] = None
        return entries[::-1] if reverse else entries

    def scan(*args: Any, **kwargs: Any) -> _Entries:
        with scandir(*args, **kwargs) as entries:
            return _Entries(ordered(list(entries)))

    os.listdir = lambda *args, **kwargs: ordered(listdir(*args, **kwargs))  # type: ignore[assignment]
    os.scandir = scan  # type: ignore[assignment]
    if globber := getattr(sys.modules.get("glob"), "_StringGlobber", None):  # Python 3.13's pathlib holds on to it
        globber.scandir = staticmethod(scan) if globber.scandir is scandir else globber.scandir


def survey(job: "Job") -> Survey:
    roots = {"task": job.task, "train": job.train, "val": job.val, "collate": job.collate}
    for name, module in list(sys.modules.items()):
        if (
            _is_own(vars(module).get("__file__") if isinstance(module, types.ModuleType) else None)
            and "main__" not in name
        ):
            roots |= {f"{name}.{key}": value for key, value in vars(module).items() if not key.startswith("__")}
    seen: set[int] = set()
    return {name: found for root, value in roots.items() for name, found in _walk(root, value, seen, _DEEPEST)}


def _walk(name: str, value: Any, seen: set[int], depth: int) -> Iterator[tuple[str, tuple[bool, object]]]:
    import numpy as np
    import torch

    if isinstance(value, int | float | str | bytes | None):
        yield name, (False, repr(value))
        return
    if id(value) in seen or not depth or isinstance(value, types.ModuleType | torch.nn.Parameter):
        return
    seen.add(id(value))
    if (state := _generator_state(value)) is not None:
        yield name, (True, state)
    elif isinstance(value, torch.Tensor | np.ndarray | np.generic):
        sample = value.detach().cpu().flatten()[:4096] if isinstance(value, torch.Tensor) else value.flat[:4096]
        yield name, (False, hashlib.sha256(repr(sample.tolist()).encode()).digest())
    else:
        if isinstance(value, list | tuple | set | dict | deque):
            yield name, (False, len(value))
        for ending, member in _members(value):
            yield from _walk(name + ending, member, seen, depth - 1)


def _generator_state(value: Any) -> str | None:
    import numpy as np
    import torch

    if isinstance(value, torch.Generator) and value is not torch.default_generator:
        return repr(value.get_state().tolist())
    if isinstance(value, np.random.Generator | np.random.RandomState) and value is not np.random.mtrand._rand:
        return repr(value.get_state() if isinstance(value, np.random.RandomState) else value.bit_generator.state)
    is_private = isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)
    return repr(value.getstate()) if is_private and value is not random._inst else None  # type: ignore[attr-defined]


def _members(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f"[{key!r}]", value[key]) for key in list(value)[:_MOST_ITEMS]]
    if isinstance(value, list | tuple | deque):
        return [(f"[{number}]", item) for number, item in zip(range(_MOST_ITEMS), value, strict=False)]
    if isinstance(value, type | types.FunctionType) and not _is_own(
        getattr(sys.modules.get(value.__module__), "__file__", None)
    ):
        return []
    members = dict(getattr(value, "__dict__", {}))
    if isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        members |= {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
    if isinstance(children := members.pop("_modules", None), dict):
        members = {key: item for key, item in (members | children).items() if key not in _NOT_THE_USERS}
    return [(f".{key}", member) for key, member in members.items() if not str(key).startswith("__")]


def name_suspects(before: Survey, after: Survey) -> dict[str, list[str]]:
    changed = {name: is_generator for name, (is_generator, _) in after.items() if before.get(name) != after[name]}
    outermost = [name for name in changed if not any(name.startswith((f"{other}[", f"{other}.")) for other in changed)]
    return {
        "generators": [name for name, is_generator in changed.items() if is_generator],
        "state": [name for name in outermost if not changed[name]],
        "listings": list(_listing_places),
    }
