"""From a whole update down to its micro-batches, and from the worst of those down to their samples.

Every function that takes `Passes` is a collective, and gives all processes the same result.
"""

import contextlib
import functools
import math
import operator
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from samestep.engine.diagnosis.non_finite import Fault, first_fault, largest_value, noting_faults
from samestep.engine.diagnosis.passes import Measured, Passes
from samestep.engine.diagnosis.samples import NotingCollate, Samples
from samestep.parallel.world import raised_everywhere

_STANDS_OUT = 3.0
_UNUSUAL_INPUT = 30.0


def times_usual(value: float, usual: Sequence[float]) -> float:
    """How many times the median of the finite `usual` values this is. It also serves for a loss below 0."""
    if not math.isfinite(value):
        return math.inf
    median = statistics.median([each for each in usual if math.isfinite(each)] or [value])
    return 1 + (value - median) / max(abs(median), 1e-12)


def _against_others(values: Sequence[float]) -> list[float]:
    if len(values) > 50:  # one value hardly moves the median
        median = [statistics.median([each for each in values if math.isfinite(each)] or [0.0])]
        return [times_usual(value, median) for value in values]
    return [times_usual(value, [*values[:n], *values[n + 1 :]]) for n, value in enumerate(values)]


@dataclass
class Part:
    """A micro-batch."""

    position: int
    indices: list[int]
    measured: Measured
    faults: list[Fault]
    inputs: list[float]
    """Each sample's largest value."""
    fault: Fault | None = None
    unusual: list[int] = field(default_factory=list)
    """The rows whose input is far larger than the step's others, or is not finite."""
    score: float = 1.0

    @property
    def stands_out(self) -> bool:
        return self.score >= _STANDS_OUT


@dataclass
class Survey:
    whole: Measured
    parts: list[Part]
    """The worst first."""
    fault: Fault | None
    usual_input: float


@dataclass
class Narrowed:
    method: str
    """Each sample `alone`, or the rest `without` it; empty if the task takes neither."""
    each: list[Measured]
    culprits: list[int]
    """Rows."""
    obstacle: str = ""


