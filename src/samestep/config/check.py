"""From a draft to a checked config, with errors that give the place, the key and the fix."""

import typing
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from pydantic import BaseModel, ValidationError

from samestep.config.draft import Draft
from samestep.config.schema import Config
from samestep.errors import InputError, suggest
from samestep.fileio.places import is_url
from samestep.fileio.yaml_text import KeyPath
from samestep.settings import SettingError

_MOST_PROBLEMS = 8
_UNKNOWN = ("extra_forbidden", "unexpected_keyword_argument", "invalid_key")


def check_config(draft: Draft) -> Config:
    values = dict(draft.values)
    start = values.get("init_from")
    if isinstance(start, str):
        values["init_from"] = draft.absolute(("init_from",), start)
    elif isinstance(start, dict) and isinstance(start.get("path"), str):
        values["init_from"] = {**start, "path": draft.absolute(("init_from", "path"), start["path"])}
    saving = values.get("checkpoint")
    if isinstance(saving, dict) and isinstance(mirror := saving.get("mirror"), str | PurePath):
        place = mirror if is_url(str(mirror)) else draft.absolute(("checkpoint", "mirror"), str(mirror))
        values["checkpoint"] = {**saving, "mirror": str(place)}
    board = values["log"].get("tensorboard") if isinstance(values.get("log"), dict) else None
    if isinstance(board, dict) and isinstance(board.get("dir"), str):
        if is_url(board["dir"]):
            place = draft.place(("log", "tensorboard", "dir"))
            raise InputError(f"{place}: log.tensorboard.dir: expected a local folder, not the URL {board['dir']}.")
        folder = draft.absolute(("log", "tensorboard", "dir"), board["dir"])
        values["log"] = {**values["log"], "tensorboard": {**board, "dir": folder}}
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        raise explain(error, Config, draft) from None


def explain(error: ValidationError, model: type[BaseModel], draft: Draft, under: KeyPath = ()) -> InputError:
    problems: dict[KeyPath, str] = {}
    for problem in error.errors(include_url=False):
        path, text = _read_problem(problem, model, draft, under)
        problems.setdefault(path, f"{draft.place(path)}: {'.'.join(map(str, path))}: {text}")
    lines = list(problems.values())
    if len(lines) > _MOST_PROBLEMS:
        lines[_MOST_PROBLEMS:] = [f"... and {len(lines) - _MOST_PROBLEMS} more."]
    return InputError("\n".join(lines))


def _read_problem(problem: Any, model: type[BaseModel], draft: Draft, under: KeyPath) -> tuple[KeyPath, str]:
    path: KeyPath = (*under, *problem["loc"])
    cause = problem.get("ctx", {}).get("error")
    if problem["type"] in _UNKNOWN:
        return path, f"unknown key. {_nearest_key(model, problem['loc'])}"
    if problem["type"] == "missing":
        return path, f"this is needed. Add it to the config, or give {'.'.join(map(str, path))}=VALUE."
    path = _given_part(path, draft.values)
    if isinstance(cause, SettingError):
        return (*path, *cause.key.split(".")), f"{cause}".rstrip(".") + "."
    return path, expectation(problem, problem["input"])


def expectation(problem: Any, given: Any) -> str:
    """One of pydantic's problems as a sentence."""
    expected = str(problem.get("ctx", {}).get("error") or problem["msg"].replace("Input should be", "expected"))
    if problem["type"] in ("model_type", "dict_type", "model_attributes_type"):
        expected = "expected a mapping, such as {key: value}"
    found = repr(given)
    return f"{expected.rstrip('.')}; found {found if len(found) < 60 else found[:57] + '...'}."


def _given_part(path: KeyPath, values: Any) -> KeyPath:
    """Cut off what pydantic adds to a key's path, such as the member of a union that it tried."""
    for length, name in enumerate(path):
        if not (name in values if isinstance(values, dict) else isinstance(values, list) and isinstance(name, int)):
            return path[:length] or path
        values = values[name]
    return path


def _nearest_key(model: type[BaseModel], location: KeyPath) -> str:
    *parents, unknown = location
    holder = model
    for name in parents:
        if name in _fields(holder):
            holder = next(models_in(_fields(holder)[str(name)].annotation), holder)
    if holder is model and not parents:
        # A right name at the wrong level, such as `lr` for `optimizer.lr`.
        for section, info in _fields(model).items():
            if any(unknown in _fields(inner) for inner in models_in(info.annotation)):
                return f"Did you mean '{section}.{unknown}'?"
    return suggest(str(unknown), _fields(holder))


def _fields(model: type[BaseModel]) -> dict[str, Any]:
    return {info.alias or name: info for name, info in model.model_fields.items()}


def models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if typing.get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from models_in(argument)
