"""Whether `memory_format: auto` makes a task channels-last. That is tried once, and stored."""

import copy
import logging
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from samestep.config.schema import Config
from samestep.cpu_kernels import format_1_rule
from samestep.cpu_kernels.memory_format import ChannelsLast, convolution_weights, shares_memory, would_gain
from samestep.data.batches import map_tensors
from samestep.engine.buffers import Buffers
from samestep.engine.trial import Trial
from samestep.optim.optimizer import ELEMENTWISE
from samestep.parallel.world import World
from samestep.task import Phase

logger = logging.getLogger(__name__)

KEY = "channels_last"
"""Among a run's decisions."""

_DRAWS = re.compile(r"dropout|rand.*_like|bernoulli|normal_?$|uniform_|exponential_|poisson|rrelu|gumbel")
_TOLERANCES = {"fp32": 2e-3, "bf16": 5e-2, "fp16": 5e-2}


def wants_channels_last(
    trial: Trial, config: Config, decisions: dict[str, Any], world: World, *, is_format_1: bool
) -> bool:
    """A collective."""
    if is_format_1:
        gains = would_gain(convolution_weights(trial.task))
        decisions[KEY] = world.broadcast(gains and format_1_rule.takes_any_layout(trial.task))
    elif KEY not in decisions and trial.phases:
        with world.together():
            fails = not _suits_channels_last(trial, config, world)
        decisions[KEY] = not world.add_counts([fails])[0]
    return bool(decisions.get(KEY)) and (decisions["first_format"] == 1 or _takes_any_layout(trial.phases, config))


def _takes_any_layout(phases: list[Phase], config: Config) -> bool:
    """Other optimisers may view a weight as a matrix, and an update that has begun cannot be made again."""
    settings = [config.optimizer, *(own.optimizer for own in config.phases.values() if own.optimizer)]
    names = [getattr(each, "name", None) or own.name for own in settings for each in (own, *own.groups)]
    return all(phase.optimizer is None for phase in phases) and set(names) <= set(ELEMENTWISE)


def _suits_channels_last(trial: Trial, config: Config, world: World) -> bool:
    """Whether the first micro-batch has the same losses in both layouts. Where that cannot be tried, the step will
    show an error by itself."""
    weights = convolution_weights(trial.task)
    if not would_gain(weights) or not _takes_any_layout(trial.phases, config) or shares_memory(trial.task, weights):
        return False
    layout, buffers = ChannelsLast(weights), Buffers(trial.task, world)
    try:
        batch = trial.batches.read(0, 0)
        built = _losses(trial, batch, buffers)
    except Exception:  # the loss may need `before_step`, or the task may not be copied
        return True
    try:
        layout.apply()
        tuned = _losses(trial, batch, buffers)
        if np.allclose(tuned, built, rtol=_TOLERANCES[config.precision], atol=1e-6, equal_nan=True):
            return True
        reason = "the loss has another value in that layout"
    except Exception as error:
        reason = f"the loss fails in that layout ({_first_line(error)})"
    finally:
        layout.undo()
    logger.info("Convolutions are not made channels-last, which would be faster: %s.", reason)
    return False


def _losses(trial: Trial, batch: Any, buffers: Buffers) -> list[float]:
    """From a copy of the task that shares its tensors, so that the task's own attributes see no pass."""
    held = (v for m in trial.task.modules() for own in (m.__dict__, m._parameters, m._buffers) for v in own.values())
    shared = {id(value): value for value in held if isinstance(value, Tensor | np.ndarray) and _is_shared(value)}
    phases = list(copy.deepcopy(trial.task, shared).phases())  # type: ignore[operator]
    buffers.snapshot()
    try:
        with _DrawingInRowOrder():
            return [loss.item() for loss in trial.forward(phases, map_tensors(batch, Tensor.clone), 0, 0)]
    finally:
        buffers.restore()
        buffers.release()


def _is_shared(value: Any) -> bool:
    """Small plain tensors are copied, since a pass may add to them, as it does to a metric's state."""
    return isinstance(value, nn.Parameter) or getattr(value, "grad_fn", None) is not None or value.nbytes > 1 << 20


class _DrawingInRowOrder(TorchFunctionMode):
    """Random numbers fill a tensor in the order of its memory, so dropout alone would make the layouts differ."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if not (isinstance(first, Tensor) and first.dim() == 4 and _DRAWS.search(getattr(function, "__name__", ""))):
            return function(*args, **kwargs)
        row_order = first.clone(memory_format=torch.contiguous_format)
        result = function(row_order, *args[1:], **kwargs)
        return (first if result is row_order else torch.empty_like(first, dtype=result.dtype)).copy_(result)


def _first_line(error: Exception) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0][:160]


def note_failure(error: Exception, step: int, decisions: dict[str, Any]) -> None:
    decisions[KEY] = False
    logger.warning(
        "Step %d fails with channels-last convolutions, so from here on they are laid out as they were built: %s",
        *(step + 1, _first_line(error)),
    )
