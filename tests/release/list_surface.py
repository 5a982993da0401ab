"""Writes what samestep offers to programs as JSON: each name, with its arguments and their defaults.

Usage: list_surface.py FILE
"""

import enum
import importlib
import inspect
import json
import sys
from pathlib import Path

import typer

import samestep
from samestep.cli import main
from samestep.cli.compat import _own_flags
from samestep.compat.translation import Flags
from samestep.config import presets, reference
from samestep.recipes.graph import parts, registry

surface = {}


def add_function(name, function):
    surface[name] = None
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return
    for position, parameter in enumerate(parameters):
        default = parameter.default
        is_plain = isinstance(default, bool | int | float | str | None)
        surface[f"{name}({parameter.name})"] = {
            "position": None if parameter.kind == parameter.KEYWORD_ONLY else position,
            "default": "required" if default is parameter.empty else default if is_plain else "some",
        }


def add_class(name, kind):
    add_function(name, kind)
    for base in kind.__mro__[1:]:
        if not base.__module__.startswith("samestep"):
            surface[f"{name} is a {base.__name__}"] = None
    for base in (base for base in kind.__mro__ if base.__module__.startswith("samestep")):
        for member in (member for member in vars(base) if not member.startswith("_")):
            add_function(f"{name}.{member}", getattr(kind, member))


def add_command(name, command):
    surface[name] = None
    for parameter in command.params:
        for flag in parameter.opts:
            surface[f"{name} {flag}"] = {"default": str(parameter.default), "required": parameter.required}
    for word, inner in getattr(command, "commands", {}).items():
        add_command(f"{name} {word}", inner)


def add_flags(name, flags):
    surface.update({f"samestep compat {name} {flag}": None for flag in flags._option_string_actions})


def add_settings(name, schema):
    for key, inner in schema.get("properties", {}).items():
        surface[f"{name}{key}"] = inner.get("default")
        add_settings(f"{name}{key}.", inner)
    for choice in [*schema.get("enum", ()), *([schema["const"]] if "const" in schema else [])]:
        surface[f"{name}={choice}"] = None
    for inner in [*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")]:
        if isinstance(inner, dict):
            add_settings(name, inner)


class Listed(Exception):
    pass


def list_instead(flags, *arguments):
    add_flags(script, flags)
    raise Listed


for name in samestep.__all__:
    (add_class if inspect.isclass(getattr(samestep, name)) else add_function)(name, getattr(samestep, name))
for name in ("Part", "Network", "Injector", "Loss", "Evaluator", "Dataset"):
    add_class(f"graph.parts.{name}", getattr(parts, name))
for kind, names in registry.catalog().items():
    for name in names:
        add_function(f"graph {kind} {name}", registry.find(kind, name, ""))

add_command("samestep", typer.main.get_command(main.app))
for name, choices in vars(main).items():
    if isinstance(choices, enum.EnumType):
        surface.update({f"choice {name}={choice}": None for choice in choices})
add_command("samestep graph", typer.main.get_command(main.graph))
for recipe in presets.recipes_with_commands():
    commands = importlib.import_module(f"samestep.recipes.{recipe}.commands")
    add_command(f"samestep {recipe}", typer.main.get_command(commands.app))
add_flags("NAME", _own_flags())
Flags.parse_known_args = list_instead
for script in ("sagemaker", "autodeeplab", "deepcam", "dlas", "simpl"):
    try:  # noqa: SIM105
        importlib.import_module(f"samestep.compat.{script}").translate([], 1)
    except Listed:
        pass

add_settings("setting ", json.loads(reference.json_schema()))
surface.update({f"preset {name}": None for name in presets.preset_names()})
for recipe in presets.recipe_names():
    add_function(f"recipe {recipe}", importlib.import_module(f"samestep.recipes.{recipe}.recipe").build)
    serving = importlib.import_module(f"samestep.recipes.{recipe}.serving")
    add_function(f"predict {recipe}", serving.predictor)
    add_function(f"export {recipe}", serving.exports)

Path(sys.argv[1]).write_text(json.dumps(surface, indent=1))
