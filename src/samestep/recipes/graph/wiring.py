"""`in` and `out`: which state names a part is called with, and under which its result is kept."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import samestep
from samestep.kit import suggest
from samestep.recipes.graph.checking import named
from samestep.recipes.graph.entries import InKey, OutKey


@dataclass(frozen=True)
class Inputs:
    positional: tuple[str, ...]
    keywords: dict[str, str]
    key: str
    """Where they stand in the config."""

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.positional, *self.keywords.values())

    def bound_to(self, parameters: Sequence[inspect.Parameter], owner: str) -> "Inputs":
        """Checked against a call's parameters. Those that take no position are given the surplus by keyword."""
        kinds = {parameter.kind for parameter in parameters}
        declared, keywords = named(parameters), dict(self.keywords)
        slots = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        count = len(self.positional) if inspect.Parameter.VAR_POSITIONAL in kinds else len(slots)
        later = [name for name, p in declared.items() if p.kind == p.KEYWORD_ONLY]
        takes = ", ".join([*(p.name for p in slots), *later]) or "nothing"
        if len(self.positional) > count + len(later):
            raise samestep.InputError(f"these are too many for {owner}, which takes {takes}.", key=self.key)
        keywords |= zip(later, self.positional[count:], strict=False)
        for name in keywords:
            if name not in declared and inspect.Parameter.VAR_KEYWORD not in kinds:
                raise samestep.InputError(f"{owner} takes no '{name}'. {suggest(name, declared)}", key=self.key)
        for parameter in [*slots[len(self.positional) :], *(declared[name] for name in later)]:
            if parameter.default is parameter.empty and parameter.name not in keywords:
                text = f"{owner} takes {takes}, and nothing is given for '{parameter.name}'."
                raise samestep.InputError(text, key=self.key)
        return Inputs(self.positional[:count], keywords, self.key)


def read_inputs(given: InKey, parameters: Sequence[inspect.Parameter], owner: str, key: str) -> Inputs:
    if given is None:
        needed = [p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        return Inputs(tuple(parameter.name for parameter in needed), {}, key).bound_to(parameters, owner)
    positional = () if isinstance(given, dict) else (given,) if isinstance(given, str) else tuple(given)
    return Inputs(positional, given if isinstance(given, dict) else {}, f"{key}.in").bound_to(parameters, owner)


class Output(NamedTuple):
    name: str
    entry: str
    """Its key, if the result is a dict."""
    position: int | None
    """Its place, if the result is a tuple."""


@dataclass(frozen=True)
class Outputs:
    picks: tuple[Output, ...]
    is_whole: bool
    """One name for the result as it is, even if that is a tuple."""
    key: str

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(pick.name for pick in self.picks)

    def take(self, result: Any) -> dict[str, Any]:
        if self.is_whole:
            name, entry, _ = self.picks[0]
            return {name: result[entry] if isinstance(result, Mapping) and entry in result else result}
        parts = result if isinstance(result, tuple | list) else (result,)
        taken = {}
        for name, entry, position in self.picks:
            if isinstance(result, Mapping):
                if entry not in result:
                    raise samestep.InputError(
                        f"the result has no '{entry}'. {suggest(entry, map(str, result))}", key=self.key
                    )
                taken[name] = result[entry]
            elif position is None or position >= len(parts):
                raise samestep.InputError(
                    f"the result is {len(parts)} unnamed value(s), and none is there for '{name}'.", key=self.key
                )
            else:
                taken[name] = parts[position]
        return taken


def read_outputs(given: OutKey, declared: Sequence[str], fallback: str | None, key: str) -> Outputs:
    """`declared` are the part's own names for its results, and `fallback` stands in if there are none."""
    declared = [declared] if isinstance(declared, str) else list(declared)
    key = key if given is None else f"{key}.out"
    if given is None:
        given = (declared[0] if len(declared) == 1 else list[str | None](declared)) or fallback or []
    if isinstance(given, dict):
        pairs = list(given.items())
    else:
        names = [given] if isinstance(given, str) else given
        # A part's own name means that result wherever it stands; any other is the result at its position.
        entries = [declared[n] if n < len(declared) and name not in declared else name for n, name in enumerate(names)]
        pairs = [(entry or "", name or "") for entry, name in zip(entries, names, strict=True)]
    picks = []
    for number, (entry, name) in enumerate(pairs):
        position = declared.index(entry) if entry in declared else None if isinstance(given, dict) else number
        picks += [Output(name, entry, position)] if name else []
    return Outputs(tuple(picks), isinstance(given, str) and len(declared) < 2 and bool(picks), key)
