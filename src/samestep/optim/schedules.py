"""The learning rate as a function of the step. Only `plateau` depends on anything else."""

import bisect
import inspect
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from samestep.errors import InputError
from samestep.optim.settings import ScheduleSettings
from samestep.units import RunSize

_MOST_STEPS_TRIED = 20_000  # at the start, so that a bad rate does not show only when its step comes

Schedule = Callable[[int], float]
"""From the number of steps done to the rate of the next."""
Rates = Callable[[int], list[float]]
"""The same, for each of an optimiser's peak rates."""


@dataclass
class Plateau:
    """Counts the falls of the rate as PyTorch's `ReduceLROnPlateau` does. Every process is told the same scores."""

    settings: ScheduleSettings
    first_step: int
    """Scores from the warm-up do not count."""
    falls: int = 0
    best: float | None = None
    without_gain: int = 0
    cooling: int = 0

    def observe(self, step: int, score: float, lower_is_better: bool) -> None:
        if step < self.first_step:
            return
        settings, sign = self.settings, -1 if lower_is_better else 1
        if math.isfinite(score) and (
            self.best is None or sign * (score - self.best) > abs(self.best) * (settings.threshold or 0)
        ):
            self.best, self.without_gain = score, 0
        else:
            self.without_gain += 1
        if self.cooling:
            self.cooling, self.without_gain = self.cooling - 1, 0
        if self.without_gain > (settings.patience or 0):
            self.falls, self.cooling, self.without_gain = self.falls + 1, settings.cooldown or 0, 0

    def lowered(self, schedule: Schedule) -> Schedule:
        gamma, floor = self.settings.gamma or 0.0, self.settings.min_lr or 0.0
        return lambda step: max((rate := schedule(step)) * gamma**self.falls, min(floor, rate))

    def forget_best(self) -> None:
        self.best, self.without_gain = None, 0

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("falls", "best", "without_gain", "cooling")}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        vars(self).update({name: stored[name] for name in self.state_dict()})


def rates_from_settings(
    settings: ScheduleSettings, peaks: list[float], size: RunSize, plateau: Plateau | None = None
) -> Rates:
    schedules = [make_schedule(settings, peak, size) for peak in peaks]
    first, *others = schedules if plateau is None else map(plateau.lowered, schedules)
    return (lambda step: [first(step), *(other(step) for other in others)]) if others else lambda step: [first(step)]


