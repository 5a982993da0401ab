"""Updates that were skipped and samples that could not be read: each is logged, and too many end the run."""

import logging
import math
import operator
from collections.abc import Callable, Iterable

from samestep.data.reading import BadSample
from samestep.engine.progress import Progress
from samestep.engine.update import UpdateResult
from samestep.errors import RunError, abridge
from samestep.logs.spikes import replay_command
from samestep.parallel.world import World

logger = logging.getLogger(__name__)

_MOST_SKIPS_IN_A_ROW = 10
_BAD_SAMPLES_ALWAYS_ALLOWED = 10
_MOST_WARNINGS = 20


class _Warnings:
    def __init__(self, kind: str) -> None:
        self._kind, self._count = kind, 0

    def warn(self, text: str) -> None:
        self._count += 1
        if self._count <= _MOST_WARNINGS:
            last = f" Further {self._kind} are only in events.jsonl." if self._count == _MOST_WARNINGS else ""
            logger.warning("%s", text + last)


class SkippedUpdates:
    def __init__(
        self,
        progress: Progress,
        world: World,
        log_event: Callable[..., None],
        run_name: str = "RUN",
        on_skip: Callable[[int], None] = lambda step: None,
    ) -> None:
        self._run_name, self._on_skip = run_name, on_skip
        self._progress, self._world, self._log_event = progress, world, log_event
        self._warnings = _Warnings("skipped updates")
        self._last_step = progress.step

    @property
    def is_recent(self) -> bool:
        """Whether a phase's latest update was skipped, and not so long ago that the phase may be over."""
        return bool(self._progress.skips_in_a_row) and self._progress.step < self._last_step + _MOST_SKIPS_IN_A_ROW

    def check_something_was_learnt(self) -> None:
        with self._world.together():
            if self._progress.step in self._progress.skips_in_a_row.values() or (
                self._progress.skipped_updates and not self._progress.has_updated
            ):
                raise RunError("Every update of this run was skipped for values that are not finite. See events.jsonl.")
            if self._progress.step and not self._progress.has_updated:
                raise RunError(
                    "This run has made no update, so it has learnt nothing. Its phases never began, or every step had "
                    "the weight 0 or overflowed under fp16."
                )

    def add(self, result: UpdateResult) -> None:
        """A collective. A lower loss scale, and a step of weight 0, are no faults."""
        if result.loss_scale is not None and result.loss_scale.backed_off:
            self._log_event(
                "loss_scale", result.step + 1, phase=result.phase, loss_scale=float(result.loss_scale.value)
            )
            return
        if result.weight == 0:
            return
        progress, (what, samples) = self._progress, self._find_cause(result)
        in_a_row = progress.skips_in_a_row[result.phase] = progress.skips_in_a_row.get(result.phase, 0) + 1
        progress.skipped_updates += 1
        self._last_step = result.step
        reason = f"non-finite {what}"
        self._log_event("skipped_step", result.step + 1, phase=result.phase, reason=reason, samples=samples)
        text = f"step {result.step + 1}, phase '{result.phase}': {reason} among samples {abridge(samples, 8)}"
        command = replay_command(self._run_name, result.step + 1)
        self._warnings.warn(f"Skipped the update of {text}. To look into it: {command}")
        self._on_skip(result.step + 1)
        if in_a_row >= _MOST_SKIPS_IN_A_ROW:
            with self._world.together():
                raise RunError(
                    f"{in_a_row} updates in a row were skipped, the last at {text}.\n"
                    "No checkpoint was saved since the first of them. Check those samples (events.jsonl lists all), "
                    "or lower optimizer.lr or set optimizer.clip_norm, and resume with --accept-changes."
                )

    def _find_cause(self, result: UpdateResult) -> tuple[str, list[int]]:
        """What was not finite, and the samples of the micro-batches in which it was, or else of all."""
        own = [
            (micro.indices, [name for name, value in micro.values.items() if not math.isfinite(value)])
            for micro in result.losses
            if micro.weight != 0
        ]
        parts = self._world.fold(own, operator.add)
        suspects = [indices for indices, names in parts if "loss" in names] or [indices for indices, _ in parts]
        causes = {"loss": result.weighted_loss, "gradient": result.grad_norms["grad_norm"], "buffer": math.nan}
        what = next(name for name, value in causes.items() if not math.isfinite(value))
        if terms := sorted({name for _, names in parts for name in names} - {"loss"}):
            what += f" ({abridge(terms)})"
        return what, [index for indices in suspects for index in indices]


class SkippedSamples:
    def __init__(self, progress: Progress, world: World, log_event: Callable[..., None], max_share: float) -> None:
        self._progress, self._world, self._log_event, self._max_share = progress, world, log_event, max_share
        self._warnings = _Warnings("unreadable samples")
        self._known = {name: set(numbers) for name, numbers in progress.bad_samples.items()}

    def add(self, samples: Iterable[BadSample], lengths: dict[str, int], step: int) -> None:
        """A collective. Every process is given the same samples."""
        with self._world.together():
            for sample in samples:
                known = self._known.setdefault(sample.dataset, set())
                if sample.number in known:
                    continue
                known.add(sample.number)
                self._progress.bad_samples.setdefault(sample.dataset, []).append(sample.number)
                details = {"dataset": sample.dataset, "index": sample.number, "file": sample.file}
                self._log_event("skipped_sample", step, **details, reason=sample.reason)
                self._warnings.warn(f"Skipped {sample}")
                if len(known) > max(_BAD_SAMPLES_ALWAYS_ALLOWED, self._max_share * lengths[sample.dataset]):
                    raise RunError(
                        f"{len(known)} of the {lengths[sample.dataset]} {sample.dataset} samples cannot be read, more "
                        f"than max_bad_share={self._max_share:g} allows for bad_samples=skip. The last is {sample}\n"
                        "events.jsonl lists them. Mend the data, or raise max_bad_share."
                    )
