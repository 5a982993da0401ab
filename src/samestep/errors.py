"""Expected failures, and the exit status that each stands for."""

import difflib
import os
import traceback
from collections.abc import Iterable

FINISHED, FAILED, BAD_INPUT, STOPPED = 0, 1, 2, 75


class InputError(Exception):
    """Bad settings or input. The message names the cause and the fix; the command exits with status 2.

    Given the dotted `key` of the setting at fault, the command also says where in the config that stands.
    """

    def __init__(self, text: str = "", key: str | None = None) -> None:
        super().__init__(f"{key}: {text}" if key else text)
        self.key = key


class RunError(Exception):
    """The run cannot go on. The message names the cause and the fix; the command exits with status 1."""


class SampleError(Exception):
    """Raised by a data set for a sample that it cannot read, so that the file is named."""

    def __init__(self, filename: str | os.PathLike[str], reason: str) -> None:
        super().__init__(filename, reason)
        self.filename = os.fspath(filename)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.filename}: {self.reason}"


class Stopped(SystemExit):
    """A signal or the time limit stopped the run, and it was saved. Uncaught, it ends the program with status 75."""

    def __init__(self) -> None:
        super().__init__(STOPPED)


def exit_status(error: BaseException) -> int:
    return BAD_INPUT if isinstance(error, InputError) else FAILED


def describe(error: BaseException) -> str:
    """An expected error is its message; any other is a fault in some code, and keeps its traceback."""
    if isinstance(error, InputError | RunError | SampleError):
        return str(error)
    lines = traceback.format_exception(error)
    return f"{traceback.format_exception_only(error)[0].strip()}\n\n{''.join(lines).rstrip()}"


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest valid word, or lists them when none is near."""
    choices = list(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.6)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Valid here: {abridge(choices, 40)}." if choices else "Nothing is valid here."


def abridge(items: Iterable[object], most: int = 5) -> str:
    words = [str(item) for item in items]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")
