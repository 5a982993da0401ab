"""Whether `memory_format: auto` makes a task channels-last. That is tried once, and stored."""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from samestep.config.schema import Config
from samestep.cpu_kernels import format_1_rule
from samestep.cpu_kernels.layers import faster_layers
from samestep.cpu_kernels.memory_format import ChannelsLast, convolution_weights, shares_memory, would_gain
from samestep.data.batches import map_tensors
from samestep.engine.buffers import Buffers
from samestep.engine.trial import Trial, copy_on_same_tensors
from samestep.optim.optimizer import ELEMENTWISE
from samestep.parallel.world import World
from samestep.task import Phase

logger = logging.getLogger(__name__)

KEY = "channels_last"
"""Among a run's decisions."""

_TOLERANCES = {"fp32": 2e-3, "bf16": 5e-2, "fp16": 5e-2}
_DROPS_CHANNELS = ("dropout1d", "dropout2d", "dropout3d", "feature_dropout")

_Draw = tuple[str, torch.Size, list[int]]
"""A function that drew random numbers, with the shape and the strides of its first argument."""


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
    """Whether the first micro-batch has the same losses and random numbers in both layouts. Where that cannot be
    tried, the step will show an error by itself."""
    weights = convolution_weights(trial.task)
    if not would_gain(weights) or not _takes_any_layout(trial.phases, config) or shares_memory(trial.task, weights):
        return False
    layout, buffers = ChannelsLast(weights), Buffers(trial.task, world)
    try:
        batch = trial.batches.read(0, 0)
        built, built_draws = _try(trial, batch, buffers, world.device, is_tuned=False)
    except Exception:  # the loss may need `before_step`, or the task may not be copied
        return True
    try:
        layout.apply()
        tuned, tuned_draws = _try(trial, batch, buffers, world.device, is_tuned=True)
        if other := next((draw for draw in tuned_draws if draw not in built_draws), None):
            reason = f"{other[0]}() would draw other numbers. To accept that, set memory_format: channels_last"
        elif not np.allclose(tuned, built, rtol=_TOLERANCES[config.precision], atol=1e-6, equal_nan=True):
            reason = "the loss has another value in that layout"
        else:
            return True
    except Exception as error:
        reason = f"the loss fails in that layout ({_first_line(error)})"
    finally:
        layout.undo()
    logger.info("Convolutions are not made channels-last, which would be faster: %s.", reason)
    return False


def _try(
    trial: Trial, batch: Any, buffers: Buffers, device: torch.device, *, is_tuned: bool
) -> tuple[list[float], list[_Draw]]:
    """The losses of a copy of the task, and what it drew."""
    task = copy_on_same_tensors(trial.task)
    buffers.snapshot()
    try:
        with faster_layers(task, keeps_dropout_masks=is_tuned), _NotingDraws(device) as noting:
            losses = trial.forward(list(task.phases()), map_tensors(batch, Tensor.clone), 0, 0)
        return [loss.item() for loss in losses], noting.draws
    finally:
        buffers.restore()
        buffers.release()


class _NotingDraws(TorchFunctionMode):
    """Random numbers fill a tensor in the order of its memory, and the loss alone would hardly show that."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        is_cuda = device.type == "cuda"
        self._generator = torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator
        self.draws: list[_Draw] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, name = args[0] if args else None, getattr(function, "__name__", "")
        if not isinstance(first, Tensor) or first.layout != torch.strided or first.dim() < 2 or name in _DROPS_CHANNELS:
            return function(*args, **(kwargs or {}))
        before = self._generator.get_state().numpy()
        result = function(*args, **(kwargs or {}))
        if not np.array_equal(before, self._generator.get_state().numpy()):
            strides = [stride for size, stride in zip(first.shape, first.stride(), strict=True) if size > 1]
            self.draws.append((name, first.shape, strides))
        return result


def _first_line(error: Exception) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0][:160]


def note_failure(error: Exception, step: int, decisions: dict[str, Any]) -> None:
    decisions[KEY] = False
    logger.warning(
        "Step %d fails with channels-last convolutions, so from here on they are laid out as they were built: %s",
        *(step + 1, _first_line(error)),
    )
