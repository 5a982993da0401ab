"""The values of a train line: weighted means since the line before, with the same bits on any number of processes."""

import functools
import logging
import math
import operator
from collections import deque
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from samestep.engine.progress import Progress
from samestep.engine.skips import SkippedUpdates
from samestep.engine.update import UpdateResult
from samestep.parallel.world import World

logger = logging.getLogger(__name__)

_MOST_UNREAD_RESULTS = 1000
_RECENT_STEPS = 50

_ExactSums = dict[str, tuple[Fraction | None, Fraction | None]]
"""A weighted sum and its weight, as fractions, which add up to the same in any order. None is not finite."""


class TrainMetrics:
    def __init__(self, phases: list[str], progress: Progress, world: World, skipped: SkippedUpdates) -> None:
        self._progress, self._world, self._skipped = progress, world, skipped
        self._prefixes = {name: f"{name}/" if len(phases) > 1 else "" for name in phases}
        self._unread: list[UpdateResult] = []
        self._losses: dict[str, float] = {}
        self._weights: deque[tuple[int, float]] = deque(maxlen=_RECENT_STEPS)

    @property
    def latest_loss(self) -> float | None:
        return sum(self._losses.values()) if self._losses else None

    def weight_per_sample(self, batch_size_at: Callable[[int], int]) -> float:
        """Over the latest steps, as the first phase of each has counted it."""
        return sum(weight for _, weight in self._weights) / (sum(batch_size_at(n) for n, _ in self._weights) or 1)

    def add(self, results: list[UpdateResult]) -> None:
        """On a GPU, results wait for the next train line, because reading one waits for the device."""
        self._unread += results
        if self._world.is_cpu or len(self._unread) >= _MOST_UNREAD_RESULTS:
            self.read_results()

    def read_results(self) -> None:
        """A collective where an update was skipped."""
        results, self._unread = self._unread, []
        latest = self._progress.latest_values
        for name, value in latest.items():
            if type(value) is not float and not isinstance(value, int | float):
                latest[name] = float(value)
        for result in results:
            prefix = self._prefixes[result.phase]
            if not self._weights or self._weights[-1][0] != result.step:
                self._weights.append((result.step, float(result.weight)))
            for name, value in result.latest_values.items():
                self._progress.latest_values[prefix + name] = value
            if result.loss_scale is not None:
                self._progress.latest_values[f"{prefix}loss_scale"] = float(result.loss_scale.value)
            if result.ok:
                self._count(result, prefix)
            else:
                self._skipped.add(result)

    def _count(self, result: UpdateResult, prefix: str) -> None:
        if result.phase not in self._losses and not result.had_gradient:
            logger.warning(
                "At step %d the loss of phase '%s' depends on no trainable parameter of its module.",
                *(result.step + 1, result.phase),
            )
        self._progress.has_updated = True
        self._progress.skips_in_a_row.pop(result.phase, None)
        self._losses[result.phase] = float(result.weighted_loss) / float(result.weight)
        for micro in result.losses:
            if weight := float(micro.weight):
                for name, value in micro.values.items():
                    self._accumulate(micro.position, prefix + name, float(value), weight)
        if self._world.is_first:
            for name, norm in result.grad_norms.items():
                self._accumulate(0, prefix + name, float(norm), 1.0)

    def _accumulate(self, position: int, name: str, value: float, weight: float) -> None:
        # One sum for each position in the batch. A position is never split between processes, so neither is a rounding.
        sums = self._progress.unlogged_sums.setdefault(position, {}).setdefault(name, [0.0, 0.0])
        sums[0] += value * weight
        sums[1] += weight

    def all_unlogged_sums(self) -> dict[int, dict[str, list[float]]]:
        """A collective. Those of every process, for a checkpoint."""
        self.read_results()
        return dict(sorted(self._world.fold(self._progress.unlogged_sums, operator.or_).items()))

    def take_values(self) -> dict[str, Any]:
        """A collective. The next train line."""
        self.read_results()
        progress = self._progress
        own = [{name: (_exact(a), _exact(b)) for name, (a, b) in s.items()} for s in progress.unlogged_sums.values()]
        totals = self._world.fold(functools.reduce(_add, own, _ExactSums()), _add)
        progress.unlogged_sums, progress.logged_step = {}, progress.step
        means = {name: float(a / b) if a is not None and b else math.nan for name, (a, b) in totals.items()}
        values = dict(sorted((means | progress.latest_values).items()))
        losses = [values[name] for prefix in self._prefixes.values() if (name := f"{prefix}loss") in values]
        rates = [values[name] for prefix in self._prefixes.values() if (name := f"{prefix}lr") in values]
        return {"loss": sum(losses) if losses else None, "lr": rates[0] if rates else 0.0} | values


def _exact(value: float) -> Fraction | None:
    return Fraction(value) if math.isfinite(value) else None


def _add(left: _ExactSums, right: _ExactSums) -> _ExactSums:
    def add(a: Fraction | None, b: Fraction | None) -> Fraction | None:
        return None if a is None or b is None else a + b

    both = {name: (add(a, right[name][0]), add(b, right[name][1])) for name, (a, b) in left.items() if name in right}
    return left | right | both
