"""What a run has logged, read as it grows."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

_PNG_END = b"IEND\xaeB`\x82"

Marks = dict[str, int]
"""For each stream, the last step that a tracker has. Steps that are taken again after a kill are not sent again."""


@dataclass(frozen=True)
class Entry:
    kind: Literal["scalars", "histogram", "image", "text"]
    name: str
    step: int
    content: Any

    @property
    def stream(self) -> str:
        return f"{self.kind}/{self.name}"


class Logs:
    def __init__(self, folder: Path, marks: Marks) -> None:
        self._folder, self._marks = folder, dict(marks)
        self._offsets: dict[str, int] = {}

    def read_new(self) -> Iterator[Entry]:
        for entry in itertools.chain(self._scalars(), self._histograms(), self._texts(), self._images()):
            if entry.step > self._marks.get(entry.stream, -1):
                self._marks[entry.stream] = entry.step
                yield entry

    def _lines(self, name: str) -> Iterator[dict[str, Any]]:
        if (path := self._folder / name).is_file():
            with path.open("rb") as file:
                file.seek(self._offsets.get(name, 0))
                while (line := file.readline()).endswith(b"\n"):
                    self._offsets[name] = file.tell()
                    yield json.loads(line)

    def _scalars(self) -> Iterator[Entry]:
        for line in self._lines("metrics.jsonl"):
            step, split = line.pop("step"), line.pop("split")
            values = {f"{split}/{name}": value for name, value in line.items() if value is not None}
            yield Entry("scalars", split, step, values)

    def _histograms(self) -> Iterator[Entry]:
        for line in self._lines("histograms.jsonl"):
            yield Entry("histogram", f"{line['split']}/{line['name']}", line["step"], line)

    def _texts(self) -> Iterator[Entry]:
        for line in self._lines("logged-text.jsonl"):
            yield Entry("text", f"{line['split']}/{line['name']}", line["step"], line["text"])

    def _images(self) -> Iterator[Entry]:
        for folder in sorted((self._folder / "images").glob("*")):
            for step, file in sorted((int(file.stem[5:]), file) for file in folder.glob("step-*[0-9].png")):
                if step > self._marks.get(f"image/{folder.name}", -1):
                    if not file.read_bytes().endswith(_PNG_END):  # it is being written
                        break
                    yield Entry("image", folder.name, step, file)
