"""Whether a replay meets the run's log, and if not, where the two part and what may be why."""

import datetime
import math
from pathlib import Path
from typing import Any

from samestep.config.changes import Change, differences
from samestep.config.schema import Config
from samestep.engine.rehearsal import Outcome
from samestep.fileio.json_lines import strict
from samestep.logs import machine
from samestep.parallel.world import World
from samestep.runs.replay_plan import Plan

_MORE_THAN_ROUNDING = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 5e-2}


def _distance(logged: float | None, replayed: float | None) -> float:
    if logged is None or replayed is None:
        return 0.0 if logged is replayed else math.inf
    return abs(logged - replayed) / max(abs(logged), abs(replayed)) if logged != replayed else 0.0


class Comparison:
    def __init__(self, plan: Plan, config: Config, world: World, overrides: list[str]) -> None:
        self._plan, self._config, self._overrides = plan, config, overrides
        self._hardware, self._processes = machine.hardware(world.device), world.size
        self._devices = {start.get("hardware", self._hardware)["device"] for start in plan.starts} - {world.device.type}
        counts = {start["processes"] for start in plan.starts} - {world.size}
        self._needs_processes = counts if config.sharding == "full" or config.shared_batch_norm else set()
        self._is_exact = config.bitwise and all(
            leg.config["bitwise"] for leg in plan.legs if plan.first < leg.step < plan.stop
        )
        self._is_exact &= not (self._devices or self._needs_processes)
        self._tolerance = 0 if self._is_exact else _MORE_THAN_ROUNDING[config.precision]
        self._lines, self._last_met, self._furthest = 0, plan.first, (0.0, "")
        self._parting = ""
        self.changes: list[Change] = []
        """What the start has found changed since the checkpoint."""
        self.overflowed: set[str] = set()

    def add(self, step: int, outcomes: list[Outcome], line: dict[str, Any] | None) -> None:
        for outcome in outcomes:
            if outcome.is_fault != ((step, outcome.phase) in self._plan.skips) and not self._parting:
                who = "only the replay" if outcome.is_fault else "only the run"
                self._parting = f"at step {step}, where {who} skips the update of phase '{outcome.phase}'"
        if line is None:
            return
        logged, self._lines = self._plan.train_lines[step], self._lines + 1
        for name, value in strict(line).items():
            distance = _distance(logged[name], value) if name in logged else 0.0
            self._furthest = max(self._furthest, (distance, f"{name} at step {step}"))
            # Rounding can tip a count, such as an accuracy, a long way.
            is_smooth = name.rpartition("/")[2] in ("loss", "grad_norm", "lr")
            if distance > self._tolerance and (is_smooth or self._is_exact) and not self._parting:
                self._parting = f"at the line of step {step}: {name} was {logged[name]}, and is now {value}"
        self._last_met = self._last_met if self._parting else step

    @property
    def breaks_promise(self) -> bool:
        return self._is_exact and bool(self._parting)

    def verdict(self) -> str:
        lines, (distance, place) = f"{self._lines} logged line{'s' * (self._lines != 1)}", self._furthest
        if self._parting:
            since = f" They still met at step {self._last_met}." * (self._last_met > self._plan.first)
            found = [
                f"The replay and the run part {self._parting}.{since}",
                *([] if self._devices else self._suspects()),
            ]
        elif not self._lines:
            found = ["The run has logged no line for these steps to compare with."]
        elif distance == 0:
            found = [f"The replay meets the run to the bit, in {lines}."]
        else:
            found = [
                f"The replay meets the run to within {distance:.1g} of each value, in {lines}. Furthest is {place}."
            ]
            found += [] if self._config.bitwise else ["Only a run with bitwise: true is met to the bit."]
        if self._devices:
            found.append(
                f"The run was on {min(self._devices)}, and this is {self._hardware['device']}. "
                "The samples are the same, but dropout, other draws on the device and the bits are not."
            )
        if self._needs_processes and (distance or self._parting):
            setting = "shared_batch_norm" if self._config.shared_batch_norm else "sharding: full"
            found.append(
                f"With {setting}, the values may depend on the run's {min(self._needs_processes)} process(es)."
            )
        found += [f"Changed since the checkpoint: {change}" for change in dict.fromkeys(map(str, self.changes))]
        return "\n".join(found)

    def _suspects(self) -> list[str]:
        start = self._plan.starts[0]
        now = {"version of": machine.versions(), "hardware": self._hardware["name"]}
        then = {"version of": start["versions"], "hardware": start.get("hardware", self._hardware)["name"]}
        found = [f"  {Change(key.replace('.', ' '), old, new)}" for key, old, new in differences(then, now)]
        found += [f"  you gave {override}" for override in self._overrides]
        file = Path((self._config.recipe or "").rpartition(":")[0])
        if file.suffix == ".py" and (edited := file.stat().st_mtime) > start["time"]:
            found.append(f"  {file} was edited on {datetime.datetime.fromtimestamp(edited):%Y-%m-%d at %H:%M}")
        cause = "The code or the data has changed since, or the task breaks the rules, which `samestep verify` shows."
        cause += "" if self._is_exact else " Rounding, too, can grow that large over many steps."
        return [cause + " What is known to differ:" * bool(found), *found]
