"""The logs of a run folder: its config, metrics, events, pictures and summary, and the trackers that follow them.

One process writes; on the others these methods do nothing. A failure to write is deferred, and raised on all
processes at their next all-reduce.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

from samestep.checkpoint.lock import FolderLock
from samestep.checkpoint.ownership import Ownership
from samestep.checkpoint.run_folder import RunFolder
from samestep.fileio import files
from samestep.fileio.json_lines import JsonLines, read_records
from samestep.fileio.places import folder_name
from samestep.logs import machine
from samestep.logs.media import Media
from samestep.logs.settings import LogSettings
from samestep.logs.trackers.followers import Followers, identify_run
from samestep.parallel.world import World

P = ParamSpec("P")

# The steps after a checkpoint log these again. Other events are the run's history, and stay.
_REPEATED_EVENTS = ("skipped_step", "skipped_sample", "loss_scale")


def _writes(method: Callable[Concatenate["RunLog", P], None]) -> Callable[Concatenate["RunLog", P], None]:
    @functools.wraps(method)
    def guarded(self: "RunLog", /, *args: P.args, **kwargs: P.kwargs) -> None:
        if self._ownership is not None:
            with self._world.defer_errors(), files.explaining(f"write to {self.folder.path}"):
                self._ownership.confirm()
                method(self, *args, **kwargs)

    return guarded


class RunLog:
    def __init__(
        self,
        folder: RunFolder,
        settings: LogSettings,
        observer: Callable[[dict[str, Any]], None] | None,
        world: World,
        ownership: Ownership | None,
    ) -> None:
        self.folder = folder
        self._settings, self._observer, self._world, self._ownership = settings, observer, world, ownership
        self._followers, self._status = Followers(), "failed"

    @_writes
    def rewind(self, config: dict[str, Any], step: int, last_lines: Mapping[str, int], events_offset: int) -> None:
        """Put the logs back as they were at the checkpoint, so that no line repeats.

        `last_lines` has the step of the last train line and of the last validation line.
        """
        assert self._ownership is not None
        self.folder.write_config(config)
        self._ownership.hold(self.folder.config.name)
        self.folder.summary.unlink(missing_ok=True)

        def up_to(last: Mapping[str, int]) -> Callable[[dict[str, Any]], bool]:
            return lambda line: (
                isinstance(line.get("step"), int) and line["step"] <= last.get(line.get("split", ""), -1)
            )

        with self._file("metrics") as file:
            file.drop_tail(up_to(last_lines))
        for name in ("histograms", "texts"):
            if getattr(self.folder, name).exists():
                with self._file(name) as file:
                    file.drop_tail(up_to({**last_lines, "train": step - 1}))
        with self._file("events") as file:
            file.filter_tail(events_offset, lambda event: event.get("event") not in _REPEATED_EVENTS)

    @_writes
    def start(self, step: int, experiment: dict[str, Any], resources: dict[str, int], *, resumed: bool) -> None:
        """`experiment` holds the settings that alter the steps."""
        run_id = identify_run(read_records(self.folder.events, containing=b'"start"'), experiment, resumed=resumed)
        facts = {"versions": machine.versions(), "hardware": machine.hardware(self._world.device)}
        self.event("start", step, resumed=resumed, **resources, **facts, run_id=run_id)
        if self._world.is_first:
            self._followers.start(self.folder.path, self.folder.label, self._settings, run_id)

    def _file(self, name: str) -> contextlib.AbstractContextManager[JsonLines]:
        assert self._ownership is not None
        return self._ownership.log(getattr(self.folder, name).name)

    def _append(self, name: str, record: dict[str, Any]) -> None:
        with self._file(name) as file:
            file.append(record)

    def events_offset(self) -> int:
        return self._ownership.log_size(self.folder.events.name) if self._ownership else 0

    @_writes
    def metrics(self, split: str, step: int, samples_seen: int, values: Mapping[str, Any]) -> None:
        axis = {"samples_seen": samples_seen} if self._settings.axis == "samples" else {}
        self._append("metrics", {"step": step, "split": split, **axis, **values})
        self.tell_observer(split, step, values=dict(values))

    def tell_observer(self, kind: str, step: int, /, **details: Any) -> None:
        if self._observer is not None and self._world.is_first:
            with self._world.defer_errors():
                self._observer({"event": kind, "step": step, **details})

    @_writes
    def event(self, kind: str, step: int, /, **details: Any) -> None:
        self._append("events", {"event": kind, "step": step, "time": round(time.time(), 3), **details})

    @_writes
    def media(self, media: Media, split: str, step: int) -> None:
        for (kind, name), content in media.items():
            if kind in ("histogram", "text"):
                self._append(f"{kind}s", {"step": step, "split": split, "name": name, **content})
            else:
                folder = self.folder.images / folder_name(name)
                folder.mkdir(parents=True, exist_ok=True)
                (folder / f"step-{step:08d}.png").write_bytes(content)

    @_writes
    def end(self, summary: dict[str, Any], publish: Callable[[], None]) -> None:
        """The observer hears of the end only once `publish` has sent the folder where it belongs."""
        self._status = summary["status"]
        kind = {"finished": "finish", "interrupted": "stop", "failed": "failure"}[summary["status"]]
        self.event(kind, summary["step"], reason=summary["reason"], **machine.peak_memory(self._world.device))
        self.folder.write_summary(summary)
        publish()
        self.tell_observer("end", summary["step"], summary=summary)

    def finish_trackers(self) -> None:
        with self._world.watchdog.excusing("finishing the trackers"):
            self._followers.finish(self._status)


def write_failure_summary(path: Path, reason: str) -> None:
    """For a run whose own writer was killed."""
    folder, lock = RunFolder(path), FolderLock(path)
    if folder.events.exists() and not folder.summary.exists():
        lock.acquire()
        try:
            steps = [line.get("step", 0) for line in read_records(folder.metrics)] or [0]
            facts = {"val": {}, "best": None, "versions": machine.versions(), "hardware": {}}
            folder.write_summary({"status": "failed", "step": steps[-1], "reason": reason, **facts})
        finally:
            lock.release()
