"""What all processes must act on at the same step: an error, a stop, an interval that is due.

What one process alone may notice is a flag, which travels with the gradients.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from samestep.config.schema import Config
from samestep.parallel.world import World
from samestep.processes import stop_request
from samestep.units import RunSize, StepInterval


class _Flags(NamedTuple):
    failed: bool = False
    signal: bool = False
    time_up: bool = False
    reports: bool = False
    """A process has pictures or unreadable samples for the log."""
    log: bool = False
    """This and the next two are intervals in minutes that have passed on rank 0's clock."""
    save: bool = False
    keep: bool = False


class StepFlags:
    LENGTH = len(_Flags._fields)

    def __init__(
        self,
        world: World,
        deadline: float | None = None,
        timers: Mapping[str, float] | None = None,
        has_reports: Callable[[], bool] = bool,
    ) -> None:
        """`deadline` is on the monotonic clock. `timers` has the seconds of `log`, `save` and `keep`, where timed."""
        self._world, self._deadline, self._has_reports = world, deadline, has_reports
        self._timers = dict(timers or {}) if world.is_first else {}
        self._due_at = {name: time.monotonic() + seconds for name, seconds in self._timers.items()}
        self._raised: set[str] = set()
        self.own_stop_reason: str | None = None
        """Set on any one process, it stops all as a signal does."""

    def own_counts(self) -> Sequence[int]:
        now = time.monotonic()
        return _Flags(
            failed=self._world.has_failed,
            signal=(stop_request.signal_name or self.own_stop_reason) is not None,
            time_up=self._deadline is not None and now >= self._deadline,
            reports=self._has_reports(),
            **{name: now >= due_at for name, due_at in self._due_at.items()},
        )

    def set_totals(self, totals: Sequence[int]) -> None:
        """Takes the sums of all processes' counts, and raises any process's deferred error."""
        if any(totals):
            raised = {name for name, total in zip(_Flags._fields, totals, strict=True) if total}
            if "failed" in raised:
                self._world.raise_failures()
            self._raised |= raised

    def all_reduce(self) -> None:
        """A collective, for where no gradients carry the flags."""
        self.set_totals(self._world.add_counts(self.own_counts()))

    @property
    def stop_reason(self) -> str | None:
        if "signal" in self._raised:
            return stop_request.signal_name or self.own_stop_reason or "a signal to another rank"
        return "the time limit" if "time_up" in self._raised else None

    def take(self, name: str) -> bool:
        """Whether any process has raised this flag. It is lowered, and its timer starts again."""
        if name not in self._raised:
            return False
        self._raised.remove(name)
        if name in self._timers:
            self._due_at[name] = time.monotonic() + self._timers[name]
        return True


class Intervals:
    """At which steps to log, evaluate and save."""

    def __init__(self, config: Config, size: RunSize) -> None:
        given = {"log": config.log.every, "save": config.checkpoint.every, "keep": config.checkpoint.keep_every}
        self.timers = {name: every.seconds for name, every in given.items() if every and every.is_time}
        """Those in minutes. Clocks differ, so `StepFlags` tells all processes when rank 0 finds one due."""
        self._steps = {name: StepInterval(every, size) for name, every in given.items() if every and not every.is_time}
        rules = [(rule.after.steps(size), StepInterval(rule.every, size)) for rule in config.eval.every]
        self._eval_rules = sorted(rules, key=lambda rule: -rule[0])

    def is_due(self, name: str, step: int, flags: StepFlags) -> bool:
        """Ask once a step: an interval in minutes starts again when it has been found due."""
        return self._steps[name].ends_at(step) if name in self._steps else flags.take(name)

    def evaluates_at(self, step: int) -> bool:
        for after, interval in self._eval_rules:
            if step >= after:
                return interval.ends_at(step)
        return False
