"""Writing to the run folder. One process does it; on the others these methods do nothing.

A failure to write is held, and raised on all processes when they next agree.
"""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Concatenate, ParamSpec

from samestep.checkpoint import files, store
from samestep.checkpoint.background import BackgroundWriter
from samestep.checkpoint.encoding import Encoded, snapshot
from samestep.checkpoint.mirror import Mirror
from samestep.checkpoint.places import folder_name
from samestep.checkpoint.tensor_file import fetch_the_rest, file_chunks
from samestep.engine.media import Items
from samestep.engine.progress import Progress
from samestep.engine.setup import Setup
from samestep.engine.storage import Storage
from samestep.report import machine
from samestep.report.json_lines import JsonLines, read_records
from samestep.tracking.followers import Followers, identify_run

P = ParamSpec("P")

# A replay of the steps after a checkpoint logs these again. Other events are the run's history, and stay.
_REPLAYED_EVENTS = ("skipped_step", "skipped_sample", "loss_scale")


def _writes(method: Callable[Concatenate["Recorder", P], None]) -> Callable[Concatenate["Recorder", P], None]:
    @functools.wraps(method)
    def guarded(self: "Recorder", /, *args: P.args, **kwargs: P.kwargs) -> None:
        if self.is_writer:
            try:
                with files.explaining(f"write to {self.folder.path}"):
                    method(self, *args, **kwargs)
            except Exception as error:
                self._setup.world.hold_failure(error)

    return guarded


