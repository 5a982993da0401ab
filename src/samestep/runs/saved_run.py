"""A run folder as the commands other than `train` read it. It may be live. Nothing here imports PyTorch or a recipe."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from samestep.checkpoint import store
from samestep.checkpoint.metadata import read_metadata
from samestep.checkpoint.run_folder import RunFolder
from samestep.config.changes import Change, differences
from samestep.errors import InputError
from samestep.fileio.json_lines import read_records
from samestep.fileio.places import is_url

logger = logging.getLogger(__name__)

FILES = {"last": store.MODEL, "best": store.BEST, "ema": store.EMA}


@dataclass(frozen=True)
class Weights:
    which: str
    file: Path
    step: int | None

    def __str__(self) -> str:
        kind = "averaged" if self.which == "ema" else self.which
        return f"the {kind} weights" + ("" if self.step is None else f", of step {self.step}")


class SavedRun:
    def __init__(self, place: str) -> None:
        if is_url(place):
            raise InputError(f"{place} is remote. Copy the run to a folder here, and name that.")
        self.name, self.folder = place, RunFolder(Path(place).expanduser())
        try:
            self.config = self._open()
        except OSError as error:
            raise InputError(f"Cannot read {error.filename or place}: {error.strerror}.") from None
        self.summary = self.folder.read_summary()

    def _open(self) -> dict[str, Any]:
        """The config, once the folder has proved to be a run that may be read."""
        place, path = self.name, self.folder.path
        if not path.is_dir():
            raise InputError(f"{place} is no run: {'it is a file' if path.exists() else 'there is no such folder'}.")
        config = self.folder.read_config() if self.folder.config.is_file() else {}
        if not (self.folder.is_run() or ("recipe" in config and (path / store.MODEL).is_file())):
            inside = sorted(file.parent for file in path.glob("*/metrics.jsonl"))
            hint = f"Did you mean {inside[0]}?" if inside else "Name the folder that `samestep train` got as --out."
            raise InputError(f"{place} is no run: samestep has written no config.yaml there. {hint}")
        for file in filter(Path.exists, self.folder.history):
            file.open("rb").close()
        return config

    @cached_property
    def checkpoint(self) -> store.Checkpoint | None:
        return self.folder.checkpoints.newest()[0]

    def find_weights(self, which: str) -> Weights | None:
        """Those beside the checkpoints are written at a stop, so in a run that is live or died they may be older."""
        name, ended = FILES[which], self.summary.get("status") in ("finished", "interrupted")
        beside = self.folder.path / name
        if which == "best":
            return Weights(which, beside, (self.best or {}).get("step")) if beside.is_file() else None
        if not (ended and beside.is_file()) and self.checkpoint and name in self.checkpoint.manifest["files"]:
            return Weights(which, self.checkpoint.folder / name, self.checkpoint.step)
        return Weights(which, beside, self.summary.get("step") if ended else None) if beside.is_file() else None

    def weights(self, which: str | None) -> Weights:
        """By default, the kind that the run itself evaluates."""
        which = which or ("ema" if self.config.get("eval", {}).get("weights") == "ema" else "last")
        if found := self.find_weights(which):
            return found
        others = [other for other in FILES if self.find_weights(other)]
        if not others:
            raise InputError(f"The run in {self.name} has no weights yet. Wait for its first checkpoint, or resume it.")
        why = {"last": "it has not been saved yet", "best": "no evaluation has given its monitored value"}
        reason = why.get(which, "it was trained without `ema`" if "ema" not in self.config else why["last"])
        raise InputError(f"The run in {self.name} has no {which} weights: {reason}. Use --weights {others[0]}.")

    @cached_property
    def best(self) -> dict[str, Any] | None:
        """As the summary has it, or will."""
        if self.summary:
            return self.summary.get("best")
        settings = self.config.get("eval", {})
        monitor, sign = settings.get("monitor", "loss"), 1 if settings.get("mode") == "min" else -1
        lines = (line for line in read_records(self.folder.metrics, b'"val"') if line.get("split") == "val")
        scores = [(sign * line[monitor], line["step"]) for line in lines if line.get(monitor) is not None]
        return {"step": min(scores)[1], "monitor": monitor, "value": sign * min(scores)[0]} if scores else None

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """The job's."""
        files = [self.folder.path / name for name in FILES.values()]
        files += sorted(self.folder.checkpoints.root.glob(f"step-*/{store.MODEL}"), reverse=True)
        return next((read_metadata(file) for file in files if file.is_file()), {})

    def note_other_metadata(self, built: Mapping[str, Any]) -> None:
        """Weights also load into a job whose classes or scaling are others, and then mean something else."""
        now = json.loads(json.dumps(dict(built)))
        found = (change for key, old in self.metadata.items() for change in differences(old, now.get(key, old), key))
        if changes := "".join(f"\n  {Change(*change)}" for change in found):
            logger.warning("The job is not built as it was for training, so the results may be wrong:%s", changes)

    @cached_property
    def events(self) -> list[dict[str, Any]]:
        return list(read_records(self.folder.events))

    @property
    def facts(self) -> dict[str, Any]:
        """The settings, versions and hardware, as nested mappings."""
        start: dict[str, Any] = next((event for event in reversed(self.events) if event.get("event") == "start"), {})
        resources = {key: start[key] for key in ("processes", "threads", "workers") if key in start}
        return self.config | {"versions": start.get("versions", {}), "hardware": start.get("hardware", {}) | resources}
