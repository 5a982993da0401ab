"""The account of the steps taken: values for the log, updates that were skipped, samples that could not be read."""

import logging
import math
from collections.abc import Callable, Iterable
from typing import Any

from samestep.data.reading import BadSample
from samestep.engine.phase import PhaseRecord, Verdict
from samestep.engine.progress import Progress
from samestep.engine.setup import Setup
from samestep.errors import RunError, abridge

logger = logging.getLogger(__name__)

MOST_SKIPS_IN_A_ROW = 10
_BAD_SAMPLES_ALWAYS_ALLOWED = 10
_MOST_WARNINGS = 20
_MOST_UNREAD_RECORDS = 1000


class Ledger:
    def __init__(self, setup: Setup, progress: Progress, phases: list[str], event: Callable[..., None]) -> None:
        self._setup = setup
        self._progress = progress
        self._event = event
        self._prefixes = {name: f"{name}/" if len(phases) > 1 else "" for name in phases}
        self._unread: list[PhaseRecord] = []
        self._losses: dict[str, float] = {}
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
            verdict = Verdict(*record.verdict.tolist())
            prefix = self._prefixes[record.phase]
            self._progress.latest_values[f"{prefix}lr"] = record.lr
            if verdict.loss_scale is not None:
                self._progress.latest_values[f"{prefix}loss_scale"] = verdict.loss_scale
            if verdict.updated:
                self._count(record, verdict, prefix)
            elif verdict.backed_off:
                self._event("loss_scale", record.step + 1, phase=record.phase, loss_scale=verdict.loss_scale)
            elif verdict.weight != 0:
                self._note_skip(record, verdict)

    def _count(self, record: PhaseRecord, verdict: Verdict, prefix: str) -> None:
        self._progress.skips_in_a_row.pop(record.phase, None)
        self._losses[record.phase] = verdict.weighted_loss / verdict.weight
        for position, _, weight, values in record.logged:
            if weight := float(weight):
                for name, value in values.items():
                    self._accumulate(position, prefix + name, float(value), weight)
        if self._setup.world.is_first:
            self._accumulate(0, f"{prefix}grad_norm", verdict.grad_norm, 1.0)
        if not record.had_gradient and not self._warnings.setdefault(f"gradient of {record.phase}", 0):
            self._warnings[f"gradient of {record.phase}"] = 1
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
        own = [(entry.indices, math.isfinite(entry.values["loss"])) for entry in record.logged if entry.weight != 0]
        parts = [part for gathered in world.gather(own) for part in gathered]
        suspects = [indices for indices, is_finite in parts if not is_finite] or [indices for indices, _ in parts]
        samples = [index for indices in suspects for index in indices]
        causes = {"loss": verdict.weighted_loss, "gradient": verdict.grad_norm, "buffer": math.nan}
        what = next(name for name, value in causes.items() if not math.isfinite(value))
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
        gathered = self._setup.world.gather(self._progress.unlogged_sums)
        return dict(sorted(item for sums in gathered for item in sums.items()))

    def take_train_values(self) -> dict[str, Any]:
        """A collective. The weighted means since the last train line."""
        totals: dict[str, list[float]] = {}
        for sums in self.all_unlogged_sums().values():
            for name, (total, weight) in sums.items():
                both = totals.setdefault(name, [0.0, 0.0])
                both[0] += total
                both[1] += weight
        self._progress.unlogged_sums = {}
        self._progress.logged_step = self._progress.step
        values = {name: total / weight for name, (total, weight) in totals.items()} | self._progress.latest_values
        losses = [values[name] for prefix in self._prefixes.values() if (name := f"{prefix}loss") in values]
        rates = [values[name] for prefix in self._prefixes.values() if (name := f"{prefix}lr") in values]
        return {"loss": sum(losses) if losses else None, "lr": rates[0] if rates else 0.0} | dict(
            sorted(values.items())
        )
