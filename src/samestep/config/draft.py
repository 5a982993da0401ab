"""Settings as the user gave them: not yet checked, and each remembered with the place that it came from."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from samestep.config.presets import find_preset, preset_names
from samestep.errors import InputError, suggest
from samestep.fileio import yaml_text
from samestep.fileio.yaml_text import KeyPath
from samestep.optim.settings import BUILT_IN_OPTIMIZERS, OPTIMIZER_KEYS, SCHEDULE_KEYS, SCHEDULES

_OTHER_LENGTH = {"epochs": "steps", "steps": "epochs"}
_KINDS = {"optimizer": (BUILT_IN_OPTIMIZERS, OPTIMIZER_KEYS), "schedule": (SCHEDULES, SCHEDULE_KEYS)}
_BARE_VALUE_KEYS = {"optimizer": "name", "schedule": "name", "init_from": "path"}
_YAML_VALUE = re.compile(r"""[\[{"'].*|[-+.]?\w[\w.+-]*|~|""", re.DOTALL)


@dataclass
class Draft:
    values: dict[str, Any]
    source: str = "the config"
    folder: Path = field(default_factory=Path.cwd)
    """Where the relative paths in `source` start."""
    lines: dict[KeyPath, int] = field(default_factory=dict)
    overrides: dict[KeyPath, str] = field(default_factory=dict)
    """The text that was typed for each overridden key."""
    override_place: str = "command line"
    offers: dict[str, tuple[list[str], str]] = field(default_factory=dict)
    """Folders from the platform, each with the options that could take it, in order of preference."""
    preset: str | None = None

    def place(self, path: KeyPath) -> str:
        """Where this key, or the nearest one around it, was given."""
        if self.is_overridden(path) or (
            path not in self.lines and any(key[: len(path)] == path for key in self.overrides)
        ):
            return self.override_place
        for length in range(len(path), 0, -1):
            if path[:length] in self.lines:
                return f"{self.source}, line {self.lines[path[:length]]}"
        return self.source

    def locate(self, error: Exception) -> Exception:
        """The error, with the place of the key that it is about."""
        if not isinstance(error, InputError) or error.key is None:
            return error
        path = tuple(int(name) if name.isdecimal() else name for name in error.key.split("."))
        return InputError(f"{self.place(path)}: {error}")

    def absolute(self, path: KeyPath, value: str | Path) -> Path:
        """A path from the file is relative to the file; one from the command line, to the working folder."""
        start = Path.cwd() if self.is_overridden(path) else self.folder
        return (start / Path(value).expanduser()).resolve()

    def is_overridden(self, path: KeyPath) -> bool:
        return any(path[:length] in self.overrides for length in range(1, len(path) + 1))

    def override(self, assignment: str) -> None:
        key, equals, text = assignment.partition("=")
        if not equals or not all(key.split(".")):
            raise InputError(f"'{assignment}' is no setting. Write key=value, such as optimizer.lr=1e-3.")
        # Anything that does not look like YAML is text as typed: a path may hold ': ' or ' #'.
        value = yaml_text.parse(text, f"the value of {key}")[0] if _YAML_VALUE.fullmatch(text) else text
        self.set(key, value, text)

    def set(self, key: str, value: Any, text: str) -> None:
        holder: Any = self.values
        path: KeyPath = ()
        *parents, last = key.split(".")
        for name in parents:
            path = (*path, slot := self._slot(holder, name, key))
            child = holder[slot] if isinstance(holder, list) else holder.get(name)
            if isinstance(child, str) and name in _BARE_VALUE_KEYS and path[0] != "options":
                child = {_BARE_VALUE_KEYS[name]: child}
            holder[slot] = child if isinstance(child, dict | list) else {}
            holder = holder[slot]
        slot = self._slot(holder, last, key)
        if key == "options" and isinstance(value, dict):
            for name, item in value.items():
                self.set(f"options.{name}", item, str(item))
            return
        if key in _OTHER_LENGTH and value is not None:
            self.values.pop(_OTHER_LENGTH[key], None)
        if last == "name" and parents and parents[-1] in _KINDS and parents[0] != "options":
            self._drop_keys_of_other_kinds(holder, path, str(value).lower(), *_KINDS[parents[-1]])
        holder[slot] = value
        self.overrides[(*path, slot)] = text

    def _drop_keys_of_other_kinds(
        self, section: dict[str, Any], path: KeyPath, name: str, kinds: dict[str, Any], keys: tuple[str, ...]
    ) -> None:
        """`optimizer.name=adamw` on a file written for SGD means without that file's momentum."""
        if name != str(section.get("name")).lower():
            for key in keys:
                if key not in kinds.get(name, ("weight_decay",)) and (*path, key) not in self.overrides:
                    section.pop(key, None)

    @staticmethod
    def _slot(holder: Any, name: str, key: str) -> Any:
        if not isinstance(holder, list):
            return name
        if not name.isdecimal() or int(name) >= len(holder):
            raise InputError(
                f"command line: {key}: '{name}' is no position in a list of {len(holder)}, counted from 0."
            )
        return int(name)


def read_source(source: str, overrides: Iterable[str] = ()) -> Draft:
    """A YAML file, or the name of a preset."""
    path = Path(source).expanduser()
    preset = None if path.is_file() else find_preset(source)
    if preset is None and (not path.exists() or path.is_dir()):
        if path.is_dir():
            raise InputError(f"{source} is a folder. Name a YAML file, such as {path / 'config.yaml'}, or a preset.")
        hint = "" if path.suffix in (".yaml", ".yml") else " " + suggest(source, preset_names())
        raise InputError(f"'{source}' is neither a file nor a preset.{hint}")
    if path.suffix == ".py":
        raise InputError(f"{source} is code. Name a YAML file that holds 'recipe: {path.name}:build'.")
    label = f"preset {source}" if preset else source
    values, lines = yaml_text.parse(yaml_text.read_text(preset or path), label)
    if not isinstance(values, dict):
        found = "is empty" if values is None else "holds no 'key: value' lines"
        raise InputError(f"{label} {found}. A config starts with a line such as 'recipe: my_task.py:build'.")
    draft = Draft(
        values, label, Path.cwd() if preset else path.resolve().parent, lines, preset=source if preset else None
    )
    for assignment in overrides:
        draft.override(assignment)
    _locate_optimizers(draft, draft.values, ())
    if isinstance(serving := draft.values.get("serving"), str) and serving.endswith(".py"):
        draft.values["serving"] = str(draft.absolute(("serving",), serving))
    return draft


def _locate_optimizers(draft: Draft, section: Any, path: KeyPath) -> None:
    """Make the path in each optimiser's `file.py:Class` absolute."""
    members = section.items() if isinstance(section, dict) else enumerate(section) if isinstance(section, list) else ()
    for name, value in members:
        place = (*path, name)
        if not isinstance(value, str):
            if place[0] in ("optimizer", "phases"):
                _locate_optimizers(draft, value, place)
        elif "optimizer" in place and name in ("optimizer", "name"):
            file, _, member = value.rpartition(":")
            section[name] = f"{draft.absolute(place, file)}:{member}" if file.endswith(".py") else value
