"""A DL-Art-School option file, read key by key, so that whatever was not understood can be named at the end."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from samestep.compat.values import place
from samestep.errors import InputError, suggest
from samestep.fileio import yaml_text
from samestep.fileio.yaml_text import KeyPath

NEEDED: Any = object()
Choice = TypeVar("Choice")

_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", list: "a list"}
_PLUGS = {
    "network": "a torch.nn.Module that takes the entry's other keys",
    "backbone": "a torch.nn.Module from images to vectors of its `num_features`",
    "data set": "a map-style data set of dicts that takes the entry's path as `data`, and its other keys",
    "loss": "a function whose parameter NAME gets the state that NAME_key names",
    "injector": "a function from the state under 'in' to that under 'out'",
}


@dataclass
class Report:
    warn: Callable[[str], None]
    is_first_form: bool = False
    """Whether the run began under the first release's translation, whose networks, data and rates it must keep."""
    problems: list[tuple[int, str]] = field(default_factory=list)

    def raise_problems(self) -> None:
        if self.problems:
            lines = [text for _, text in sorted(dict.fromkeys(self.problems))]
            raise InputError("The option file cannot be translated as it is.\n  " + "\n  ".join(lines))


class Section:
    def __init__(
        self, values: Mapping[Any, Any], path: KeyPath, source: tuple[str, dict[KeyPath, int]], report: Report
    ):
        self._values = {str(key): value for key, value in values.items() if value is not None}
        self._path, self._source, self.report = path, source, report
        self._asked: list[str] = []
        self._children: dict[str, Section] = {}

    @classmethod
    def read(cls, file: Path, report: Report) -> "Section":
        values, lines = yaml_text.parse(yaml_text.read_text(file), str(file))
        if not isinstance(values, dict):
            raise InputError(f"{file} is no option file: it must be a mapping with name, datasets, networks and steps.")
        return cls(values, (), (str(file), lines), report)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __bool__(self) -> bool:
        return bool(self._values)

    def get(self, key: str, kind: type = object, default: Any = None, least: float | None = None) -> Any:
        """After a problem it gives a stand-in, so that the rest of the file is still looked at."""
        self._asked.append(key)
        value = self._values.get(key, default)
        stand_in = default if default is not NEEDED else {int: 1, float: 1.0, str: "", list: []}.get(kind)
        if value is NEEDED:
            self.problem(key, "this is needed.")
        elif key not in self or kind is object:
            return value
        elif type(value) is not kind and (kind, type(value)) != (float, int):
            self.problem(key, f"expected {_KINDS[kind]}; found {value!r:.40}.")
        elif least is not None and value < least:
            self.problem(key, f"expected {least} or more; found {value}.")
        else:
            return value
        return stand_in

    def numbers(self, key: str, kind: type, default: Any = None) -> list[Any]:
        values = self.get(key, list, default) or []
        if all(type(value) in (kind, int) and value >= 0 for value in values):
            return values
        self.problem(key, f"expected a list in which each is {_KINDS[kind]}, 0 or more.")
        return []

    def names(self, key: str, default: Any = None) -> list[str]:
        """One name or a list of them."""
        value = self.get(key, object, default)
        names = [] if value is None else value if isinstance(value, list) else [value]
        if not all(isinstance(name, str) for name in names):
            self.problem(key, "only names can stand here.")
        return [name for name in names if isinstance(name, str)]

    def file(self, key: str, default: Any = None) -> str | None:
        """Relative to the working folder, as the script takes it."""
        paths = self.names(key, default)
        if len(paths) > 1:
            self.problem(key, "several have no counterpart. Give one folder that holds them, or links to them.")
        return place(paths[0]) if paths and "\0" not in paths[0] else None

    def renamed(self, **keys: str) -> dict[str, Any]:
        """The values of those keys that are there, under our names. The graph checks them."""
        return {ours: value for ours, theirs in keys.items() if (value := self.get(theirs)) is not None}

    def choose(self, key: str, known: Mapping[str, Choice], what: str, default: Any = NEEDED) -> Choice | None:
        """If there is no counterpart, the section's other keys are not worth a word."""
        name = self.get(key, str, default)
        if name not in known:
            if name:
                own = f" Supply it as {key}: file.py:Name, {_PLUGS[what]}." if what in _PLUGS else ""
                self.problem(key, f"the {what} '{name}' has no counterpart.{own} These have: {', '.join(known)}.")
            self.rest()
        return known.get(name)

    def own_code(self, key: str) -> str | None:
        """The key's value as the graph's `type`, if it is the user's file.py:Name."""
        source, _, member = self.get(key, str, "").rpartition(":")
        return f"{place(source)}:{member}" if source.endswith(".py") else None

    def form(self, **keys: Any) -> dict[str, Any]:
        """Options that give the script's own numbers, for all but a run that began without them."""
        return {} if self.report.is_first_form else keys

    def section(self, key: str) -> "Section":
        if key not in self._children:
            if not isinstance(values := self.get(key, object, {}), dict):
                self.problem(key, f"expected a mapping; found {values!r:.40}.")
                values = {}
            self._children[key] = Section(values, (*self._path, key), self._source, self.report)
        return self._children[key]

    def sections(self) -> Iterator[tuple[str, "Section"]]:
        return ((key, self.section(key)) for key in self._values)

    def rest(self) -> dict[str, Any]:
        """What has not been asked for so far."""
        rest = {key: value for key, value in self._values.items() if key not in self._asked}
        self._asked += rest
        return rest

    def skip(self, *keys: str) -> None:
        """Labels, which mean nothing to the script either."""
        self._asked += keys

    def without_effect(self, *keys: str, why: str) -> None:
        for key in keys:
            if self.get(key):
                self.warn(key, f"has no effect: {why}")

    def only(self, key: str, allowed: Collection[Any], why: str = "") -> None:
        """A key that is honoured at these values alone."""
        if key in self and (value := self.get(key)) not in list(allowed):
            values = " or ".join(str(choice).lower() for choice in allowed)
            self.problem(key, f"{value!r:.40} has no counterpart. {why or f'It must be {values}.'}")
        self.skip(key)

    def warn(self, key: str, text: str) -> None:
        self.report.warn(f"{'.'.join(map(str, (*self._path, key)))} {text}")

    def problem(self, key: str, text: str) -> None:
        (file, lines), path = self._source, (*self._path, key)
        line = next((lines[path[:length]] for length in range(len(path), 0, -1) if path[:length] in lines), 1)
        self.report.problems.append((line, f"{file}, line {line}: {'.'.join(map(str, path))}: {text}"))

    def finish(self) -> None:
        """The script passes over keys that it does not know, which has cost its users whole runs."""
        for key in [key for key in self._values if key not in self._asked]:
            self.problem(key, f"this key has no counterpart. {suggest(key, dict.fromkeys(self._asked))}")
        for child in self._children.values():
            child.finish()
