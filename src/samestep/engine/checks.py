"""What is checked, and said, before the first step."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from samestep.config.changes import differences, is_relocation
from samestep.config.schema import Config
from samestep.engine import layout
from samestep.engine.phases import PhaseState
from samestep.engine.update import UpdateResult
from samestep.errors import InputError, abridge
from samestep.job import Job, validation_sets
from samestep.logs import machine
from samestep.optim.optimizer import NamedOptimizer
from samestep.parallel.parallelism import FullySharded, Parallelism
from samestep.parallel.shards import is_sharded, local_part
from samestep.parallel.world import World
from samestep.units import RunSize

logger = logging.getLogger(__name__)

_DROPOUT_RATES = ("dropout", "attention_dropout", "dropout_p", "drop_prob")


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


def warn_of_dropout_left_off(task: nn.Module) -> None:
    """A frozen part keeps its mode, where a plain loop's `train()` would turn its dropout on. A whole frozen network,
    such as a teacher, is meant to stay as it is."""
    off = [
        name
        for child_name, child in task.named_children()
        if any(parameter.requires_grad for parameter in child.parameters())
        for name, module in child.named_modules(prefix=child_name)
        if not module.training and _has_dropout(module)
    ]
    if off:
        logger.warning(
            "Dropout is off in %s: frozen modules keep the mode that they were built in, and pretrained ones come in "
            "evaluation mode. If it should be on, as in a plain loop, call train() on the network when you build it.",
            abridge(off, 3),
        )


def _has_dropout(module: nn.Module) -> bool:
    names = ("p",) if isinstance(module, nn.modules.dropout._DropoutNd) else _DROPOUT_RATES
    return any(isinstance(rate := module.__dict__.get(name), float) and rate > 0 for name in names)


class RoundingCheck:
    """Looks at one update, the first at the full rate, for 16-bit weights that it is too small to move."""

    def __init__(self, task: nn.Module, warmup: int, total_steps: int) -> None:
        self._waiting = {name: p for name, p in task.named_parameters() if p.is_floating_point() and p.itemsize == 2}
        self._step = min(warmup, total_steps - 1)
        self._before: dict[str, Tensor] = {}

    def before_step(self, step: int) -> None:
        if self._waiting and step >= self._step:
            self._before = {name: _some(p).clone() for name, p in self._waiting.items() if p.requires_grad}

    def after_step(self, results: Sequence[UpdateResult]) -> None:
        if not self._before or not results or not all(result.ok for result in results):
            return
        stuck = []
        for name, before in self._before.items():
            parameter = self._waiting[name]
            # An embedding's unused rows are not meant to move. A sharded parameter keeps no gradient to tell by.
            has_gradient = _some(parameter.grad) != 0 if parameter.grad is not None else before != 0
            if parameter.grad is not None or is_sharded(parameter):
                moved = (_some(parameter) != before)[has_gradient]
                stuck += [name] if 2 * int(moved.sum()) < len(moved) else []
        if stuck:
            logger.warning(
                "The updates are too small to move most of the %s weights in %s, and are lost in their rounding. "
                "Keep trained weights in float32, with precision=bf16 for the speed.",
                *(str(self._waiting[stuck[0]].dtype).removeprefix("torch."), abridge(stuck, 3)),
            )
        self._waiting, self._before = {}, {}


def _some(tensor: Tensor) -> Tensor:
    flat = local_part(tensor).detach().reshape(-1)
    return flat[:: len(flat) // 4096 + 1]


def warn_where_shards_round_otherwise(
    config: Config, phases: Sequence[PhaseState], decisions: dict[str, Any], parallelism: Parallelism
) -> None:
    if not (config.bitwise and isinstance(parallelism, FullySharded)):
        return
    optimizers = [phase.optimizer for phase in phases if phase.optimizer]
    causes = {
        "16-bit weights are trained": any(
            p.requires_grad and p.element_size() < 4 for e in phases for p in e.parameters
        ),
        "the optimiser is not a built-in one without `args`": any(
            not isinstance(own, NamedOptimizer) or own.settings.args for own in optimizers
        ),
        "convolutions cannot stay channels-last": config.memory_format == "channels_last" or decisions.get(layout.KEY),
    }
    if cause := next((cause for cause, holds in causes.items() if holds), None):
        logger.warning("With sharding: full, the last bits may depend on the process count here: %s.", cause)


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
        *(size.epochs_in(size.total_steps), config.batch_size, micro_batches, config.micro_batch_sizes[0]),
        *(processes, "CPU" if device.type == "cpu" else "GPU", resources["threads"], resources["workers"]),
    )
    if config.overfit:
        logger.warning("With `overfit`, only the first %d samples are trained on, over and over.", config.overfit)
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
