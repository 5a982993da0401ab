"""The work of `samestep replay`, on every rank."""

import contextlib
import io
import logging
import operator
import time
import uuid
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import torch

from samestep.checkpoint.reader import CheckpointReader
from samestep.checkpoint.store import STATE
from samestep.cli import replay_text as text
from samestep.cli.replay_comparison import Comparison
from samestep.data.batches import on_cpu
from samestep.data.reading import file_of
from samestep.engine.as_begun import first_format
from samestep.engine.diagnosis import stopping
from samestep.engine.diagnosis.findings import Examination, times_usual
from samestep.engine.diagnosis.passes import Passes
from samestep.engine.diagnosis.samples import NotingCollate
from samestep.engine.rehearsal import Outcome, Rehearsal, Saved
from samestep.engine.state import non_finite_parameters
from samestep.engine.stored import Stored
from samestep.errors import FAILED, FINISHED, InputError, RunError, SampleError, suggest
from samestep.job import Job, is_stream
from samestep.logs.console import Display, Position
from samestep.parallel.world import World, raised_everywhere, with_marks_of
from samestep.runs import outputs
from samestep.task import is_active

if TYPE_CHECKING:
    from samestep.cli.replay import ReplayCommand

logger = logging.getLogger(__name__)

_MOST_NARROWED = 3
_STANDS_OUT = 2.0
_REFRESH_SECONDS = 0.2


