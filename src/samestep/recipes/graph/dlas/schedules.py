"""DL-Art-School's schedules, as functions of the step alone."""

import bisect
import math

from samestep.recipes.graph.dlas.settings import ScheduleEntry


def share_of_rate(entry: ScheduleEntry, step: int, total_steps: int) -> float:
    return rate_at(entry, step) / entry.lr if entry.lr else 0.0


def rate_at(entry: ScheduleEntry, step: int, group: int = 0) -> float:
    if step < entry.warmup_iter:
        return entry.lr * step / entry.warmup_iter
    if entry.periods:
        return _cosine(entry, step)
    if entry.force_lr is not None:
        return entry.force_lr
    if step + 1 < entry.warmup_steps:
        return entry.lr * (step + 1) / entry.warmup_steps
    if entry.group_starts:
        return entry.lr * entry.gamma ** sum(entry.group_starts[group] + at <= step for at in entry.milestones)
    restarts = zip(entry.restarts, entry.restart_weights, strict=True)
    start, weight = max(((at, weight) for at, weight in restarts if at <= step), default=(-1, 1.0))
    return entry.lr * weight * entry.gamma ** sum(start < milestone <= step for milestone in entry.milestones)


def _cosine(entry: ScheduleEntry, step: int) -> float:
    if (step := step - entry.delay) < 0:
        return entry.lr
    restarts, weights = entry.restarts or [0], entry.restart_weights or [1.0]
    cycle = bisect.bisect_right(restarts, step)
    period = entry.periods[min(cycle, len(entry.periods) - 1)]
    position = step - restarts[cycle - 1] if cycle else step + 1
    # If the next restart is late, the curve climbs again, towards the full rate.
    peak = entry.lr * (weights[cycle - 1] if cycle and position <= period else 1)
    return entry.min_lr + (peak - entry.min_lr) * (1 + math.cos(math.pi * position / period)) / 2
