"""A whole run's time, memory and disk, from the few steps of a smoke test."""

import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from samestep.checkpoint import store
from samestep.engine.rehearsal import Rehearsal, Saved
from samestep.logs.console import format_duration
from samestep.task import is_active
from samestep.units import IntervalOrTime, StepInterval

_MOST_COUNTED_STEPS = 100_000

StepKind = frozenset[str]


@dataclass
class Costs:
    """Times are in seconds."""

    steps: dict[StepKind, list[float]] = field(default_factory=dict)
    evaluation: float = 0.0
    evaluation_batch: float = 0.0
    save: float = 0.0
    memory: list[dict[str, float]] = field(default_factory=list)


def kind_of_step(rehearsal: Rehearsal, step: int) -> StepKind:
    """The phases that it updates."""
    return frozenset(p.name for p in rehearsal.state.phases if is_active(p.definition, step) and p.updates_at(step))


def _over_the_run(value: Callable[[int], float], total_steps: int) -> float:
    """The sum over all steps. Of very many, a random sample stands for all, as a regular one could miss an interval."""
    steps = random.Random(0).sample(range(total_steps), min(total_steps, _MOST_COUNTED_STEPS))
    return sum(map(value, steps)) * total_steps / max(len(steps), 1)


def _size(count: float) -> str:
    unit, name = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / unit:,.1f} {name}"


def describe(rehearsal: Rehearsal, costs: Costs, saved: Saved, most_batches: int | None) -> str:
    run = rehearsal.run
    config, total, source = run.config, run.size.total_steps, run.evaluator.source
    # The first step of a kind also allocates, compiles and starts the loader.
    usual = {kind: statistics.median(seconds[1:] or seconds) for kind, seconds in costs.steps.items()}

    def step_seconds(step: int) -> float:
        kind = kind_of_step(rehearsal, step)
        return usual[kind] if kind in usual else usual[min(usual, key=lambda other: len(other ^ kind))]

    training = _over_the_run(step_seconds, total)
    evaluations = (
        round(_over_the_run(lambda step: rehearsal.intervals.evaluates_at(step), total)) + 1 + config.eval.at_start
    )
    batches = list(map(source.num_batches, source.datasets))
    batches = [min(count, most_batches or count) for count in batches]
    turns = [-(-count // run.world.size) - -(-min(count, 2) // run.world.size) for count in batches]
    evaluating = evaluations * (costs.evaluation + sum(turns) * costs.evaluation_batch)

    def occasions(every: IntervalOrTime | None) -> int:
        if every is None or every.is_time:
            return int((training + evaluating) / every.seconds) if every else 0
        return round(_over_the_run(StepInterval(every, run.size).ends_at, total))

    saves, for_ever = occasions(config.checkpoint.every) + 1, occasions(config.checkpoint.keep_every)
    is_in_background = config.sharding != "optimizer"
    saving = costs.save * (1 if is_in_background else saves + for_ever)
    state_bytes, model = sum(saved.sizes.values()), saved.sizes[store.MODEL]
    if saved.sizes.keys() - set(store.PARTS):  # the model's rows lie in other files
        model += sum(p.numel() * p.itemsize for p in rehearsal.state.task.parameters())
    best = model * bool(batches)
    each, kept = state_bytes + best, config.checkpoint.keep + 1  # one more while it is written
    kept = (kept if config.checkpoint.every.is_time else min(saves, kept)) + for_ever
    disk = kept * each + best + model * (1 + (config.ema is not None))
    peaks = {name: 1e6 * max(own[name] for own in costs.memory) for name in costs.memory[0]}
    memory = f"{_size(peaks['peak_memory_mb'])} a process, without its loader workers and the cache"
    memory += f"; {_size(peaks['peak_device_memory_mb'])} on each GPU" if len(peaks) > 1 else ""
    memory += f"; {_size(state_bytes / run.parallelism.num_shards)} more during a save" * is_in_background
    parts = f"{format_duration(training)} for {total:,} steps"
    parts += f", {format_duration(evaluating)} for {evaluations:,} evaluation(s)" if batches else ""
    return (
        f"A rough estimate for the whole run, on {run.world.size} process(es) like these:\n"
        f"  Time    {format_duration(training + evaluating + saving)} ({parts})\n"
        f"  Memory  {memory}\n"
        f"  Disk    {_size(disk)}, with up to {kept:,} checkpoint(s) of {_size(each)}"
    )
