"""`samestep lr-find`: Smith's learning-rate range test."""

import contextlib
import functools
import logging
import math
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from samestep.cli.train import Arguments, TrainCommand, read_command
from samestep.cli.trial import as_trial
from samestep.config.draft import read_source
from samestep.errors import FINISHED, InputError, RunError
from samestep.runs import charts, outputs

if TYPE_CHECKING:
    from samestep.engine.run import RunSpec
    from samestep.parallel.world import World
    from samestep.task import Phase

_SMOOTHED_SHARE = 0.08
_FEWEST_POINTS = 5
_MOST_MISSES = 3  # under fp16, a single step may overflow at any rate


@dataclass(frozen=True)
class Sweep:
    lowest: float
    highest: float
    steps: int
    phase: str | None
    plot: Path

    def smoothed(self, losses: list[float]) -> np.ndarray:
        """A mean around each step, since a running one would lag, and so suggest too high a rate."""
        reach = max(round(self.steps * _SMOOTHED_SHARE / 2), 1)
        return np.array([np.mean(losses[max(n - reach, 0) : n + reach + 1]) for n in range(len(losses))])

    def has_diverged(self, losses: list[float]) -> bool:
        smooth = self.smoothed(losses)
        return len(losses) > 5 and smooth[-1] > smooth[0] + 2 * max(abs(smooth[0]), smooth[0] - smooth.min())


class _Losses:
    """The sum of the watched phases' latest losses. The log's own sum jumps with the phases that a step has."""

    def __init__(self, phases: "list[Phase]", watched: str | None) -> None:
        prefixes = [f"{phase.name}/" if len(phases) > 1 else "" for phase in phases]
        self._phases = {
            key: phase for key, phase in zip(prefixes, phases, strict=True) if watched in (None, phase.name)
        }
        self._first: dict[str, float] = {}
        self._latest: list[dict[str, float]] = []
        self.rates: list[float] = []
        self.misses = 0
        """Steps in a row that should have given a loss."""

    def due(self, step: int) -> list[str]:
        from samestep.task import is_active

        return [key for key, phase in self._phases.items() if is_active(phase, step) and step % phase.every == 0]

    def add(self, step: int, line: dict[str, Any]) -> None:
        losses: dict[str, Any] = {key: line.get(f"{key}loss") for key in self.due(step)}
        if not all(loss is not None and math.isfinite(loss) for loss in losses.values()):
            self.misses += 1
        elif losses:
            self.misses, self._first = 0, losses | self._first
            self._latest.append((self._latest[-1] if self._latest else {}) | losses)
            self.rates.append(max(line[f"{key}lr"] for key in losses))

    @property
    def values(self) -> list[float]:
        """A phase that has not begun counts with its first loss."""
        return [sum((self._first | latest).values()) for latest in self._latest]


@dataclass(frozen=True)
class SweepCommand(TrainCommand):
    sweep: Sweep = field(kw_only=True)

    def perform(self, spec: "RunSpec", world: "World") -> int:
        from samestep.engine.session import Session

        line: dict[str, Any] = {}

        def observe(event: dict[str, Any]) -> None:
            if event["event"] == "train":
                line.clear()
                line.update(event["values"])

        spec = _with_swept_functions(spec, self.sweep)
        job = replace(spec.job, val=None, test=None, observer=observe)
        logging.getLogger("samestep").setLevel(logging.ERROR)
        steps: Any = Session(replace(spec, job=job), world).steps()
        losses = _Losses(list(job.task.phases()), self.sweep.phase)
        runs = sum(bool(losses.due(step)) for step in range(self.sweep.steps))
        for done in steps if runs >= _FEWEST_POINTS else ():
            losses.add(done - 1, line)
            is_lost = bool(losses.rates) and losses.misses >= _MOST_MISSES
            if world.broadcast(is_lost or self.sweep.has_diverged(losses.values)):
                break
        with contextlib.suppress(RunError):  # the weights may be past saving, and are not wanted
            steps.close()
        with world.together():
            if runs < _FEWEST_POINTS:
                what = self.sweep.phase or "any phase"
                raise InputError(f"--steps: only {runs} of the first {self.sweep.steps} train {what}. Take more.")
            if world.is_first:
                is_own = any(p.optimizer for p in job.task.phases() if self.sweep.phase in (None, p.name))
                _conclude(self.sweep, list(zip(losses.rates, losses.values, strict=True)), is_own)
        return FINISHED


