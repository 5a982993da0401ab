"""The step that a sample is read for. A loader works ahead, so it cannot ask the task."""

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


class at_step:
    def __init__(self, step: int | None) -> None:
        self._step = step

    def __enter__(self) -> None:
        global _step
        self._earlier, _step = _step, self._step

    def __exit__(self, *error: object) -> None:
        global _step
        _step = self._earlier
