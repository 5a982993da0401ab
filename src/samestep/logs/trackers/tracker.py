"""What the trackers have in common: a note of how far each has got."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from samestep.fileio import files
from samestep.logs.trackers.entries import Entry, Marks


class Tracker:
    def __init__(self, tracker: str, folder: Path, label: str, run_id: str, config: dict[str, Any]) -> None:
        self.folder, self.run_id, self.config = folder, run_id, config
        self.settings: dict[str, Any] = config["log"][tracker]
        self.run_name: str = self.settings.get("name") or label.rstrip("/").rpartition("/")[2]
        self._note = folder / "trackers" / f"{tracker}.json"
        self._target = [run_id, self.settings]
        try:
            noted = json.loads(self._note.read_bytes())
        except (OSError, ValueError):
            noted = {}
        self.marks: Marks = noted["marks"] if noted.get("target") == self._target else {}

    def open(self) -> Marks:
        """Connects, and returns how far the tracker has got."""
        raise NotImplementedError

    def send(self, entries: Sequence[Entry]) -> None:
        raise NotImplementedError

    def close(self, status: str) -> None:
        raise NotImplementedError

    def deliver(self, entries: Sequence[Entry]) -> None:
        self.send(entries)
        self.marks |= {entry.stream: entry.step for entry in entries}
        files.replace_file(self._note, [json.dumps({"target": self._target, "marks": self.marks}).encode()])
