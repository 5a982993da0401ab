"""What is checked, and said, before the first step."""

import logging
from typing import Any

import torch
from torch import nn

from samestep.config.changes import differences, is_relocation
from samestep.config.schema import Config, EvalSettings
from samestep.engine.evaluation.evaluator import Evaluation, Evaluator
from samestep.errors import InputError, abridge, suggest
from samestep.logs import machine
from samestep.parallel.world import World
from samestep.task import Job, validation_sets
from samestep.units import RunSize

logger = logging.getLogger(__name__)


def check_monitor(settings: EvalSettings, evaluation: Evaluation) -> None:
    if settings.needs_monitor and evaluation.is_summarized and settings.monitored not in evaluation.values:
        hint = suggest(settings.monitored, [name for name in evaluation.values if not name.endswith("samples")])
        raise InputError(f"eval.monitor: the evaluation gives no '{settings.monitored}'. {hint}")


def check_evaluation(settings: EvalSettings, evaluator: Evaluator, world: World) -> None:
    """A collective. A misspelt monitor must not wait an epoch to be found."""
    if not settings.needs_monitor:
        return
    trial = evaluator.run(trial=True) if evaluator.source.datasets else None
    with world.together():
        if trial is None:
            raise InputError(
                "eval.monitor, patience and target need a validation set, and the job has none. "
                "Give it one, or remove them (eval.monitor=null)."
            )
        check_monitor(settings, trial)


def check_layers(task: nn.Module, config: Config) -> None:
    """Two things that would go wrong in silence."""
    for name, module in task.named_modules() if len(config.micro_batch_sizes) > 1 else ():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise InputError(
                f"'{name}' has max_norm, which rewrites the rows that a process happens to look up, so processes "
                "would drift apart. Leave it out, and call weight.data.renorm_(2, 0, limit) in before_step."
            )
    narrow = [name for name, p in task.named_parameters() if p.requires_grad and p.dtype.itemsize < 4]
    if narrow and config.ema is not None and config.ema.decay > 0.99:
        raise InputError(
            f"ema: steps this small are lost in the rounding of 16-bit weights ({abridge(narrow, 2)}). "
            "Keep the weights in float32, and set precision=bf16."
        )


def check_ranks_match(description: dict[str, Any], world: World) -> None:
    """A collective. Processes that differ would drift apart in silence, or hang."""
    if world.size == 1:
        return
    may_differ = ("workers",) if description["config"]["bitwise"] else ("workers", "threads")
    own = {key: value for key, value in description["config"].items() if key not in may_differ}
    own |= {**description["data"], "device": world.device.type, "version of": machine.versions()}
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


def announce(
    job: Job, config: Config, size: RunSize, num_samples: int, resources: dict[str, int], device: torch.device
) -> None:
    if job.train is None:
        logger.info("The job has no training set, so it is only evaluated.")
        return
    processes, micro_batches = resources["processes"], len(config.micro_batch_sizes)
    trainable = sum(parameter.numel() for parameter in job.task.parameters() if parameter.requires_grad)
    logger.info(
        "Training %s parameters on %s samples for %s steps (%.3g epochs), in batches of %d = %d micro-batch(es) "
        "of up to %d.\n%d process(es) on the %s, each with %d thread(s) and %d loader worker(s).",
        *(f"{number:,}" for number in (trainable, num_samples, size.total_steps)),
        *(size.total_steps / size.steps_per_epoch, config.batch_size, micro_batches, config.micro_batch_sizes[0]),
        *(processes, "CPU" if device.type == "cpu" else "GPU", resources["threads"], resources["workers"]),
    )
    if validation_sets(job):
        direction = "lowest" if config.eval.lower_is_better else "highest"
        condition = "" if config.eval.needs_monitor else ", if the evaluation gives one; eval.monitor chooses another"
        logger.info(
            "The best weights are those with the %s %s (mode %s)%s.",
            direction,
            config.eval.monitored,
            config.eval.mode,
            condition,
        )
    if config.precision != "fp32" and device.type == "cpu" and not machine.has_fast(config.precision):
        logger.warning("This CPU has no %s arithmetic, so fp32 would be faster.", config.precision)
    if processes > micro_batches:
        logger.warning(
            "%d of the %d processes are idle in training, as a batch has only %d micro-batch(es). %s",
            *(processes - micro_batches, processes, micro_batches),
            f"Use fewer, or set micro_batch_size={config.batch_size // processes}, which makes it another experiment."
            if config.batch_size >= processes
            else "Use fewer, or a larger batch_size with a smaller micro_batch_size.",
        )
