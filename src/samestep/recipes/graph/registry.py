"""From a part's `type` to its class or function. Nothing is imported until it is used."""

import functools
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import samestep
from samestep.recipes.graph.checking import hint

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
        raise samestep.InputError(
            f"'{type_}' is none of the built-in {kind}. {hint(type_, built_in)} Your own is written file.py:name.",
            key=key,
        )
    module = _import_file(Path(home), key) if home.endswith(".py") else _import_module(home, key)
    found = getattr(module, name, None)
    if not callable(found):
        own = [word for word, value in vars(module).items() if callable(value) and not word.startswith("_")]
        raise samestep.InputError(f"{home} has no class or function '{name}'. {hint(name, own[-40:])}", key=key)
    return found


def _import_module(name: str, key: str) -> ModuleType:
    if not all(map(str.isidentifier, name.split("."))):
        raise samestep.InputError(f"'{name}' is no module's name. A file is written {name}.py.", key=key)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # it was found; one of its own imports was not
        raise samestep.InputError(f"no module '{name}' is installed. A file is written {name}.py.", key=key) from None


def _import_file(file: Path, key: str) -> ModuleType:
    """As a script would be run: the modules beside it can be imported, and loader workers can find its classes."""
    if not file.is_file():
        raise samestep.InputError(f"there is no file {file}. A path in a config is relative to that config.", key=key)
    file = file.resolve()
    if str(file.parent) not in sys.path:
        sys.path.insert(0, str(file.parent))
    for name in (file.stem, f"{file.stem}_{hashlib.sha256(bytes(file)).hexdigest()[:8]}"):
        if name not in sys.modules:
            break
        if getattr(sys.modules[name], "__file__", None) == str(file):
            return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
