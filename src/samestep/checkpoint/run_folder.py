"""The files of a run folder, and whether a folder is ours to write in."""

import json
from pathlib import Path
from typing import Any

from samestep.checkpoint.store import BEST, EMA, MODEL, CheckpointStore
from samestep.errors import InputError, abridge
from samestep.fileio import files, yaml_text
from samestep.fileio.json_lines import read_records, strict

_CONFIG_HEADING = "# The settings of this samestep run.\n"


class RunFolder:
    def __init__(self, path: Path, label: str = "") -> None:
        self.label = label or str(path)
        """What the user calls it: a URL, if `path` is only the local copy."""
        self.move_to(path)

    def move_to(self, path: Path) -> None:
        """From now on, all names lead there. No file is moved."""
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.events = path / "events.jsonl"
        self.histograms = path / "histograms.jsonl"
        self.texts = path / "logged-text.jsonl"
        self.summary = path / "summary.json"
        self.images = path / "images"
        self.traces = path / "profile"
        self.history = (self.config, self.metrics, self.events, self.histograms, self.texts)
        """What a resume needs beside a checkpoint, for the run to be whole."""
        self.checkpoints = CheckpointStore(path / "checkpoints")
        self._own_names = (*(path.name for path in (*self.history, self.summary)), MODEL, BEST, EMA)

    def create(self) -> None:
        """Other files may lie in the folder, but none that a run would overwrite."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(f"Cannot use {self.path} as the run folder: {reason}. Choose another --out.") from None
        self.check_ours([path.name for path in self.path.iterdir()])

    def check_ours(self, present: list[str]) -> None:
        taken = [name for name in self._own_names if name in present]
        if taken and not self.is_run():
            raise InputError(
                f"{self.label} is no samestep run, but holds {abridge(taken)}, which a run would overwrite. "
                "Choose another --out."
            )

    def holds(self, path: Path) -> bool:
        """Whether this is one of the run's own files."""
        path, root = path.resolve(), self.path.resolve()
        return path in [root / name for name in self._own_names] or path.is_relative_to(root / "checkpoints")

    def is_run(self) -> bool:
        if self.config.is_file():
            with self.config.open("rb") as file:
                if _CONFIG_HEADING.strip().encode() in file.read(200):
                    return True
        first_event = next(read_records(self.events), {})  # a copy that was cut short may hold nothing else
        return "samestep" in str(first_event.get("versions")) or not self.checkpoints.is_empty()

    def write_config(self, settings: dict[str, Any]) -> None:
        files.replace_file(self.config, [(_CONFIG_HEADING + yaml_text.dump(settings)).encode()])

    def read_config(self) -> dict[str, Any]:
        values, _ = yaml_text.parse(yaml_text.read_text(self.config), str(self.config))
        return values if isinstance(values, dict) else {}

    def write_summary(self, summary: dict[str, Any]) -> None:
        files.replace_file(self.summary, [json.dumps(strict(summary), indent=2).encode() + b"\n"])

    def read_summary(self) -> dict[str, Any]:
        try:
            summary = json.loads(self.summary.read_bytes())
        except (OSError, ValueError):
            return {}
        return summary if isinstance(summary, dict) else {}

    def is_finished(self) -> bool:
        return self.read_summary().get("status") == "finished" and (self.path / MODEL).is_file()

    def last_saved_step(self) -> int | None:
        """According to the log, whatever has become of the checkpoints."""
        steps = [event.get("step") for event in read_records(self.events) if event.get("event") == "save"]
        return steps[-1] if steps else None
