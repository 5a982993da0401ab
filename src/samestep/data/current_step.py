"""The step that a sample is read for. A loader works ahead, so it cannot ask the task."""

import contextlib
from collections.abc import Iterator

from samestep.errors import InputError

_step: int | None = 0


def current_step() -> int:
    """In `__getitem__`, a transform or `collate`: the `task.step` at which this sample is used. 0 outside a run."""
    if _step is None:
        raise InputError(
            "current_step() has no answer inside a stream, whose samples are read before their step is known. "
            "Call it in the job's collate."
        )
    return _step


def set_current_step(step: int | None) -> None:
    global _step
    _step = step


@contextlib.contextmanager
def at_step(step: int | None) -> Iterator[None]:
    earlier = _step
    set_current_step(step)
    try:
        yield
    finally:
        set_current_step(earlier)
