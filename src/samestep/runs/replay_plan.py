"""What a replay has to do, read from a run's logs: which steps, from which checkpoint, and under which settings."""

import bisect
import copy
import math
from dataclasses import dataclass, field
from typing import Any

from samestep.checkpoint import store
from samestep.config.changes import is_relocation
from samestep.config.schema import Config
from samestep.errors import InputError
from samestep.fileio.json_lines import read_records
from samestep.runs.saved_run import SavedRun

_LINES_BEFORE = 5
_STEPS_WORTH_A_LINE = 100
# A resume takes these without a word, but the steps before it were taken with the old values.
_ALSO_UNDONE = ("steps", "epochs", "bad_samples", "compile", "tf32", "eval", "init_from")


@dataclass
class Leg:
    """The steps from one start on, until a later start has changed the settings."""

    step: int
    config: dict[str, Any]
    start: dict[str, Any]
    """The event of its start."""
    changed: set[str] = field(default_factory=set)


@dataclass
class Plan:
    candidates: range
    """The steps to choose the worst from, counted as the log does."""
    stop: int
    """The replay goes this far, to reach the line that covers them, unless that is far off."""
    checkpoint: store.Checkpoint | None
    first: int
    """The steps that are done where it begins."""
    legs: list[Leg]
    starts: list[dict[str, Any]]
    """The events of the starts that took these steps."""
    train_lines: dict[int, dict[str, Any]]
    val_lines: dict[int, dict[str, Any]]
    lines_before: list[dict[str, Any]]
    skips: set[tuple[int, str]]
    failed: bool
    """Whether the run failed in this step, and so never got past it."""

    def leg_at(self, step: int) -> Leg:
        return [leg for leg in self.legs if leg.step <= step][-1]


def make_plan(run: SavedRun, step: int, *, exact: bool) -> Plan:
    lines: dict[Any, dict[int, dict[str, Any]]] = {"train": {}, "val": {}}
    logged: list[int] = []
    starts, legs = _history(run)
    skips = {(event["step"], event["phase"]) for event in run.events if event.get("event") == "skipped_step"}
    for line in read_records(run.folder.metrics, b'"train"'):
        if line.get("split") == "train":
            logged.append(line["step"])
            if line["step"] >= step:
                break
    saved = run.folder.checkpoints.steps()
    reached = max([legs[0].step, *logged[-1:], *saved, run.summary.get("step", 0), *(at for at, _ in skips)])
    failed = run.summary.get("status") == "failed" and step == run.summary.get("step", 0) + 1 > reached
    if step > reached and not failed:
        raise InputError(f"--step: the run in {run.name} has got only as far as step {reached}.")
    if step <= legs[0].step:
        raise InputError(f"--step: the first step of the run in {run.name} is step {legs[0].step + 1}.")

    before = bisect.bisect_left(logged, step)
    is_mean = logged[before:] == [step] and not exact and all(at != step for at, _ in skips)
    candidates = range((logged[before - 1] if before else legs[0].step) + 1 if is_mean else step, step + 1)
    checkpoint = run.folder.checkpoints.newest_until(candidates.start - 1)
    first = checkpoint.step if checkpoint else legs[0].step
    stop = step - 1 if failed else max([step, *logged[-1:]])
    stop = step if stop - step > max(step - first, _STEPS_WORTH_A_LINE) else stop
    earliest = min([first + 1, *logged[max(before - _LINES_BEFORE, 0) :][:1]])
    for line in read_records(run.folder.metrics):
        if line.get("step", 0) > stop:
            break
        if line.get("step", 0) >= earliest - 1 and line.get("split") in lines:
            lines[line["split"]][line["step"]] = line
    lines_before = [line for at, line in lines["train"].items() if at < candidates.start][-_LINES_BEFORE:]
    train_lines = {at: line for at, line in lines["train"].items() if at > first}
    since = max(start["step"] for start in starts if start["step"] <= first)
    starts = [start for start in starts if since <= start["step"] < max(stop, step)]
    skips = {skip for skip in skips if first < skip[0] <= stop}
    return Plan(
        candidates, stop, checkpoint, first, legs, starts, train_lines, lines["val"], lines_before, skips, failed
    )


def _history(run: SavedRun) -> tuple[list[dict[str, Any]], list[Leg]]:
    """The starts whose steps have not been taken again since, and the legs. `config.yaml` has the last one's settings,
    and the events tell what each start has changed."""
    config, changes, legs = copy.deepcopy(run.config), list[dict[str, Any]](), list[Leg]()
    for event in reversed(run.events):
        if event.get("event") == "changed_settings":
            changes = event["changes"]
        elif event.get("event") == "start":
            if event["step"] < (legs[0].step if legs else math.inf):
                legs.insert(0, Leg(event["step"], copy.deepcopy(config), event))
            for change in filter(_matters, changes):
                legs[0].changed.add(change["key"])
                _undo(config, change)
            changes = []
            if not event.get("resumed"):
                break
    if not legs:
        raise InputError(
            f"The run in {run.name} has no events.jsonl that tells of its start, so it cannot be replayed."
        )
    return [leg.start for leg in legs], [leg for leg in legs if leg.changed or leg is legs[0]]


def _matters(change: dict[str, Any]) -> bool:
    key = change["key"]
    is_moved = is_relocation(key, change["old"], change["new"])
    return bool(change["alters_steps"] or (key.partition(".")[0] in _ALSO_UNDONE and not is_moved))


def _undo(config: dict[str, Any], change: dict[str, Any]) -> None:
    *parents, last = path = change["key"].split(".")
    if path[0] in Config.model_fields:  # the others are about the data and the optimiser's state
        for name in parents:
            config = config.setdefault(name, {})
        if change["old"] is None and path[0] != "options":
            config.pop(last, None)
        else:
            config[last] = change["old"]
