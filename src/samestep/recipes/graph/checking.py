"""Errors that carry their key in the config, and values checked against a type or a signature."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

import samestep
from samestep.kit import declared_type, expectation, suggest

Model = TypeVar("Model", bound=BaseModel)


def unknown_key(key: str, name: object, choices: Iterable[str]) -> samestep.InputError:
    return samestep.InputError(f"unknown key. {suggest(str(name), choices)}", key=f"{key}.{name}")


@contextlib.contextmanager
def errors_at(key: str) -> Iterator[None]:
    """A part does not know where it stands in the config, so its errors are given their place here."""
    try:
        yield
    except samestep.InputError as error:
        if error.key is not None and error.key.startswith("options."):
            raise
        text = str(error).removeprefix(f"{error.key}: ")
        raise samestep.InputError(text, key=f"{key}.{error.key}" if error.key else key) from None


def checked_value(declared: Any, value: Any, key: str) -> Any:
    adapter = TypeAdapter(tuple[declared], config=ConfigDict(arbitrary_types_allowed=True))
    try:
        checked = adapter.validate_python((value,))[0]
    except ValidationError as error:
        raise _explained(error, value, key, skip=1) from None
    if isinstance(value, bool) and type(checked) in (int, float):
        raise samestep.InputError(f"expected a number, not {str(value).lower()}.", key=key)
    return checked


def keys_of(model: type[BaseModel]) -> list[str]:
    return [field.alias or name for name, field in model.model_fields.items()]


def checked_model(model: type[Model], values: Mapping[str, Any], key: str) -> Model:
    for name in values:
        if name not in keys_of(model):
            raise unknown_key(key, name, keys_of(model))
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise _explained(error, values, key, skip=0) from None


def _explained(error: ValidationError, given: Any, key: str, skip: int) -> samestep.InputError:
    problem = error.errors(include_url=False)[0]
    for name in problem["loc"][skip:]:
        in_list = isinstance(given, list) and isinstance(name, int) and name < len(given)
        if in_list or (isinstance(given, Mapping) and name in given):  # or pydantic names the member of a union
            given, key = given[name], f"{key}.{name}"
    if problem["type"] == "missing":
        lacking = problem["loc"][-1]
        text = f"it needs the key '{lacking}'." if isinstance(lacking, str) else "the list is too short."
        return samestep.InputError(text, key=key)
    if problem["type"] == "extra_forbidden":
        return samestep.InputError("unknown key.", key=key)
    return samestep.InputError(expectation(problem, given), key=key)


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """With their annotations resolved. One that does not tell its signature, as in C, is taken to accept anything."""
    is_bare_module = inspect.isclass(function) and function.__init__.__qualname__ == "Module.__init__"
    try:
        parameters = [] if is_bare_module else list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return parameters_of(lambda *arguments, **keywords: None)
    defined = function.__init__ if inspect.isclass(function) else function
    return [parameter.replace(annotation=declared_type(defined, parameter)) for parameter in parameters]


def named(parameters: Iterable[inspect.Parameter]) -> dict[str, inspect.Parameter]:
    """Those that can be given by keyword."""
    return {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def unbound_parameters(parameters: Iterable[inspect.Parameter], keywords: Collection[str]) -> list[inspect.Parameter]:
    """Those that remain once `keywords` are fixed. Any that follow a fixed one can be given by keyword only."""
    left, by_keyword = [], False
    for parameter in parameters:
        has_position = parameter.kind == parameter.POSITIONAL_OR_KEYWORD
        if parameter.name in keywords:
            by_keyword |= has_position
        else:
            left.append(parameter.replace(kind=parameter.KEYWORD_ONLY) if by_keyword and has_position else parameter)
    return left
