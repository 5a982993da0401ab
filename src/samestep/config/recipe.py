"""Finding a recipe's function, and checking `options` against its signature."""

import hashlib
import importlib
import importlib.util
import inspect
import logging
import os
import sys
import typing
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import ConfigDict, Field, ValidationError, create_model
from pydantic_core import PydanticSerializationError, to_jsonable_python

from samestep.config.check import explain
from samestep.config.draft import Draft
from samestep.config.presets import recipe_names
from samestep.errors import InputError, suggest
from samestep.fileio.yaml_text import KeyPath

logger = logging.getLogger(__name__)

_FORMS = "a built-in name, my_task.py:build or package.module:function"
_PATH_NAMES = ("data", "path", "folder", "weights")
_PATH_ENDINGS = ("_data", "_dir", "_path", "_file")


def locate_recipe(recipe: str | None, draft: Draft) -> str:
    """The recipe with its file's path made absolute. Imports nothing."""
    place = draft.place(("recipe",))
    if not recipe:
        raise InputError(f"{place}: recipe: this is needed. It is {_FORMS}.")
    if recipe in recipe_names():
        return recipe
    target, _, function = recipe.rpartition(":") if not recipe.endswith(".py") else (recipe, "", "build")
    if not target or not function.isidentifier():
        raise InputError(f"{place}: recipe: '{recipe}' is not {_FORMS}. {suggest(recipe, recipe_names())}")
    if not target.endswith(".py"):
        return recipe
    file = draft.absolute(("recipe",), target)
    if not file.is_file():
        raise InputError(f"{place}: recipe: there is no file {file}. A path in a config is relative to that config.")
    return f"{file}:{function}"


def import_recipe(recipe: str, draft: Draft) -> Callable[..., Any]:
    place = draft.place(("recipe",))
    target, _, name = recipe.rpartition(":") if ":" in recipe else (f"samestep.recipes.{recipe}.recipe", "", "build")
    if not target.endswith(".py"):
        sys.path.extend(folder for folder in (str(draft.folder), str(Path.cwd())) if folder not in sys.path)
    module = import_file(Path(target)) if target.endswith(".py") else import_module(target)
    if module is None:
        raise InputError(f"{place}: recipe: no module '{target}' is installed, or beside the config.")
    function = getattr(module, name, None)
    if not callable(function):
        own = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise InputError(f"{place}: recipe: {target} has no function '{name}'. {suggest(name, own)}")
    return function


def import_module(name: str) -> ModuleType | None:
    """None if there is no such module."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # it was found; one of its own imports was not
        return None


def import_file(file: Path) -> ModuleType:
    """As a script would be run: modules beside it can be imported, and loader workers can find its classes."""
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


def check_options(function: Callable[..., Any], draft: Draft, skip: int = 0) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments to call the recipe with, and the same as plain values with the defaults, for the record.

    The first `skip` parameters are the caller's to give.
    """
    given = {
        name: _absolute(value, ("options", name), draft) if isinstance(value, dict) else value
        for name, value in (draft.values.get("options") or {}).items()
    }
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    types = {parameter.name: _option_type(function, parameter) for parameter in named}
    for origin, (candidates, folder) in draft.offers.items():
        taker = next((name for name in candidates if name in types), None)
        if taker is None:
            logger.warning(
                "The recipe has no option called %s, so it is not given %s.", " or ".join(candidates), origin
            )
        elif ("options", taker) not in draft.overrides:
            given[taker] = folder
    for name, declared in types.items():
        # `options.data=2024` names a folder.
        choices = {getattr(choice, "__origin__", choice) for choice in typing.get_args(declared)}  # without limits
        wants_text = bool({str, Path} & {declared, *choices})
        if wants_text and type(given.get(name)) in (int, float) and not {int, float} & choices:
            given[name] = draft.overrides.get(("options", name), str(given[name]))
    # Numbered fields with aliases, since an option may be called `json`, `copy` or `model_config`.
    fields: dict[str, Any] = {
        f"option_{number}": (types[p.name], Field(... if p.default is p.empty else None, alias=p.name))
        for number, p in enumerate(named)
    }
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
    rules = ConfigDict(extra="allow" if takes_any else "forbid", arbitrary_types_allowed=True)
    model = create_model("Options", __config__=rules, **fields)
    try:
        checked = model.model_validate(given)
    except ValidationError as error:
        raise explain(error, model, draft, under=("options",)) from None
    values = {p.name: getattr(checked, key) for key, p in zip(fields, named, strict=True) if p.name in given}
    for name, value in values.items():
        if isinstance(given[name], bool) and type(value) in (int, float):  # `random_crop=true` would be 1: no crop
            raise draft.locate(InputError(f"expected a number, not {str(given[name]).lower()}.", key=f"options.{name}"))
    arguments = {name: _absolute(value, ("options", name), draft) for name, value in {**given, **values}.items()}
    record = {}
    defaults = {p.name: p.default.resolve() if isinstance(p.default, Path) else p.default for p in named}
    for name, value in (defaults | arguments).items():
        try:
            record[name] = to_jsonable_python(value, by_alias=True)
        except PydanticSerializationError:
            if name in given:
                record[name] = given[name]
    return arguments, record


def declared_type(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    if parameter.annotation is parameter.empty:
        # Unannotated, only a switch is safe to infer: `scale=1` may well take 0.5.
        return bool if isinstance(parameter.default, bool) else Any
    holder = type("Holder", (), {"__annotations__": {"value": parameter.annotation}})
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    try:
        return typing.get_type_hints(holder, scope, scope, include_extras=True)["value"]
    except (NameError, TypeError, SyntaxError):  # imported for type checkers only, or no type at all
        return Any


def _option_type(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    declared = declared_type(function, parameter)
    return declared | None if parameter.default is None and declared is not Any else declared


def _absolute(value: Any, path: KeyPath, draft: Draft) -> Any:
    if isinstance(value, Path):
        return draft.absolute(path, value)
    if isinstance(value, list):
        return [_absolute(item, (*path, position), draft) for position, item in enumerate(value)]
    if type(value) is dict:
        return {name: _absolute(item, (*path, name), draft) for name, item in value.items()}
    if not isinstance(value, str) or not value or "\0" in value:
        return value
    name = next(str(part) for part in reversed(path) if not isinstance(part, int))
    file, _, member = value.rpartition(":")
    if not (file.endswith(".py") and member.isidentifier()):
        file, member = value, ""
    if member or name in _PATH_NAMES or name.endswith(_PATH_ENDINGS):
        candidate = draft.absolute(path, file)
        if os.path.exists(candidate):  # noqa: PTH110 (never raises)
            return f"{candidate}:{member}" if member else str(candidate)
    return value
