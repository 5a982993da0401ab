"""Pictures and histograms on their way from a task to the run folder."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from samestep.report import media
from samestep.task import Task

Items = dict[tuple[str, str], Any]
"""By kind and name."""


class MediaTray:
    """Keeps the first of each name, so that what is logged does not depend on which process saw what."""

    def __init__(self, on_new: Callable[[], None] = lambda: None) -> None:
        self._items: Items = {}
        self._on_new = on_new

    def add(self, kind: str, name: str, values: Tensor) -> None:
        if (kind, name) not in self._items:
            self._items[kind, name] = media.encode_png(name, values) if kind == "image" else media.histogram(values)
            self._on_new()

    def take(self) -> Items:
        items, self._items = self._items, {}
        return items

    @contextlib.contextmanager
    def attached_to(self, task: Task) -> Iterator[None]:
        earlier = vars(task).get("_media_sink")
        vars(task)["_media_sink"] = self.add
        try:
            yield
        finally:
            vars(task)["_media_sink"] = earlier


def first_of_each(earlier: Items, later: Items) -> Items:
    return earlier | {key: item for key, item in later.items() if key not in earlier}