def _with_swept_functions(spec: "RunSpec", sweep: Sweep) -> "RunSpec":
    """The settings cannot sweep an optimiser or a schedule that is a function. Other functions stand in for those."""
    job, config = spec.job, spec.config
    phases = [
        replace(p, optimizer=p.optimizer or job.optimizer, schedule=p.schedule or job.schedule)
        for p in job.task.phases()
    ]
    if not any(phase.optimizer or phase.schedule for phase in phases):
        return spec

    def rising(step: int, total_steps: int) -> float:
        return float((sweep.lowest / sweep.highest) ** (1 - step / (sweep.steps - 1)))

    @functools.cache
    def at_highest_rate(factory: Any) -> Any:
        def make(module: Any) -> Any:
            made = factory(module)
            optimizers = made if isinstance(made, list | tuple) else [made]
            groups = [group for own in optimizers for group in getattr(own, "param_groups", ()) if group.get("lr")]
            for group, rate in [(group, group["lr"] / groups[0]["lr"]) for group in groups]:
                group["lr"] = rate * sweep.highest
            return made

        return make

    values, own_settings = config.plain(), config.plain()["phases"]
    if sweep.phase is None:
        values["schedule"] = {}
        if all(phase.optimizer for phase in phases):
            del values["optimizer"]["lr"]
    for number, phase in enumerate(phases):
        if sweep.phase in (None, phase.name):
            optimizer = phase.optimizer and at_highest_rate(phase.optimizer)
            phases[number] = replace(phase, optimizer=optimizer, schedule=rising)
            own_settings.get(phase.name, {}).pop("schedule", None)
            if optimizer:
                own_settings.get(phase.name, {}).get("optimizer", {}).pop("lr", None)
    config = config.model_validate(values | {"phases": own_settings})
    vars(job.task)["phases"] = lambda: phases
    return replace(spec, job=replace(job, optimizer=None, schedule=None), config=config)


def _conclude(sweep: Sweep, points: list[tuple[float, float]], is_own_optimizer: bool) -> None:
    if len(points) < _FEWEST_POINTS:
        raise RunError(f"Only {len(points)} steps had a finite loss. Start lower, with --from {sweep.lowest / 1000:g}.")
    rates, losses = np.array(points).T
    smooth = sweep.smoothed(losses.tolist())
    lowest = int(smooth.argmin())
    steepest = int(np.gradient(smooth, np.log(rates))[: lowest + 1].argmin())
    has_fallen = smooth[0] - smooth[lowest] > np.diff(losses[: max(lowest, 5)]).std()
    marks = [(rates[steepest], "steepest"), (rates[lowest], "lowest")] if has_fallen else []
    ceiling = smooth[0] + max(smooth[0] - smooth[lowest], 0.1 * abs(smooth[0]))  # the divergence would dwarf the rest
    shown = [np.minimum(values, ceiling) for values in (smooth, np.minimum(smooth, losses), np.maximum(smooth, losses))]
    plot = charts.line_chart([charts.Curve("loss", 0, rates, *shown)], "learning rate", log_x=True, marks=marks)
    outputs.write_file(sweep.plot, charts.as_file(plot, "Loss against the learning rate").encode())
    advice = "The loss did not clearly fall. Try more --steps, or another range."
    if has_fallen:
        advice = f"The loss falls most steeply at {rates[steepest]:.2g}, and is lowest at {rates[lowest]:.2g}. "
        key = f"phases.{sweep.phase}.optimizer.lr" if sweep.phase else "optimizer.lr"
        rate = f"{min(rates[steepest], rates[lowest] / 10):.1e}"
        advice += f"Try lr={rate} for the optimiser's first group" if is_own_optimizer else f"Try {key}={rate}"
    print(advice, sweep.plot, sep="\n", file=sys.__stdout__, flush=True)


def find_rate(source: str, overrides: list[str], sweep: Sweep, nproc: int | None, overwrite: bool) -> int:
    if not 0 < sweep.lowest < sweep.highest < math.inf:
        raise InputError(f"--from must be above 0 and below --to, not {sweep.lowest:g} and {sweep.highest:g}.")
    if sweep.plot.suffix.lower() != ".svg":
        raise InputError(f"--out: the plot is an SVG file, so its name must end in .svg; {sweep.plot.name} does not.")
    if not overwrite:
        outputs.refuse_to_overwrite([sweep.plot])
    draft = read_source(source, overrides)
    phases = [sweep.phase] if sweep.phase else list(read_command(draft).phases)
    rising = {"warmup": sweep.steps - 1, "warmup_shape": "exponential", "warmup_start_lr": sweep.lowest}
    as_trial(draft, {"steps": sweep.steps, "eval": {"every": None}, "ema": None})
    for prefix in [f"phases.{name}." for name in phases] + ([] if sweep.phase else [""]):
        draft.set(f"{prefix}schedule", {"name": "constant", **rising}, "")
        draft.set(f"{prefix}optimizer.lr", sweep.highest, "")
    with tempfile.TemporaryDirectory(prefix="samestep-") as out:
        arguments = Arguments(source, [], out, nproc, started=time.monotonic())
        return SweepCommand(draft, read_command(draft), arguments, sweep=sweep).start()
