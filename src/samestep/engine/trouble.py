"""Telling the checkpointer before which steps a checkpoint is worth sparing."""

from typing import Any

from samestep.checkpoint.run_folder import RunFolder
from samestep.checkpoint.settings import CheckpointSettings
from samestep.checkpoint.sparing import Sparing
from samestep.fileio.json_lines import read_records
from samestep.logs.spikes import SpikeWatch


class Trouble:
    """It follows from the logs alone, so a resumed run spares what an unbroken one would."""

    def __init__(self, settings: CheckpointSettings, folder: RunFolder | None, logged_step: int) -> None:
        """A process that does not write has no `folder`."""
        self.sparing = Sparing({"skip": settings.keep_before_skips, "spike": settings.keep_before_spikes})
        self._spikes = SpikeWatch() if settings.keep_before_spikes and folder else None
        self._last_line = 0
        for event in read_records(folder.events, b'"skipped_step"') if folder and settings.keep_before_skips else ():
            self.note_skip(event["step"])
        for line in read_records(folder.metrics, b'"train"') if folder and self._spikes else ():
            if line.get("split") == "train":
                self.note_line(line["step"], line)
        self.sparing.undecided = logged_step if self._spikes else None

    def note_skip(self, step: int) -> None:
        self.sparing.note("skip", step - 1)

    def note_line(self, step: int, values: dict[str, Any]) -> None:
        if self._spikes is not None:
            if self._spikes.is_spike(values):
                self.sparing.note("spike", self._last_line)
            self.sparing.undecided = self._last_line = step