class Examination:
    def __init__(self, passes: Passes, noting: NotingCollate) -> None:
        self._passes, self._world = passes, passes.world
        with self._world.together():
            step, source = passes.state.step, passes.run.batches
            self._samples = {position: Samples(micro, step, source, noting) for position, micro in passes.own.items()}

    def survey(self) -> Survey:
        passes = self._passes
        with self._noting(0) as own:
            whole = passes.whole()
        faults = self._world.fold(own, operator.add)
        parts = [part for part in map(self._look_at, passes.indices) if part.measured.weight]
        harmless = {fault.module for part in parts if part.measured.is_finite for fault in part.faults}
        inputs = [value for part in parts for value in part.inputs]
        usual = statistics.median([value for value in inputs if 0 < value < math.inf] or [math.inf])
        is_missing_usual = 2 * sum(not math.isfinite(value) for value in inputs) > len(inputs)
        losses = _against_others([0.0 if passes.is_whole_batch else part.measured.loss for part in parts])
        norms = _against_others([part.measured.grad_norm for part in parts])
        for part, loss, norm in zip(parts, losses, norms, strict=True):
            part.fault = None if part.measured.is_finite else first_fault(part.faults, harmless)
            part.unusual = [
                row
                for row, value in enumerate(part.inputs)
                if (value > _UNUSUAL_INPUT * usual if math.isfinite(value) else not is_missing_usual)
            ]
            part.score = max(loss, norm, _STANDS_OUT * bool(part.unusual)) if part.measured.is_finite else math.inf
        # With a loss over the whole batch, one sample spoils every gradient, but only its own forward pass.
        if passes.is_whole_batch and any(map(_is_spoilt_forward, parts)):
            for part in (part for part in parts if not _is_spoilt_forward(part)):
                part.score, part.fault = _STANDS_OUT * bool(part.unusual), None
        parts.sort(
            key=lambda part: (not _is_spoilt_forward(part), part.score < math.inf and not part.unusual, -part.score)
        )
        fault = None if whole.is_finite else first_fault(faults, harmless)
        if parts and parts[0].fault and not (fault and fault.is_forward and not parts[0].fault.is_forward):
            fault = parts[0].fault
        return Survey(whole, parts, fault, usual)

    @contextlib.contextmanager
    def _noting(self, samples: int, *, is_wanted: bool = True) -> Iterator[list[Fault]]:
        faults: list[Fault] = []
        with noting_faults(self._passes.state.task, samples, faults) if is_wanted else contextlib.nullcontext():
            yield faults

    def _look_at(self, position: int) -> Part:
        passes, indices = self._passes, self._passes.indices[position]
        with self._noting(len(indices), is_wanted=position in passes.own) as faults:
            measured = passes.one(position)
        faults, inputs = passes.from_owner(
            position, lambda: (faults, [*map(largest_value, self._samples[position].each)])
        )
        return Part(position, indices, measured, faults, inputs)

    def narrow(self, survey: Survey, part: Part) -> Narrowed:
        """Each sample is tried alone. Where that cannot tell, the rest is tried without it."""
        passes, count, rows = self._passes, len(part.indices), part.fault.rows if part.fault else []
        if count == 1:
            return Narrowed("alone", [part.measured], [0] * part.stands_out)
        found = Narrowed("", [], [])
        for method in ("alone", "without")[passes.is_whole_batch :]:
            try:
                with passes.running_statistics() if method == "alone" else contextlib.nullcontext():
                    each = [self._try(part, row, method) for row in range(count)]
            except Exception as error:
                if not raised_everywhere(error):
                    raise
                passes.state.buffers.restore()
                found.obstacle = found.obstacle or self._world.broadcast(f"{error!r}"[:200])
                continue
            base = survey.whole if passes.is_whole_batch else part.measured
            tried = Narrowed(method, each, _alone(each, base) if method == "alone" else _without(each, base))
            found = tried if tried.culprits or not found.method else found
            if found.culprits or not part.stands_out:
                break
        if not part.measured.is_finite and not found.culprits and len(rows) < count:
            found.culprits = rows
        return found

    def _try(self, part: Part, row: int, method: str) -> Measured:
        passes, other = self._passes, None
        rows = [row] if method == "alone" else [each for each in range(len(part.indices)) if each != row]
        with self._world.together():
            if part.position in passes.own:
                other = self._samples[part.position].only(rows, self._world.device)
        run = passes.whole if passes.is_whole_batch else functools.partial(passes.one, part.position)
        return run(other)


def _is_spoilt_forward(part: Part) -> bool:
    return part.fault is not None and part.fault.is_forward


def _alone(each: list[Measured], base: Measured) -> list[int]:
    """Those that are not finite, or else the few that outweigh all the rest together, and each of them by far."""
    if not base.is_finite:
        spoilt = [row for row, measured in enumerate(each) if not measured.is_finite]
        return spoilt if len(spoilt) < len(each) else []
    for values in ([m.grad_norm for m in each], [abs(m.loss) for m in each]):
        values = [
            0.0 if not m.weight else v if math.isfinite(v) else math.inf for v, m in zip(values, each, strict=True)
        ]
        rows = sorted(range(len(each)), key=lambda row: -values[row])
        for count in range(1, len(rows) // 2 + 1):
            least, rest = values[rows[count - 1]], [values[row] for row in rows[count:]]
            if least > max(sum(rest), _STANDS_OUT * rest[0]):
                return sorted(rows[:count])
    return []


def _without(each: list[Measured], base: Measured) -> list[int]:
    """Those without which all is finite, or else the one without which the gradient or the loss is by far the least."""
    if not base.is_finite:
        mended = [row for row, measured in enumerate(each) if measured.is_finite]
        return mended if len(mended) < len(each) else []
    for values in ([m.grad_norm for m in each], [m.loss for m in each]):
        first, second = sorted(range(len(each)), key=values.__getitem__)[:2]
        if times_usual(values[second], [values[first]]) >= _STANDS_OUT:
            return [first]
    return []
