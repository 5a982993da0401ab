"""What the report shows of a run's data and its mistakes. It goes into the run's `review/`, as JSON.

A task leaves `Notes` as it works. The job's observer, on the first process, turns them into files. None of it is
state of the run, and none of it may stop one.
"""

import base64
import json
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from samestep.kit import write_atomically
from samestep.recipes.common.images import encoded

logger = logging.getLogger(__name__)

Part = dict[str, Any]


@dataclass
class Notes:
    wants_batch: bool = False
    batch: Any = None
    results: Any = None
    """Of each sample in the last evaluation."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the task takes no notes along."""
        return Notes, ()


class Review:
    """An observer. A recipe fills in the four methods that raise."""

    def __init__(self, notes: Notes, then: Callable[[dict[str, Any]], None] | None = None) -> None:
        self.notes, self._then = notes, then
        self._folder = Path()

    def of_data(self) -> Part:
        raise NotImplementedError

    def of_batch(self, batch: Any) -> Part:
        raise NotImplementedError

    def of_results(self, results: Any, split: str) -> Part:
        raise NotImplementedError

    def rows(self, results: Any) -> list[dict[str, Any]]:
        """One for each sample, for `samestep eval`."""
        raise NotImplementedError

    def __call__(self, told: dict[str, Any]) -> None:
        if self._then is not None:
            self._then(told)
        try:
            self._note(told["event"], told)
        except OSError as error:
            logger.warning("The report will lack some pictures, as %s cannot be written: %s.", self._folder, error)

    def _note(self, event: str, told: dict[str, Any]) -> None:
        notes = self.notes
        if event == "start":
            self._folder = Path(told["out"]) / "review"
            for name in ("test",) if told["step"] else ("batch", "val", "test"):  # of steps that will be taken again
                self._file(name).unlink(missing_ok=True)
            notes.wants_batch = not self._file("batch").exists()
            if not (told["step"] and self._file("data").exists()):
                self._write("data", self.of_data())
        if notes.batch is not None:
            batch, notes.batch = notes.batch, None
            self._write("batch", self.of_batch(batch))
        if event == "evaluating":
            notes.results = None
        if event in ("val", "test") and notes.results is not None:
            results, notes.results = notes.results, None
            self._write(
                event, {"step": told["values"].get("weights_step", told["step"]), **self.of_results(results, event)}
            )

    def _file(self, name: str) -> Path:
        return self._folder / f"{name}.json"

    def _write(self, name: str, part: Part) -> None:
        write_atomically(self._file(name), json.dumps(part).encode())


def as_jpeg(pixels: np.ndarray, height: int) -> str:
    """No higher than `height`, as base 64."""
    image = Image.fromarray(np.ascontiguousarray(pixels))
    image.thumbnail((8 * height, height))
    return base64.b64encode(encoded(image, "JPEG", quality=85)).decode()


def short_names(files: Sequence[str], among: Sequence[str]) -> list[str]:
    """From the folder that holds all of `among`, with that folder's name."""
    first, last = (Path(pick(among)).absolute().parent for pick in (min, max))
    above = Path(os.path.commonpath([first, last])).parent
    return [os.path.relpath(file, above) for file in files]
