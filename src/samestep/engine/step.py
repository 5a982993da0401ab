"""One training step, from top to bottom: batches, forward, backward, the sum, the check, the update.

Every process runs all of it, on its own share of the step's micro-batches. An error on one process is deferred: that
process keeps to the order of collectives, and the next all-reduce raises the error on all of them.
"""

import functools
import math

import torch

from samestep.data.batches import detached
from samestep.data.source import MicroBatch
from samestep.engine.flags import StepFlags
from samestep.engine.gradients import Summed
from samestep.engine.layout_failure import give_up_layout_or_raise
from samestep.engine.phases import PhaseState
from samestep.engine.run import Run
from samestep.engine.state import TrainState
from samestep.engine.update import NOT_FINITE, UpdateResult
from samestep.modes import without_gradients
from samestep.strides import restore_strides
from samestep.task import has_hook


def train_step(run: Run, state: TrainState, flags: StepFlags) -> list[UpdateResult]:
    step, micro_batches, results = state.step, [], []
    run.stopwatch.switch("data")
    with run.world.defer_errors():
        micro_batches = run.batches.next(step)

    run.stopwatch.switch("compute")
    if has_hook(state.task, "before_step"):  # even after an error: it may freeze weights, which sizes the all-reduce
        with run.world.defer_errors():
            run.seed(step, "before_step")
            state.call_hook(state.task.before_step)
    if state.ema is not None:
        state.ema.shared.copy_unfrozen()

    phases = [phase for phase in state.phases if phase.runs_at(step)]
    for phase in phases:
        passes = functools.partial(forward_backward, run, state, phase, flags)
        phase.stepper.prepare(micro_batches, passes)
        try:
            summed = passes(micro_batches)
        except Exception as error:
            give_up_layout_or_raise(error, run, state, micro_batches)
            summed = passes(micro_batches)
        phase.has_outputs = phase.has_outputs or summed.has_outputs
        if phase.updates_at(step):
            with torch.set_grad_enabled(False):
                results.append(update(run, state, phase, summed))
        elif summed.has_outputs:  # it ran only to give later phases its outputs
            state.buffers.commit(summed.buffer_changes, summed.num_micro_batches, accept=summed.has_finite_loss)
    if not phases:
        flags.all_reduce()

    if state.ema is not None:
        state.ema.update(step + 1, state.buffers.cache_attributes)
    run.stopwatch.switch("other")
    state.advance(run.size.batch_size_at(step))
    return results


def forward_backward(
    run: Run, state: TrainState, phase: PhaseState, flags: StepFlags, micro_batches: list[MicroBatch]
) -> Summed:
    """One phase's gradients, loss and buffer changes, summed over the micro-batches of all processes."""
    step, total, buffers = state.step, phase.gradient_sum, state.buffers
    updates = phase.updates_at(step)
    if run.parallelism.in_lockstep:
        flags.all_reduce()  # the passes have collectives, so none may begin if a process has failed
    elif run.world.has_failed:
        micro_batches = []

    buffers.snapshot()
    phase.scale.expect(run.size.batch_size_at(step))
    total.begin(updates, buffers.term_shapes)
    with run.parallelism.training_passes(), without_gradients(phase.frozen_at(step)), torch.set_grad_enabled(True):
        restore_strides(state.strides)
        phase.losses.prepare(micro_batches, step, run.seed, run.autocast)
        for micro in micro_batches:
            run.world.watchdog.beat("computing", step)
            total.before_forward()
            run.seed(step, micro.position, "phase", phase.name)
            with run.autocast():
                result = phase.losses.forward(micro)
            if result.outputs:
                micro.outputs |= detached(result.outputs)

            weight = phase.scale.weigh(result.weight, micro)
            with total.collect(micro, weight, is_last=micro is micro_batches[-1]):
                if total.needs_backward(result.loss, weight):
                    phase.losses.backward(result.loss, micro)
            total.add(micro, result, weight, buffers.take_changes(is_first=micro.is_first))
            if phase is state.phases[-1]:
                micro.free_copy()

    run.stopwatch.switch("exchange")
    summed = total.all_reduce(flags)
    run.stopwatch.switch("compute")
    return summed


def update(run: Run, state: TrainState, phase: PhaseState, summed: Summed) -> UpdateResult:
    """Check the sum and apply it. All processes have the same sum, so all skip or none does.

    On a GPU the conditions are tensors, which are combined with `&` so that the host need not wait to read them.
    """
    step = state.step
    norms = phase.norms.unscale_and_clip(summed.gradients, phase.scale.after_sum(summed.weight, summed.is_weighted))

    # The update is skipped if the step's weight is 0, or if the loss, a buffer or the gradient is not finite.
    forward_ok = summed.has_finite_loss & state.buffers.are_finite(summed.buffer_changes)
    ok = forward_ok & (norms.total < math.inf)
    loss_scale = phase.scale.adapt(ok, forward_ok)
    state.buffers.commit(summed.buffer_changes, summed.num_micro_batches, accept=ok)

    rates = phase.schedule(step)
    if phase.skips_on_device or ok:
        with run.parallelism.updating(has_collectives=phase.stepper.has_collectives):
            if phase.update_may_draw:
                run.seed(step, "update", phase.name)
            skip = ~ok if phase.skips_on_device else None
            if not phase.stepper.step(summed.gradients, rates, norms.clipped, skip):
                ok, norms = False, NOT_FINITE
            elif phase.has_after_update:
                applied = (ok,) if phase.skips_on_device else ()
                state.call_hook(state.task.after_update, phase.name, summed.sums, summed.gather, *applied)
    return UpdateResult(
        step=step,
        phase=phase.name,
        ok=ok,
        weight=summed.weight,
        weighted_loss=summed.weighted_loss,
        grad_norms=norms.logged,
        loss_scale=loss_scale,
        latest_values=phase.logged_values(rates[0]),
        losses=summed.own_losses,
        had_gradient=bool(summed.gradients) or phase.optimizer is None,
    )
