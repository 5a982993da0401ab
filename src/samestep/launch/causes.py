"""Errors whose cause is the machine's limits or a library's version get a message that says so."""

import contextlib
import importlib.metadata
import re
import traceback
import types
from collections.abc import Iterator

from samestep.errors import RunError
from samestep.launch.limits import name_limit
from samestep.parallel.world import with_marks_of

_LIBRARIES = ("torch", "torchmetrics")


def _gone_from(error: BaseException) -> str | None:
    """The library of which samestep itself has asked for a private name in vain."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
    if frames and frames[-1].f_code.co_name == "__getattr__":  # a module's own way to say that it has no such name
        packages.pop()
    if packages[-1:] != ["samestep"] or not re.search(r"['.]_[a-zA-Z]", str(error)):
        return None
    if isinstance(error, ImportError):
        homes = [error.name or ""]
    elif isinstance(error, AttributeError):
        owner = error.obj
        kinds = (owner if isinstance(owner, type) else type(owner)).__mro__
        homes = [owner.__name__] if isinstance(owner, types.ModuleType) else [kind.__module__ for kind in kinds]
    else:
        return None
    return next((library for home in homes if (library := home.partition(".")[0]) in _LIBRARIES), None)


@contextlib.contextmanager
def naming_causes() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if library := _gone_from(error):
            text = (
                f"{library} {importlib.metadata.version(library)} lacks a private part that samestep uses: {error}.\n"
                f"Upgrade samestep, or install a version of {library} that its README lists as tried."
            )
        elif (limit := name_limit(error)) and limit not in str(error):
            text = f"{error}\n{limit}"
        else:
            raise
        raise with_marks_of(error, RunError(text)) from None