def rates_from_function(factor: Callable[[int, int], Any], peaks: list[float], size: RunSize, phase: str) -> Rates:
    def rates(step: int) -> list[float]:
        share = factor(step, size.total_steps)
        if not isinstance(share, numbers.Real | Tensor) or not 0 <= float(share) < math.inf:
            raise InputError(
                f"The schedule {name_of(factor)} of phase '{phase}' gives {share!r} at step {step} of "
                f"{size.total_steps}. It must return a finite number that is not negative."
            )
        return [peak * float(share) for peak in peaks]

    try:
        inspect.signature(factor).bind(0, 1)
    except TypeError:
        raise InputError(f"The schedule {name_of(factor)} must take two arguments: step and total_steps.") from None
    for step in range(0, size.total_steps, -(-size.total_steps // _MOST_STEPS_TRIED) or 1):
        rates(step)
    rates(max(size.total_steps - 1, 0))
    return rates


def name_of(function: Callable[..., Any]) -> str:
    return f"`{getattr(getattr(function, 'func', function), '__name__', type(function).__name__)}`"


def make_schedule(settings: ScheduleSettings, lr: float, size: RunSize) -> Schedule:
    warmup = settings.warmup.steps(size)
    main = _SHAPES[settings.name](settings, lr, warmup, size)
    if warmup == 0:
        return main
    start, peak = settings.warmup_start_lr, lr if settings.starts_after_warmup else main(warmup)

    def rate(step: int) -> float:
        if step >= warmup:
            return main(step)
        if settings.warmup_shape == "exponential":
            return start * (peak / start) ** (step / warmup)
        return start + (peak - start) * (step + 1) / warmup  # no step is wasted at a rate of zero

    return rate


def follows_run_length(settings: ScheduleSettings) -> bool:
    lengths = [settings.warmup, *(settings.period or ()), *(settings.milestones or ())]
    lengths += [position for position, _ in settings.points or ()]
    lengths += [settings.timescale] if settings.timescale else []
    spans_run = settings.name in ("polynomial", "one_cycle") or (settings.name == "cosine" and settings.period is None)
    return spans_run or any(length.unit == "percent" and length.amount for length in lengths)


def _constant(settings: ScheduleSettings, lr: float, warmup: int, size: RunSize) -> Schedule:
    return lambda step: lr


def _cosine(settings: ScheduleSettings, lr: float, warmup: int, size: RunSize) -> Schedule:
    floor = settings.min_lr or 0.0
    periods = [period.steps(size) for period in settings.period or ()] or [max(size.total_steps - warmup, 1)]
    starts = [0, *accumulate(periods[:-1])]
    weights = [1.0, *(settings.restart_weights or ())]
    runs_once = settings.starts_after_warmup
    origin = max(warmup - 1, 0) if runs_once else warmup  # its top is then the warm-up's last step

    def rate(step: int) -> float:
        listed = bisect.bisect_right(starts, step - origin) - 1
        repeats, position = divmod(step - origin - starts[listed], periods[listed])
        if repeats and (settings.period is None or runs_once):
            return floor
        weight = weights[min(listed + repeats, len(weights) - 1)]
        return floor + (lr * weight - floor) * (1 + math.cos(math.pi * position / periods[listed])) / 2

    return rate


def _multistep(settings: ScheduleSettings, lr: float, warmup: int, size: RunSize) -> Schedule:
    milestones = sorted(milestone.steps(size) for milestone in settings.milestones or ())
    if settings.starts_after_warmup:  # without a warm-up, update m itself has the lower rate
        milestones = [milestone + warmup if warmup else milestone - 1 for milestone in milestones]
    gamma = settings.gamma or 0.0
    return lambda step: lr * gamma ** bisect.bisect_right(milestones, step)


def _polynomial(settings: ScheduleSettings, lr: float, warmup: int, size: RunSize) -> Schedule:
    floor, power, span = settings.min_lr or 0.0, settings.power or 1.0, max(size.total_steps - warmup, 1)
    return lambda step: floor + (lr - floor) * max(1 - (step - warmup) / span, 0.0) ** power


def _piecewise(settings: ScheduleSettings, lr: float, warmup: int, size: RunSize) -> Schedule:
    points = settings.points or ()
    steps, shares = [position.steps(size) for position, _ in points], [share for _, share in points]
    if any(later < earlier for earlier, later in pairwise(steps)):
        raise InputError(f"schedule.points: the positions must not go back, but in steps they are {steps}.")

    def rate(step: int) -> float:
        after = bisect.bisect_right(steps, step)
        if after in (0, len(steps)):
            return lr * shares[max(after - 1, 0)]
        along = (step - steps[after - 1]) / (steps[after] - steps[after - 1])
        return lr * (shares[after - 1] + (shares[after] - shares[after - 1]) * along)

    return rate


def _inverse_sqrt(settings: ScheduleSettings, lr: float, warmup: int, size: RunSize) -> Schedule:
    timescale = max(settings.timescale.steps(size) if settings.timescale else warmup, 1)
    return lambda step: lr / math.sqrt((step - warmup + timescale) / timescale)


def _one_cycle(settings: ScheduleSettings, lr: float, warmup: int, size: RunSize) -> Schedule:
    assert settings.peak_at and settings.div_factor and settings.final_div_factor
    first, top, end = lr / settings.div_factor, float(settings.peak_at.exact_steps(size)) - 1, size.total_steps - 1
    last = first / settings.final_div_factor

    def rate(step: int) -> float:
        start, stop, along = (first, lr, step / top) if step < top else (lr, last, (step - top) / max(end - top, 1))
        return stop + (start - stop) * (1 + math.cos(math.pi * min(along, 1))) / 2

    return rate


_SHAPES = {
    "constant": _constant,
    "cosine": _cosine,
    "multistep": _multistep,
    "polynomial": _polynomial,
    "piecewise": _piecewise,
    "inverse_sqrt": _inverse_sqrt,
    "one_cycle": _one_cycle,
    "plateau": _constant,
}
