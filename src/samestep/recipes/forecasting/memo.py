"""Results kept in memory. A small data set comes round every few seconds, and reading would take most of the run."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

_MOST_SCENES = 5000
_MOST_BYTES = 64 << 20

Value = TypeVar("Value")


def _size(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    return sum(map(_size, value if isinstance(value, tuple) else getattr(value, "__dict__", {}).values()))


class Memo:
    """Keeps the first results that fit, or none for a large data set."""

    def __init__(self, scenes: int) -> None:
        self._kept: dict[Hashable, Any] = {}
        self._room = _MOST_BYTES if scenes <= _MOST_SCENES else 0

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if key in self._kept:
            return self._kept[key]
        value = make()
        if self._room > 0:
            self._kept[key] = value
            self._room -= _size(value)
        return value
