"""A few steps of every phase, an evaluation, a save and a resume. Each method is a collective."""

import contextlib
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from samestep.data.source import MicroBatch
from samestep.engine import checks, estimate
from samestep.engine.evaluation.evaluator import NEEDING_MORE_DATA
from samestep.engine.evaluation.final import score_test_set
from samestep.engine.gradients import Summed
from samestep.engine.monitor import check_monitor
from samestep.engine.rehearsal import Outcome, Rehearsal, Saved
from samestep.engine.run import RunSpec
from samestep.engine.scale import Scalar
from samestep.engine.update import Stepper
from samestep.errors import RunError, abridge
from samestep.logs import machine
from samestep.logs.console import format_number
from samestep.optim.accumulation import Gradients
from samestep.parallel import replicas
from samestep.parallel.world import World, raised_everywhere
from samestep.task import Phase, is_active

logger = logging.getLogger(__name__)

_UPDATES, _EVAL_BATCHES, _RESUMED_STEPS = 3, 2, 2
_TOLERANCES = {"cpu": 1e-4, "cuda": 2e-2}


def choose_steps(phases: Iterable[Phase], total_steps: int) -> list[int]:
    """Each phase's first step and first updates, the step after its last, and two more for the resume."""
    steps = {0}
    for phase in phases:
        first = -(-phase.after // phase.every) * phase.every
        own = [phase.after, *range(first, first + _UPDATES * phase.every, phase.every)]
        steps.update(step for step in own if is_active(phase, step))
        steps.update([] if phase.before is None else [phase.before + 1])
    last = max(step for step in steps if step < total_steps) if total_steps else 0
    return sorted(step for step in {*steps, *range(last + 1, last + 1 + _RESUMED_STEPS)} if step < total_steps)


def _stretches(steps: Sequence[int]) -> list[range]:
    groups = ([step for _, step in group] for _, group in itertools.groupby(enumerate(steps), lambda p: p[1] - p[0]))
    return [range(group[0], group[-1] + 1) for group in groups]


class _NotingGradients(Stepper):
    def __init__(self, inner: Stepper, reached: set[Tensor]) -> None:
        self._inner, self._reached, self.has_collectives = inner, reached, inner.has_collectives
        self.has_stepped = False

    def prepare(self, micro_batches: list[MicroBatch], forward_backward: Callable[[list[MicroBatch]], Summed]) -> None:
        self._inner.prepare(micro_batches, forward_backward)

    def step(self, gradients: Gradients, rates: list[float], norm: Scalar, skip: Tensor | None) -> bool:
        self.has_stepped = True
        self._reached.update(parameter for parameter, _ in gradients)
        return self._inner.step(gradients, rates, norm, skip)


class Smoke:
    def __init__(self, build: Callable[[], RunSpec], world: World, scratch: Path) -> None:
        self._build, self._world, self._scratch = build, world, scratch
        self._costs = estimate.Costs()

    def perform(self) -> None:
        with self._start(None).opened() as rehearsal:
            saved, steps, unbroken, summary = self._before_resume(rehearsal)
        logger.info("Resuming from step %d.", saved.step)
        with self._start(saved).opened() as rehearsal:
            self._compare(unbroken, self._take(rehearsal, steps), rehearsal.run.config.bitwise)
        logger.info("\n%s\nThe smoke test has passed. Nothing was kept.", summary)

    def _start(self, saved: Saved | None) -> Rehearsal:
        spec = self._build()
        self._most_batches = spec.config.eval.max_batches
        settings = spec.config.eval.model_copy(
            update={"max_batches": min(self._most_batches or _EVAL_BATCHES, _EVAL_BATCHES)}
        )
        config = spec.config.model_copy(update={"eval": settings})
        return Rehearsal(replace(spec, config=config, accept_changes=False, reset_optimizer=False), self._world, saved)

    def _before_resume(self, rehearsal: Rehearsal) -> tuple[Saved, list[int], list[Outcome], str]:
        run, state, world = rehearsal.run, rehearsal.state, self._world
        checks.announce(rehearsal.job, run.config, run.size, run.batches.num_samples, run.resources, world.device)
        reached: set[Tensor] = set()
        for phase in state.phases:
            phase.stepper = _NotingGradients(phase.stepper, reached)
        steps = choose_steps([phase.definition for phase in state.phases], run.size.total_steps)
        # The steps after the save follow it without a gap.
        count = min(_RESUMED_STEPS, len(steps) - 1, len(_stretches(steps)[-1])) if steps else 0
        earlier, later = steps[: len(steps) - count], steps[len(steps) - count :]
        outcomes = self._take(rehearsal, earlier)
        self._evaluate(rehearsal)
        saved = self._save(rehearsal)
        outcomes += (unbroken := self._take(rehearsal, later))
        self._judge(rehearsal, outcomes)
        self._costs.memory = [*world.gather(machine.peak_memory(world.device))]
        summary = self._describe_parameters(rehearsal, reached)
        estimated = world.broadcast(estimate.describe(rehearsal, self._costs, saved, self._most_batches))
        return saved, later, unbroken, f"{summary}\n{estimated}"

    def _take(self, rehearsal: Rehearsal, steps: Sequence[int]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for stretch in _stretches(steps):
            logger.info("Taking step %s.", f"{stretch.start + 1:,}" + f" to {stretch.stop:,}" * (len(stretch) > 1))
            with rehearsal.loading(stretch):
                for step in stretch:
                    started = time.perf_counter()
                    outcomes += rehearsal.step()
                    kind = estimate.kind_of_step(rehearsal, step)
                    self._costs.steps.setdefault(kind, []).append(time.perf_counter() - started)
                rehearsal.train_line()
        return outcomes

    def _evaluate(self, rehearsal: Rehearsal) -> None:
        run, world = rehearsal.run, self._world
        if run.evaluator.source.datasets:
            logger.info("Evaluating up to %d batches of each validation set.", _EVAL_BATCHES)
            started = time.perf_counter()
            with self._forgiving_the_summary():
                evaluation = run.evaluator.run()
                with world.together():
                    assert evaluation is not None
                    check_monitor(run.config.eval, evaluation)
            self._costs.evaluation = time.perf_counter() - started
            self._costs.evaluation_batch = run.evaluator.latest_batch_seconds
        if run.test is not None:
            logger.info("The same for the test set.")
            with self._forgiving_the_summary():
                score_test_set(
                    rehearsal.state.task, run.test, run.evaluator, None, rehearsal.flags, world, _EVAL_BATCHES
                )

    @contextlib.contextmanager
    def _forgiving_the_summary(self) -> Iterator[None]:
        """It may need the whole set, and its errors cannot be told from those."""
        try:
            yield
        except Exception as error:
            is_forgiven = isinstance(error, NEEDING_MORE_DATA) and self._world.watchdog.doing == "summarizing"
            if not (raised_everywhere(error) and self._world.broadcast(is_forgiven)):
                raise
            logger.warning("`summarize` fails, perhaps only as it has so few batches: %r", error)

    def _save(self, rehearsal: Rehearsal) -> Saved:
        state, world, started = rehearsal.state, self._world, time.perf_counter()
        logger.info("Saving at step %d.", state.step)
        with world.together():
            state.as_built.check_loadable(state.task)
        if rehearsal.run.config.checkpoint.compare_replicas:
            replicas.check_replicas(state.task, rehearsal.run.parallelism, state.step)
        saved = rehearsal.save(self._scratch / "run")
        self._costs.save = time.perf_counter() - started
        return saved

    def _judge(self, rehearsal: Rehearsal, outcomes: list[Outcome]) -> None:
        for phase in rehearsal.state.phases:
            own = [outcome for outcome in outcomes if outcome.phase == phase.name]
            faults = [outcome.step for outcome in own if outcome.is_fault]
            with self._world.together():
                if own and len(faults) == len(own):
                    raise RunError(
                        f"Every update of phase '{phase.name}' was skipped, as its loss, gradient or buffers are not "
                        "finite. To learn where, train up to there and use `samestep replay`."
                    )
            if faults:
                logger.warning("Phase '%s' was not finite at step %s.", phase.name, abridge(faults))
            if not own:
                logger.warning("Phase '%s' makes no update in the whole run.", phase.name)

    def _compare(self, unbroken: list[Outcome], resumed: list[Outcome], bitwise: bool) -> None:
        tolerance = 0 if bitwise else _TOLERANCES[self._world.device.type]
        with self._world.together():
            for old, new in zip(unbroken, resumed, strict=False):
                are_skipped = not (math.isfinite(old.loss) or math.isfinite(new.loss))
                if not (are_skipped or math.isclose(old.loss, new.loss, rel_tol=tolerance, abs_tol=tolerance / 100)):
                    shown: Any = repr if bitwise else format_number
                    raise RunError(
                        f"After the resume, phase '{old.phase}' has the loss {shown(new.loss)} at step {old.step}, "
                        f"and without it {shown(old.loss)}. Some state is in no checkpoint, or something does not "
                        "follow from the seed. `samestep verify` names the likely cause."
                    )

    def _describe_parameters(self, rehearsal: Rehearsal, reached: set[Tensor]) -> str:
        phases, shard = rehearsal.state.phases, rehearsal.run.parallelism.local_shard
        named = dict(rehearsal.state.task.named_parameters())
        trained = {parameter for phase in phases for parameter in phase.parameters if parameter.requires_grad}
        # Under fp16 every update so far may have overflowed, and then it cannot be told.
        told = {p for phase in phases if getattr(phase.stepper, "has_stepped", False) for p in phase.parameters}
        frozen = [name for name, parameter in named.items() if parameter not in trained]
        unreached = [name for name, p in named.items() if p in trained and p in told and shard(p) not in reached]

        def row(title: str, names: list[str]) -> str:
            listed = f" ({abridge(_shortest(names, list(named)), 8)})" if 0 < len(names) < len(named) else ""
            return f"{title}: {sum(named[name].numel() for name in names):,}{listed}"

        rows = [row("Trainable parameters", [name for name, p in named.items() if p in trained])]
        rows += [row("Frozen parameters", frozen), row("Trainable, but got no gradient", unreached)]
        return "\n".join(rows + ["Some phases made no update, so theirs are not counted there."] * bool(trained - told))


def _shortest(names: list[str], everything: list[str]) -> list[str]:
    """A module's name stands for its parameters, if all of them are among `names`."""

    def prefixes(name: str) -> list[str]:
        return list(itertools.accumulate(name.split("."), lambda left, right: f"{left}.{right}"))

    mixed = {prefix for name in set(everything) - set(names) for prefix in prefixes(name)}
    return list(dict.fromkeys(next((p for p in prefixes(name) if p not in mixed), name) for name in names))
