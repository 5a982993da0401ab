"""From a part's `type` to its class or function. Nothing is imported until it is used."""

import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import samestep
from samestep.kit import import_file, import_module, suggest

KINDS = ("networks", "injectors", "losses", "datasets", "evaluators", "pictures", "predictors")


@functools.cache
def catalog() -> dict[str, dict[str, str]]:
    """Every built-in part, as `module:attribute`, by kind and name."""
    families = sorted(f".{file.parent.name}" for file in Path(__file__).parent.glob("*/catalog.py"))
    merged: dict[str, dict[str, str]] = {kind: {} for kind in KINDS}
    for family in ("", *families):
        for kind, parts in importlib.import_module(f"{__package__}{family}.catalog").PARTS.items():
            assert not merged[kind].keys() & parts.keys(), f"{family} repeats a name among the {kind}"
            merged[kind] |= parts
    return merged


def find(kind: str, type_: Any, key: str) -> Callable[..., Any]:
    """`type_` is a built-in name, `file.py:name` or `package.module:name`; from Python, also the thing itself."""
    if callable(type_):
        return type_
    built_in = catalog()[kind]
    home, _, name = built_in.get(type_, type_).rpartition(":") if isinstance(type_, str) else ("", "", "")
    if not home:
        text = f"'{type_}' is none of the built-in {kind}. {suggest(str(type_), built_in)}"
        raise samestep.InputError(f"{text} Your own is written file.py:name.", key=key)
    module = _import(home, key)
    found = getattr(module, name, None)
    if not callable(found):
        own = [word for word, value in vars(module).items() if callable(value) and not word.startswith("_")]
        raise samestep.InputError(f"{home} has no class or function '{name}'. {suggest(name, own[-40:])}", key=key)
    return found


def _import(home: str, key: str) -> ModuleType:
    if home.endswith(".py"):
        if not Path(home).is_file():
            text = f"there is no file {home}. A path in a config is relative to that config."
            raise samestep.InputError(text, key=key)
        return import_file(Path(home).resolve())
    if not all(map(str.isidentifier, home.split("."))):
        raise samestep.InputError(f"'{home}' is no module's name. A file is written {home}.py.", key=key)
    if (module := import_module(home)) is None:
        raise samestep.InputError(f"no module '{home}' is installed. A file is written {home}.py.", key=key)
    return module
