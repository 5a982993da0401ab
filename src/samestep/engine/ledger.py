"""The account of the steps taken: values for the log, updates that were skipped, samples that could not be read."""

import functools
import logging
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from samestep.data.reading import BadSample
from samestep.engine.judge import Verdict
from samestep.engine.phase import PhaseRecord
from samestep.engine.progress import Progress
from samestep.engine.setup import Setup
from samestep.errors import RunError, abridge

logger = logging.getLogger(__name__)

MOST_SKIPS_IN_A_ROW = 10
_BAD_SAMPLES_ALWAYS_ALLOWED = 10
_MOST_WARNINGS = 20
_MOST_UNREAD_RECORDS = 1000


_UNIT_BITS = 1074  # every float is a whole multiple of 2 to the minus this

Sums = dict[str, tuple[int | None, int | None]]
"""A weighted sum and its weight as whole numbers, which add up to the same in any order. None is not finite."""


def _exact(value: float) -> int | None:
    if not math.isfinite(value):
        return None
    numerator, denominator = value.as_integer_ratio()
    return numerator << (_UNIT_BITS + 1 - denominator.bit_length())


def _add_sums(left: Sums, right: Sums) -> Sums:
    def add(a: int | None, b: int | None) -> int | None:
        return None if a is None or b is None else a + b

    both = {name: (add(a, right[name][0]), add(b, right[name][1])) for name, (a, b) in left.items() if name in right}
    return left | right | both


def _ratio(total: int | None, weight: int | None) -> float:
    return total / weight if total is not None and weight else math.nan


