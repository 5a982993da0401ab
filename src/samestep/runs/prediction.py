"""Taking inputs through a predictor: in order, past those that cannot be read, and over no file unasked."""

import bisect
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from samestep.errors import InputError, SampleError
from samestep.logs.console import print_error
from samestep.runs.outputs import refuse_to_overwrite, write_file
from samestep.serving import Answer, Predictor


@dataclass
class Input:
    path: Path
    stem: Path
    """Where its files go inside the output folder, less their endings."""
    problem: str | None = None


def find_inputs(predictor: Predictor, places: Sequence[str]) -> list[Input]:
    inputs = [] if places else [Input(name, name) for name in predictor.without_input()]
    if not places and not inputs:
        raise InputError("INPUT is missing. The command is: samestep predict RUN INPUT...")
    for place in (Path(place).expanduser() for place in places):
        try:
            found = predictor.find(place) if place.is_dir() else [place]
            problem = (
                "there is no such file or folder" if not place.exists() else None if found else "it holds no input"
            )
        except InputError as error:
            problem = str(error).rstrip(".")
        except OSError as error:
            problem = error.strerror or str(error)
        if problem:
            inputs.append(Input(place, Path(place.name), problem))
        else:
            inputs += [Input(path, _stem(path, place)) for path in found]
    _tell_apart(inputs)
    return inputs


def _stem(path: Path, place: Path) -> Path:
    inside = path.relative_to(place) if path != place and path.is_relative_to(place) else Path(path.absolute().name)
    return inside.with_suffix("")


def _tell_apart(inputs: list[Input]) -> None:
    """a.jpg and a.png, or a.jpg in two folders, must not share their outputs."""
    taken = Counter(str(item.stem).casefold() for item in inputs)
    seen = set()
    for item in inputs:
        stem, number = item.stem, 1
        while (key := str(item.stem).casefold()) in seen or (number > 1 and key in taken):
            number += 1
            item.stem = stem.with_name(f"{stem.name}-{number}")
        seen.add(key)


class Prediction:
    def __init__(self, predictor: Predictor, inputs: list[Input], folder: Path, overwrite: bool) -> None:
        self._predictor, self._inputs, self._folder, self._overwrite = predictor, inputs, folder, overwrite
        self._sources = {os.path.realpath(item.path) for item in inputs}
        self.failures = 0

    def rows(self) -> list[dict[str, Any]]:
        if self._predictor.writes_files and not self._overwrite:
            refuse_to_overwrite(self._earlier_outputs())
        for name in self._predictor.final_files():
            self.check_free(self._folder / name)
        rows, size = [], self._predictor.batch_size
        with torch.no_grad():
            for start in range(0, len(self._inputs), size):
                rows += self._answer(self._inputs[start : start + size])
        return rows

    def finish(self) -> list[Path]:
        """The files that are about all inputs."""
        files = self._predictor.finish() if self.failures < len(self._inputs) else {}
        return [self._write(self._folder / name, content) for name, content in files.items()]

    def _earlier_outputs(self) -> Iterator[Path]:
        """Found before any work is done. The endings are not known yet, so any counts."""
        listings: dict[Path, list[str]] = {}
        for item in (item for item in self._inputs if item.problem is None):
            folder, start = self._folder / item.stem.parent, f"{item.stem.name}."
            if folder not in listings:
                listings[folder] = sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []
            place = bisect.bisect_left(listings[folder], start)
            yield from (folder / name for name in listings[folder][place : place + 1] if name.startswith(start))

    def _answer(self, batch: list[Input]) -> list[dict[str, Any]]:
        samples = []
        for item in (item for item in batch if item.problem is None):
            try:
                samples.append(self._predictor.read(item.path))
            except (SampleError, OSError) as error:
                item.problem = getattr(error, "reason", None) or getattr(error, "strerror", None) or str(error)
        try:
            answers = iter(self._predictor.answer(samples) if samples else ())
        except SampleError as error:
            if len(batch) > 1:
                return [row for item in batch for row in self._answer([item])]
            batch[0].problem = error.reason or str(error)
        return [self._fail(item) if item.problem else self._deliver(item, next(answers)) for item in batch]

    def _fail(self, item: Input) -> dict[str, Any]:
        self.failures += 1
        print_error(f"{item.path}: {item.problem}.")
        return {"input": str(item.path), "error": item.problem}

    def _deliver(self, item: Input, answer: Answer) -> dict[str, Any]:
        written = [self._write(self._folder / f"{item.stem}{ending}", data) for ending, data in answer.files.items()]
        outputs = {f"output_{number}" if number > 1 else "output": str(path) for number, path in enumerate(written, 1)}
        return {"input": str(item.path), **outputs, **answer.record}

    def check_free(self, path: Path) -> None:
        if os.path.realpath(path) in self._sources:
            raise InputError(f"{path} is an input, and would be overwritten. Choose another --out.")
        if not self._overwrite:
            refuse_to_overwrite([path])

    def _write(self, path: Path, content: bytes) -> Path:
        self.check_free(path)
        write_file(path, content)
        return path