class Replay:
    def __init__(self, command: "ReplayCommand", world: World) -> None:
        self._command, self._world, self._plan, self._wishes = command, world, command.plan, command.wishes
        self._comparison = Comparison(command.plan, command.config, world, command.arguments.overrides)

    def perform(self) -> int:
        plan, origin = self._plan, None
        if plan.checkpoint is not None:
            origin = Saved(
                plan.first, {name: plan.checkpoint.folder / name for name in plan.checkpoint.manifest["files"]}
            )
        logger.info("%s", text.announcement(plan))
        with self._naming_what_is_gone():
            origin, outcomes = self._take_steps(origin)
            logger.info("%s", self._comparison.verdict())
            step, phase = self._choose(outcomes)
            if plan.failed:
                self._fail_again(origin, step)
            elif phase is None:
                logger.info("No phase makes an update at step %d, so there is nothing to look into.", step)
            else:
                with self._before(origin, step) as rehearsal:
                    self._examine(rehearsal, phase)
        return FAILED if self._comparison.breaks_promise else FINISHED

    @contextlib.contextmanager
    def _before(self, origin: Saved | None, step: int) -> Iterator[Rehearsal]:
        with contextlib.closing(self._rehearse(origin, step, examines=True)) as rehearsals:
            while (rehearsal := next(rehearsals)).state.step + 1 < step:
                rehearsal.step()
            yield rehearsal

    def _take_steps(self, origin: Saved | None) -> tuple[Saved | None, list[Outcome]]:
        """Returns the state before the candidates, and their outcomes."""
        plan, outcomes, display = self._plan, list[Outcome](), Display()
        with contextlib.closing(self._rehearse(origin, plan.stop)) as rehearsals, contextlib.closing(display):
            began = shown = 0.0
            for rehearsal in rehearsals:
                if not began:
                    self._check_phase(rehearsal)
                    began = time.monotonic()
                    display.open() if self._world.is_first else None
                taken = rehearsal.step()
                step = rehearsal.state.step
                outcomes += taken if step in plan.candidates else []
                self._comparison.add(step, taken, rehearsal.train_line() if step in plan.train_lines else None)
                if step == plan.candidates.start - 1:
                    origin = self._save(rehearsal)
                if (now := time.monotonic()) > shown + _REFRESH_SECONDS or step == plan.stop:
                    done, total, shown = step - plan.first, plan.stop - plan.first, now
                    rate, loss = done / (now - began), sum(outcome.loss for outcome in taken)
                    speed = rate * rehearsal.run.size.batch_size
                    display.move_bar(position := Position("step", done, total, loss, speed, (total - done) / rate))
                    display.train_line(position, {"loss": loss}, is_last=step == plan.stop, title="replay")
        return origin, outcomes

    def _rehearse(self, origin: Saved | None, stop: int, *, examines: bool = False) -> Generator[Rehearsal, None, None]:
        """Yields before each step up to `stop`, which the caller takes. Where the settings change, the run is saved
        and started again, as it was at the time."""
        step = origin.step if origin else self._plan.first
        while step < stop:
            end = min([stop, *(leg.step for leg in self._plan.legs if leg.step > step)])
            with self._start(origin, step, examines).opened() as rehearsal, rehearsal.loading(range(step, end)):
                for done in range(step, end):
                    rehearsal.follow_plateaus(self._plan.val_lines.get(done, {}))
                    yield rehearsal
                origin, step = self._save(rehearsal) if end < stop else origin, end

    def _start(self, origin: Saved | None, step: int, examines: bool) -> Rehearsal:
        leg, world = self._plan.leg_at(step), self._world
        with world.together():
            command = self._command.for_settings(leg.config)
        level = logging.ERROR if examines else logging.WARNING  # a start tells much that the run has told already
        with _showing_only(level):
            spec = command.build_spec(world)
        changes: dict[str, Any] = {"workers": 0} if examines else {}
        if (shared := spec.config.shared_batch_norm) and shared.group_size != "all" and world.size % shared.group_size:
            changes["shared_batch_norm"] = None
        if world.size % min(spec.config.sharding_group or 1, world.size):
            changes["sharding_group"] = None
        if examines and spec.config.sharding == "full" and world.size > 1:
            changes["bitwise"] = False  # its tree needs a pass over all micro-batches for a look at one
        spec = replace(
            spec,
            config=spec.config.model_copy(update=changes),
            accept_changes=True,
            first_format=None if origin else self._first_format(),
            reset_optimizer=leg.step == step and "optimiser state" in leg.changed,
        )
        with _showing_only(level), self._naming_a_pruned(origin):
            rehearsal = Rehearsal(spec, world, origin, _noting_samples if examines else lambda job: job)
        expected = leg.changed | {"optimiser state"}
        self._comparison.changes += [c for c in rehearsal.changes if c.alters_steps and c.key not in expected]
        return rehearsal

    def _first_format(self) -> int | None:
        """Any later checkpoint tells under whose rules the run began."""
        later = self._command.run.checkpoint if self._world.is_first else None
        reader = CheckpointReader(self._world, {STATE: later.folder / STATE} if later else {}, source=0)
        return first_format(Stored(reader, 0, 0, state=reader.read(STATE) or {}))

    def _save(self, rehearsal: Rehearsal) -> Saved:
        # A run never saves weights that have overflowed, but they may be just what there is to find.
        (excused := rehearsal.state.built_infinite).update(
            broken := non_finite_parameters(rehearsal.state.task) - excused
        )
        self._comparison.overflowed |= set().union(*self._world.gather(broken))
        return rehearsal.save(self._command.folder / uuid.uuid4().hex)

    def _check_phase(self, rehearsal: Rehearsal) -> None:
        if (wanted := self._wishes.phase) is None:
            return
        phases = {phase.name: phase for phase in rehearsal.state.phases}
        with self._world.together():
            if (phase := phases.get(wanted)) is None:
                raise InputError(f"--phase: the task has no phase '{wanted}'. {suggest(wanted, phases)}")
            if not any(is_active(phase.definition, n - 1) and phase.updates_at(n - 1) for n in self._plan.candidates):
                raise InputError(f"--phase: '{wanted}' makes no update at step {self._wishes.step}.")

    def _choose(self, outcomes: list[Outcome]) -> tuple[int, str | None]:
        """A loss that stands out comes first: a skipped update is in no line's mean, and has a command of its own."""
        wanted = [outcome for outcome in outcomes if self._wishes.phase in (None, outcome.phase)]
        if not wanted:
            return self._wishes.step, self._wishes.phase
        scores = {outcome: self._scores(outcome, outcomes) for outcome in wanted}

        def badness(outcome: Outcome) -> tuple[float, ...]:
            loss, norm = scores[outcome] if outcome.is_applied else (0, 0)
            is_asked_for = outcome.is_fault and len(self._plan.candidates) == 1
            stands_out = (loss * (loss >= _STANDS_OUT), outcome.is_fault, norm * (norm >= 2 * _STANDS_OUT))
            return is_asked_for, *stands_out, outcome.is_applied, loss

        worst = max(wanted, key=badness)
        if len(wanted) > 1:
            logger.info("%s", text.updates(sorted(wanted, key=badness, reverse=True)))
        earlier = [o for o in wanted if o.step < worst.step and o.is_applied and max(scores[o]) >= 2 * _STANDS_OUT]
        if earlier:
            logger.info("Step %d stands out too, and may have led to it: --step %d --exact", *[earlier[0].step] * 2)
        return worst.step, worst.phase

    def _scores(self, outcome: Outcome, outcomes: list[Outcome]) -> tuple[float, float]:
        """Its loss and its gradient norm, in times their phase's usual ones."""
        scores = []
        for name in ("loss", "grad_norm"):
            logged = [line.get(f"{outcome.phase}/{name}", line.get(name)) for line in self._plan.lines_before]
            beside = [
                getattr(other, name) for other in outcomes[:200] if other.phase == outcome.phase and other.is_applied
            ]
            usual = [value for value in (*logged, *beside) if value is not None]
            scores.append(times_usual(getattr(outcome, name), usual))
        return scores[0], scores[1]

    def _examine(self, rehearsal: Rehearsal, phase: str) -> None:
        wishes, data = self._wishes, rehearsal.job.train

        def name(index: int) -> str:
            return "" if is_stream(data) else file_of(data, index) or ""

        passes = Passes(rehearsal, phase)
        with passes.uncompiled():
            examination = Examination(passes, cast(NotingCollate, rehearsal.job.collate))
            survey = examination.survey()
            logger.info("%s", text.survey(survey, passes, self._comparison.overflowed, is_stream(data)))
            narrowed = []
            for part in [part for part in survey.parts if part.stands_out][:_MOST_NARROWED] or survey.parts[:1]:
                narrowed.append((part, examination.narrow(survey, part)))
                logger.info("%s", text.samples(*narrowed[-1], name, passes))
            logger.info("%s", text.causes(survey, narrowed, name))
            if not survey.parts:
                return
            worst = survey.parts[0]
            if wishes.batch_file is not None:
                self._write_batch(passes, worst.position)
            if passes.is_whole_batch and (wishes.detect_anomaly or wishes.pdb):
                passes.whole()  # the last was without one of the samples
            if wishes.detect_anomaly:
                stopping.detect_anomaly(passes, worst, debugs=wishes.pdb)
                logger.info("No operation on micro-batch %d gives NaN.", worst.position)
            if wishes.pdb:
                stopping.debug(passes, worst)

    def _fail_again(self, origin: Saved | None, step: int) -> None:
        wishes = self._wishes
        if wishes.batch_file is not None:
            with self._before(origin, step) as rehearsal:
                phases = rehearsal.state.phases
                self._write_batch(Passes(rehearsal, next(p for p in phases if p.runs_at(step - 1)).name), 0)
        logger.info("The run failed in step %d, which is now taken again.", step)
        with (
            self._before(origin, step) as rehearsal,
            stopping.after_errors(rehearsal, debugs=wishes.pdb, detects_anomaly=wishes.detect_anomaly),
        ):
            rehearsal.step()
        logger.info("It does not fail here, so the cause was in the cluster, in a save or an evaluation, or is mended.")

    def _write_batch(self, passes: Passes, position: int) -> None:
        own = {
            p: {"indices": m.indices, "batch": on_cpu(m.batch), "outputs": on_cpu(m.outputs)}
            for p, m in passes.own.items()
        }
        parts, file = self._world.fold(own, operator.or_), self._wishes.batch_file
        assert file is not None
        with self._world.together():
            if self._world.is_first:
                about = {"step": passes.state.step + 1, "phase": passes.phase.name, "position": position}
                content = about | parts[position] | {"micro_batches": [parts[p] for p in sorted(parts)]}
                torch.save(content, buffer := io.BytesIO())
                outputs.write_file(file, buffer.getvalue())
        logger.info('Micro-batch %d is torch.load("%s")["batch"], and all are under "micro_batches".', position, file)

    @contextlib.contextmanager
    def _naming_a_pruned(self, origin: Saved | None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            files = origin.files.values() if origin else ()
            if raised_everywhere(error) and not self._world.broadcast(all(file.exists() for file in files)):
                advice = "The run has pruned the checkpoint meanwhile. The same command now begins at an earlier one."
                raise with_marks_of(error, InputError(advice)) from None
            raise

    @contextlib.contextmanager
    def _naming_what_is_gone(self) -> Iterator[None]:
        """The run could read all this once, so it is the input that is at fault."""
        try:
            yield
        except Exception as error:
            is_gone = isinstance(error, FileNotFoundError | SampleError)
            is_gone |= isinstance(error, RunError) and "Cannot read " in str(error).partition("\n")[0]
            if raised_everywhere(error) and self._world.add_counts([is_gone])[0]:
                cause = str(error).partition("\n")[0]
                advice = "Put it back, or name its new place with an override such as options.data=DIR."
                raise with_marks_of(
                    error, InputError(f"Something that the run needs is gone: {cause}\n{advice}")
                ) from None
            raise


def _noting_samples(job: Job) -> Job:
    return replace(job, collate=NotingCollate(job.collate))


@contextlib.contextmanager
def _showing_only(lowest: int) -> Iterator[None]:
    shown = logging.getLogger("samestep")
    level = shown.level
    shown.setLevel(lowest)
    try:
        yield
    finally:
        shown.setLevel(level)
