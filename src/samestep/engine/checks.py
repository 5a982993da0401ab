"""What is checked, and said, before the first step."""

import logging
from typing import Any

from samestep.config.changes import differences, is_relocation
from samestep.config.schema import EvalSettings
from samestep.engine.evaluation import Evaluation, Evaluator
from samestep.engine.resume import describe_run
from samestep.engine.setup import Setup
from samestep.engine.state import RunState
from samestep.errors import InputError, suggest
from samestep.report import machine

logger = logging.getLogger(__name__)


def check_monitor(settings: EvalSettings, evaluation: Evaluation) -> None:
    if settings.needs_monitor and evaluation.is_summarized and settings.monitored not in evaluation.values:
        hint = suggest(settings.monitored, [name for name in evaluation.values if not name.endswith("samples")])
        raise InputError(f"eval.monitor: the evaluation gives no '{settings.monitored}'. {hint}")


def check_evaluation(state: RunState) -> None:
    """A collective. A misspelt monitor must not wait an epoch to be found."""
    setup = state.setup
    if not setup.config.eval.needs_monitor:
        return
    trial = Evaluator(state).run(trial=True) if setup.job._val_sets else None
    with setup.world.together():
        if trial is None:
            raise InputError(
                "eval.monitor, patience and target need a validation set, and the job has none. "
                "Give it one, or remove them (eval.monitor=null)."
            )
        check_monitor(setup.config.eval, trial)


def check_ranks_match(setup: Setup) -> None:
    """A collective. Processes that differ would drift apart in silence, or hang."""
    world = setup.world
    if world.size == 1:
        return
    run = describe_run(setup)
    settings = {key: value for key, value in run["config"].items() if key != "workers"}
    if not setup.config.bitwise:
        settings.pop("threads", None)
    own: dict[str, Any] = {**settings, **run["data"], "device": world.device.type, "version of": machine.versions()}
    first = world.broadcast(own)
    with world.together():
        found = [
            f"\n  {key}: {mine} on rank {world.rank}, {theirs} on rank 0"
            for key, theirs, mine in differences(first, own)
            if not is_relocation(key, theirs, mine)
        ]
        if found:
            raise InputError(
                f"The ranks are not running the same job:{''.join(found)}\n"
                "Give every host the same command, files, data and versions."
            )


def announce(state: RunState) -> None:
    setup, config, size = state.setup, state.setup.config, state.setup.size
    if setup.job.train is None:
        logger.info("The job has no training set, so it is only evaluated.")
        return
    processes, micro_batches = setup.world.size, len(config.micro_batch_sizes)
    trainable = sum(parameter.numel() for parameter in setup.task.parameters() if parameter.requires_grad)
    logger.info(
        "Training %s parameters on %s samples for %s steps (%.3g epochs), in batches of %d = %d micro-batch(es) "
        "of up to %d.\n%d process(es) on the %s, each with %d thread(s) and %d loader worker(s).",
        *(f"{number:,}" for number in (trainable, setup.layout.train_length, size.total_steps)),
        *(size.total_steps / size.steps_per_epoch, config.batch_size, micro_batches, config.micro_batch_sizes[0]),
        *(processes, "CPU" if setup.world.device.type == "cpu" else "GPU", setup.threads, setup.workers),
    )
    if setup.job._val_sets:
        direction = "lowest" if config.eval.lower_is_better else "highest"
        condition = "" if config.eval.needs_monitor else ", if the evaluation gives one; eval.monitor chooses another"
        logger.info(
            "The best weights are those with the %s %s (mode %s)%s.",
            direction,
            config.eval.monitored,
            config.eval.mode,
            condition,
        )
    if config.precision != "fp32" and setup.world.device.type == "cpu" and not machine.has_fast(config.precision):
        logger.warning("This CPU has no %s arithmetic, so fp32 would be faster.", config.precision)
    if processes > micro_batches:
        logger.warning(
            "%d of the %d processes are idle in training, as a batch has only %d micro-batch(es). %s",
            *(processes - micro_batches, processes, micro_batches),
            f"Use fewer, or set micro_batch_size={config.batch_size // processes}, which makes it another experiment."
            if config.batch_size >= processes
            else "Use fewer, or a larger batch_size with a smaller micro_batch_size.",
        )