class Ledger:
    def __init__(self, setup: Setup, progress: Progress, phases: list[str], event: Callable[..., None]) -> None:
        self._setup = setup
        self._progress = progress
        self._event = event
        self._prefixes = {name: f"{name}/" if len(phases) > 1 else "" for name in phases}
        self._unread: list[PhaseRecord] = []
        self._losses: dict[str, float] = {}
        self._updated: set[str] = set()
        self._last_skip = progress.step
        self._warnings: dict[str, int] = {}
        self._bad = {name: set(numbers) for name, numbers in progress.bad_samples.items()}

    @property
    def latest_loss(self) -> float | None:
        return sum(self._losses.values()) if self._losses else None

    @property
    def is_skipping(self) -> bool:
        """Whether a phase's latest update was skipped, and not so long ago that the phase may be over."""
        return bool(self._progress.skips_in_a_row) and self._progress.step < self._last_skip + MOST_SKIPS_IN_A_ROW

    def check_something_was_learnt(self) -> None:
        with self._setup.world.together():
            if self._progress.step in self._progress.skips_in_a_row.values():
                raise RunError("Every update of this run was skipped for values that are not finite. See events.jsonl.")

    def add(self, records: list[PhaseRecord]) -> None:
        """On an accelerator, records wait for the next log line, because reading one waits for the device."""
        self._unread += records
        if self._setup.world.reads_freely or len(self._unread) >= _MOST_UNREAD_RECORDS:
            self.read_records()

    def read_records(self) -> None:
        """A collective where an update was skipped."""
        records, self._unread = self._unread, []
        for record in records:
            verdict, prefix = record.verdict, self._prefixes[record.phase]
            for name, value in record.latest.items():
                self._progress.latest_values[prefix + name] = value
            if verdict.loss_scale is not None:
                self._progress.latest_values[f"{prefix}loss_scale"] = float(verdict.loss_scale)
            if verdict.updated:
                self._count(record, verdict, prefix)
            elif verdict.backed_off:
                self._event("loss_scale", record.step + 1, phase=record.phase, loss_scale=float(verdict.loss_scale))
            elif verdict.weight != 0:
                self._note_skip(record, verdict)

    def _count(self, record: PhaseRecord, verdict: Verdict, prefix: str) -> None:
        self._progress.skips_in_a_row.pop(record.phase, None)
        self._losses[record.phase] = float(verdict.weighted_loss) / float(verdict.weight)
        for position, _, weight, values in record.logged:
            if weight := float(weight):
                for name, value in values.items():
                    self._accumulate(position, prefix + name, float(value), weight)
        if self._setup.world.is_first:
            for name, norm in verdict.grad_norms.items():
                self._accumulate(0, prefix + name, float(norm), 1.0)
        is_first_update = record.phase not in self._updated
        self._updated.add(record.phase)
        if is_first_update and not record.had_gradient:
            logger.warning(
                "At step %d the loss of phase '%s' depends on no trainable parameter of its module.",
                record.step + 1,
                record.phase,
            )

    def _accumulate(self, position: int, name: str, value: float, weight: float) -> None:
        # One sum for each position in the batch: a position is never split between processes, so no rounding is.
        sums = self._progress.unlogged_sums.setdefault(position, {}).setdefault(name, [0.0, 0.0])
        sums[0] += value * weight
        sums[1] += weight

    def _note_skip(self, record: PhaseRecord, verdict: Verdict) -> None:
        world, progress = self._setup.world, self._progress
        counted = [entry for entry in record.logged if entry.weight != 0]
        own = [(e.indices, [name for name, value in e.values.items() if not math.isfinite(value)]) for e in counted]
        parts = world.fold(own, operator.add)
        suspects = [indices for indices, names in parts if "loss" in names] or [indices for indices, _ in parts]
        samples = [index for indices in suspects for index in indices]
        causes = {"loss": verdict.weighted_loss, "gradient": verdict.grad_norms["grad_norm"], "buffer": math.nan}
        what = next(name for name, value in causes.items() if not math.isfinite(value))
        if terms := sorted({name for _, names in parts for name in names} - {"loss"}):
            what += f" ({abridge(terms)})"
        in_a_row = progress.skips_in_a_row[record.phase] = progress.skips_in_a_row.get(record.phase, 0) + 1
        progress.skipped_updates += 1
        self._last_skip = record.step
        self._event("skipped_step", record.step + 1, phase=record.phase, reason=f"non-finite {what}", samples=samples)
        text = f"step {record.step + 1}, phase '{record.phase}': non-finite {what} among samples {abridge(samples, 8)}"
        self._warn("skipped updates", f"Skipped the update of {text}.")
        if in_a_row >= MOST_SKIPS_IN_A_ROW:
            with world.together():
                raise RunError(
                    f"{in_a_row} updates in a row were skipped, the last at {text}.\n"
                    "No checkpoint was saved since the first of them. Check those samples (events.jsonl lists all), "
                    "or lower optimizer.lr or set optimizer.clip_norm, and resume with --accept-changes."
                )

    def _warn(self, kind: str, text: str) -> None:
        count = self._warnings[kind] = self._warnings.get(kind, 0) + 1
        if count <= _MOST_WARNINGS:
            logger.warning(
                "%s", text + (f" Further {kind} are only in events.jsonl." if count == _MOST_WARNINGS else "")
            )

    def note_bad_samples(self, samples: Iterable[BadSample], lengths: dict[str, int], step: int) -> None:
        """Every process is given the same samples."""
        share = self._setup.config.max_bad_share
        with self._setup.world.together():
            for sample in samples:
                known = self._bad.setdefault(sample.dataset, set())
                if sample.number in known:
                    continue
                known.add(sample.number)
                self._progress.bad_samples.setdefault(sample.dataset, []).append(sample.number)
                details = {"dataset": sample.dataset, "index": sample.number, "file": sample.file}
                self._event("skipped_sample", step, **details, reason=sample.reason)
                self._warn("unreadable samples", f"Skipped {sample}")
                if len(known) > max(_BAD_SAMPLES_ALWAYS_ALLOWED, share * lengths[sample.dataset]):
                    raise RunError(
                        f"{len(known)} of the {lengths[sample.dataset]} {sample.dataset} samples cannot be read, more "
                        f"than max_bad_share={share:g} allows for bad_samples=skip. The last is {sample}\n"
                        "events.jsonl lists them. Mend the data, or raise max_bad_share."
                    )

    def all_unlogged_sums(self) -> dict[int, dict[str, list[float]]]:
        """A collective."""
        self.read_records()
        return dict(sorted(self._setup.world.fold(self._progress.unlogged_sums, operator.or_).items()))

    def take_train_values(self) -> dict[str, Any]:
        """A collective. The weighted means since the last train line."""
        self.read_records()
        own: Iterable[Sums] = (
            {name: (_exact(a), _exact(b)) for name, (a, b) in sums.items()}
            for sums in self._progress.unlogged_sums.values()
        )
        mine: Sums = functools.reduce(_add_sums, own, {})
        totals = self._setup.world.fold(mine, _add_sums)
        self._progress.unlogged_sums = {}
        self._progress.logged_step = self._progress.step
        values = {name: _ratio(*both) for name, both in totals.items()} | self._progress.latest_values
        losses = [values[name] for prefix in self._prefixes.values() if (name := f"{prefix}loss") in values]
        rates = [values[name] for prefix in self._prefixes.values() if (name := f"{prefix}lr") in values]
        return {"loss": sum(losses) if losses else None, "lr": rates[0] if rates else 0.0} | dict(
            sorted(values.items())
        )
