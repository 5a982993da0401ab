"""`samestep lr-find`: Smith's learning-rate range test."""

import contextlib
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
from samestep.results import charts, outputs

if TYPE_CHECKING:
    from samestep.engine.session import Plan
    from samestep.parallel.world import World

_SMOOTHED_SHARE = 0.08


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


@dataclass(frozen=True)
class SweepCommand(TrainCommand):
    sweep: Sweep = field(kw_only=True)

    def perform(self, plan: "Plan", world: "World") -> int:
        from samestep.engine.trainer import Trainer

        lines: list[dict[str, Any]] = []
        job = replace(plan.job, val=None, observer=lambda event: lines.append(event.get("values", {})))
        prefix, points = f"{self.sweep.phase}/" if self.sweep.phase else "", list[tuple[float, float]]()
        logging.getLogger("samestep").setLevel(logging.ERROR)
        steps: Any = Trainer._for_command(replace(plan, job=job), world.member).steps()
        for _ in steps:
            line = next((line for line in reversed(lines) if line), {})
            rate, loss = (
                line.get(prefix + key, line.get(key) if "/" not in "".join(line) else None) for key in ("lr", "loss")
            )
            if loss is not None and math.isfinite(loss):
                points.append((rate, loss))
            is_lost = bool(points) and not self.sweep.phase and line.get("loss") is None
            if world.broadcast(is_lost or self.sweep.has_diverged([loss for _, loss in points])):
                break
        with contextlib.suppress(RunError):  # the weights may be past saving, and are not wanted
            steps.close()
        with world.together():
            if world.is_first:
                _conclude(self.sweep, points)
        return FINISHED


def _conclude(sweep: Sweep, points: list[tuple[float, float]]) -> None:
    if len(points) < 5:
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
        advice += f"Try {key}={min(rates[steepest], rates[lowest] / 10):.1e}"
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
