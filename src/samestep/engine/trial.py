"""Forward passes before the first step, for what only trying can tell."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from samestep.cpu_kernels.memory_format import ChannelsLast, may_be_about_layout
from samestep.data.batches import detached
from samestep.data.source import BatchSource
from samestep.engine.buffers import Buffers
from samestep.errors import InputError, abridge
from samestep.modes import evaluation_mode, without_gradients
from samestep.parallel.world import World, raised_everywhere
from samestep.task import Phase, compute_loss

_MOST_TRIES = 64


def lazy_weights(task: nn.Module) -> list[str]:
    return [name for name, tensor in chain(task.named_parameters(), task.named_buffers()) if is_lazy(tensor)]


def copy_on_same_tensors(task: nn.Module) -> Any:
    """For a pass that the task's own attributes must not see."""
    held = (v for m in task.modules() for own in (m.__dict__, m._parameters, m._buffers) for v in own.values())
    return copy.deepcopy(task, {id(v): v for v in held if isinstance(v, Tensor | np.ndarray) and _is_shared(v)})


def _is_shared(value: Any) -> bool:
    """Small plain tensors are copied, since a pass may add to them, as it does to a metric's state."""
    return isinstance(value, nn.Parameter) or getattr(value, "grad_fn", None) is not None or value.nbytes > 1 << 20


def is_layout_to_blame(error: Exception, layout: ChannelsLast, world: World) -> bool:
    """Whether all processes should try again without it. It is a collective, where they all have this error."""
    return bool(layout and raised_everywhere(error) and world.add_counts([may_be_about_layout(error)])[0])


@dataclass
class Trial:
    """Every process tries the same micro-batches. A job without phases tries none."""

    task: nn.Module
    phases: list[Phase]
    batches: BatchSource
    micro_batch_sizes: list[int]
    seed: Callable[..., None]
    autocast: Callable[[], AbstractContextManager[Any]]

    def forward(self, phases: list[Phase], batch: Any, step: int, position: int) -> list[Tensor]:
        """Each phase's loss."""
        outputs, losses = dict[str, Any](), []
        made = [parameter for parameter in self.task.parameters() if not is_lazy(parameter)]
        for phase in phases:
            self.seed(step, position, "probe", phase.name)
            with self.autocast(), torch.enable_grad(), without_gradients(made):
                result = compute_loss(phase, batch, outputs)
            outputs.update(detached(result.outputs or {}))
            losses.append(result.loss)
        return losses

    def _forward(self, step: int, position: int) -> None:
        self.forward(self.phases, self.batches.read(step, position), step, position)

    def materialize_lazy_weights(self) -> None:
        """Lazy layers take their shapes from the first micro-batches that use them."""
        with evaluation_mode(self.task):
            for number in range(_MOST_TRIES if self.phases else 0):
                if not lazy_weights(self.task):
                    return
                self._forward(*divmod(number, len(self.micro_batch_sizes)))
        if names := lazy_weights(self.task):
            raise InputError(
                f"These lazy weights got no shape from the first {_MOST_TRIES} micro-batches: {abridge(names)}. "
                "Call their layers once in the recipe, or give them their sizes."
            )

    def check_single_sample(self, step: int, buffers: Buffers) -> None:
        """Batch norm takes one sample if it has several positions, as an image has."""
        sizes = self.micro_batch_sizes
        if sizes[-1] > 1 or not any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in self.task.modules()):
            return
        buffers.snapshot()
        try:
            self._forward(step, len(sizes) - 1)
        except Exception as error:
            if "more than 1 value per channel" not in str(error):
                return  # the loss may need `before_step`; a real fault shows in the first step
            raise InputError(
                f"batch_size {sum(sizes)} with micro_batch_size {sizes[0]} gives a "
                "micro-batch of one sample, and the task's batch norm needs more than one value for each channel.\n"
                "Choose sizes that leave at least two samples in every micro-batch."
            ) from None
        finally:
            buffers.restore()
            buffers.release()