class Recorder:
    def __init__(self, setup: Setup, storage: Storage) -> None:
        self._storage = storage
        self.folder, self.is_writer = storage.folder, storage.is_writer
        self.last_checkpoint: store.Checkpoint | None = None
        self._setup = setup
        self._writer = BackgroundWriter(setup.world.hold_failure)
        self._logs: dict[str, JsonLines] = {}
        self._keep = setup.config.checkpoint.keep
        self._followers, self._status = Followers(), "failed"
        self._mirror: Mirror | None = None
        if storage.mirror is not None:
            self._mirror = Mirror(storage.mirror, self.folder.path, self._keep, self._note_mirror_failure)

    def _note_mirror_failure(self, step: int, reason: str) -> None:
        self.event("mirror_failure", step, reason=reason)

    @contextlib.contextmanager
    def recording(self, progress: Progress, events_offset: int) -> Iterator[None]:
        try:
            self._rewind(progress, events_offset)
            yield
        finally:
            self._writer.wait()
            with self._setup.world.watchdog.excusing("finishing the trackers"):
                self._followers.finish(self._status)
            if self._mirror is not None:
                with self._setup.world.watchdog.excusing("finishing the mirror"):
                    self._mirror.finish(self._setup.config.timeout.seconds / 4)
            while self._logs:
                self._logs.popitem()[1].close()

    @_writes
    def _rewind(self, progress: Progress, events_offset: int) -> None:
        """Put the folder back as it was at the checkpoint, so that no line repeats."""
        folder, found = self.folder, self._storage
        folder.write_config(self._setup.config.plain())
        folder.summary.unlink(missing_ok=True)
        if (
            found.checkpoint is not None
            and progress.best is not None
            and store.BEST in found.checkpoint.manifest["files"]
        ):
            files.replace_file(folder.path / store.BEST, files.read_chunks(found.checkpoint.folder / store.BEST))
        elif progress.best is None:
            (folder.path / store.BEST).unlink(missing_ok=True)
        folder.checkpoints.tidy(found.checkpoint, found.damaged)
        if found.checkpoint is not None:  # tidying may have given it its name
            self.last_checkpoint = dataclasses.replace(
                found.checkpoint, folder=folder.checkpoints.path(found.checkpoint.step)
            )

        def up_to(train_step: int) -> Callable[[dict[str, Any]], bool]:
            last = {"train": train_step, "val": progress.evaluated_step}
            return lambda line: (
                isinstance(line.get("step"), int) and line["step"] <= last.get(line.get("split", ""), -1)
            )

        self._log("metrics").drop_tail(up_to(progress.logged_step))
        if folder.histograms.exists():
            self._log("histograms").drop_tail(up_to(progress.step - 1))
        self._log("events").filter_tail(events_offset, lambda event: event.get("event") not in _REPLAYED_EVENTS)

    @_writes
    def start(self, step: int, *, resumed: bool) -> None:
        setup = self._setup
        resources = {"processes": setup.world.size, "threads": setup.threads, "workers": setup.workers}
        starts = read_records(self.folder.events, containing=b'"start"')
        run_id = identify_run(starts, setup.config, resumed=resumed)
        self.event(
            "start",
            step,
            resumed=resumed,
            **resources,
            versions=machine.versions(),
            hardware=machine.hardware(setup.world.device),
            run_id=run_id,
        )
        if setup.world.is_first:
            self._followers.start(self.folder.path, self.folder.label, setup.config, run_id)

    def _log(self, name: str) -> JsonLines:
        if name not in self._logs:
            self._logs[name] = JsonLines(getattr(self.folder, name))
        return self._logs[name]

    def events_offset(self) -> int:
        return self._logs["events"].size() if "events" in self._logs else 0

    @_writes
    def metrics(self, split: str, progress: Progress, values: Mapping[str, Any]) -> None:
        axis = {"samples_seen": progress.samples_seen} if self._setup.config.log.axis == "samples" else {}
        self._log("metrics").append({"step": progress.step, "split": split, **axis, **values})
        self.tell_observer(split, progress.step, values=dict(values))

    def tell_observer(self, kind: str, step: int, /, **details: Any) -> None:
        if (observer := self._setup.job.observer) is not None and self._setup.world.is_first:
            try:
                observer({"event": kind, "step": step, **details})
            except Exception as error:
                self._setup.world.hold_failure(error)

    @_writes
    def event(self, kind: str, step: int, /, **details: Any) -> None:
        self._log("events").append({"event": kind, "step": step, "time": round(time.time(), 3), **details})

    @_writes
    def media(self, items: Items, split: str, step: int) -> None:
        for (kind, name), content in items.items():
            if kind == "histogram":
                self._log("histograms").append({"step": step, "split": split, "name": name, **content})
            else:
                folder = self.folder.images / folder_name(name)
                folder.mkdir(parents=True, exist_ok=True)
                (folder / f"step-{step:08d}.png").write_bytes(content)

    def weights(self, name: str, weights: Encoded, *, in_background: bool) -> None:
        def write(parts: dict[str, Encoded], held_seconds: float) -> None:
            with files.explaining(f"write {self.folder.path / name}"):
                files.replace_file(self.folder.path / name, file_chunks(parts[name], self._setup.job.metadata))

        self._write({name: weights}, write, in_background)

    def checkpoint(self, step: int, parts: dict[str, Encoded], *, spared: bool, in_background: bool) -> None:
        self._write(parts, functools.partial(self._save, step, spared), in_background)

    def _write(
        self, parts: dict[str, Encoded], job: Callable[[dict[str, Encoded], float], None], in_background: bool
    ) -> None:
        """A collective if the state is spread over the processes; it is then written at once, and not copied."""
        in_background &= not any(part.is_spread for part in parts.values())
        if self.is_writer:
            started = time.monotonic()
            self._writer.wait()  # first, so that there is never more than one copy
            own = snapshot(parts) if in_background else parts
            self._writer.start(functools.partial(job, own, time.monotonic() - started), in_background=in_background)
        if not in_background:
            for part in parts.values():
                fetch_the_rest(part)

    def _save(self, step: int, spared: bool, parts: dict[str, Encoded], held_seconds: float) -> None:
        started = time.monotonic()
        checkpoints, metadata = self.folder.checkpoints, self._setup.job.metadata
        with files.explaining(f"save the checkpoint {checkpoints.path(step)}"):
            for log in list(self._logs.values()):
                log.flush()  # a checkpoint must not outlive the lines that lead up to it
            contents: dict[str, files.Chunks] = {
                name: file_chunks(part, metadata if name in (store.MODEL, store.EMA) else None)
                for name, part in parts.items()
            }
            # A copy and not a link: damage to one checkpoint must not reach the others.
            if (self.folder.path / store.BEST).is_file():
                contents[store.BEST] = files.read_chunks(self.folder.path / store.BEST)
            self.last_checkpoint = saved = checkpoints.save(step, contents, spared=spared)
            self._send()
            size = sum(entry["bytes"] for entry in saved.manifest["files"].values())
            seconds = {"held_seconds": round(held_seconds, 4), "write_seconds": round(time.monotonic() - started, 4)}
            self.event("save", step, bytes=size, **seconds)
            checkpoints.prune(self._keep)
        if self._mirror is not None:
            self._mirror.offer(saved)

    def _send(self) -> None:
        if self._storage.remote is not None:
            self._storage.remote.send(self.folder.path, self.last_checkpoint, self._keep)

    def wait(self) -> None:
        self._writer.wait()

    def summary(self, status: str, progress: Progress, reason: str | None) -> dict[str, Any]:
        world = self._setup.world
        resources = {"processes": world.size, "threads": self._setup.threads, "workers": self._setup.workers}
        return {
            "status": status,
            "step": progress.step,
            "total_steps": self._setup.size.total_steps,
            "reason": reason,
            "val": progress.last_val,
            "best": progress.best,
            "skipped_updates": progress.skipped_updates,
            "skipped_samples": sum(map(len, progress.bad_samples.values())),
            "versions": machine.versions(),
            "hardware": machine.hardware(world.device) | resources,
        }

    @_writes
    def conclude(self, summary: dict[str, Any]) -> None:
        self._status = summary["status"]
        kind = {"finished": "finish", "interrupted": "stop", "failed": "failure"}[summary["status"]]
        self.event(kind, summary["step"], reason=summary["reason"], **machine.peak_memory(self._setup.world.device))
        self.folder.write_summary(summary)
        if not self._writer.has_failed:  # or remote storage has just been waited for in vain
            with self._setup.world.watchdog.excusing("sending the results"):
                self._send()
        if self._mirror is not None and self.last_checkpoint is not None:
            self._mirror.offer(self.last_checkpoint)
        self.tell_observer("end", summary["step"], summary=summary)
