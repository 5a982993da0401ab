"""Choosing parameters or modules by name."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from samestep.errors import InputError, abridge


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A pattern is a shell-style one, or the name of a module, which stands for everything in it."""
    return any(fnmatchcase(name, pattern) or name.startswith(f"{pattern}.") for pattern in patterns)


def check_patterns(names: Sequence[str], patterns: Iterable[str], key: str, kind: str) -> None:
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in names):
            raise InputError(f"{key}: '{pattern}' matches no {kind}. They are: {abridge(names, 12) or 'none'}.")


def outermost(names: Sequence[str], patterns: Sequence[str], key: str) -> list[str]:
    """The modules that match and lie in no other that does. `names` lists parents before their children."""
    check_patterns(names, patterns, key, "module")
    chosen: list[str] = []
    for name in names:
        if matches(name, patterns) and not (chosen and name.startswith(f"{chosen[-1]}.")):
            chosen.append(name)
    return chosen
