"""How a phase gets each micro-batch's loss, and passes its gradient back."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from samestep.data.source import MicroBatch
from samestep.engine.scale import GradientScale
from samestep.parallel.parallelism import Parallelism
from samestep.results import LossResult
from samestep.task import Phase, Task, loss_arguments

Seed = Callable[..., None]
Autocast = Callable[[], AbstractContextManager[Any]]

_RUN_BACKWARD = getattr(torch.autograd.graph, "_engine_run_backward", None)
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


class Losses:
    """The usual way: each micro-batch has a loss of its own. For a loss over the whole batch, see `whole_batch`."""

    def __init__(self, task: Task, phase: Phase, scale: GradientScale, parallelism: Parallelism) -> None:
        self._phase, self._scale, self._loss = phase, scale, parallelism.wrap(task, phase.loss)

    def prepare(self, micro_batches: list[MicroBatch], step: int, seed: Seed, autocast: Autocast) -> None:
        """Before a step's passes, on every process. It may be a collective."""

    def forward(self, micro: MicroBatch) -> LossResult:
        return LossResult(self._loss(*loss_arguments(self._phase, micro.on_device(), micro.outputs)), self._phase.name)

    def backward(self, loss: Tensor, micro: MicroBatch) -> None:
        _backward(self._scale.before_backward(loss, micro))


def _backward(loss: Tensor) -> None:
    """`loss.backward()`, whose checks of its arguments are a twentieth of a tiny step on the CPU."""
    if (
        _RUN_BACKWARD
        and loss.dtype == torch.float32
        and loss.is_cpu
        and not (loss.dim() or has_torch_function_unary(loss))
    ):
        _RUN_BACKWARD((loss,), (_ONE.clone(),), False, False, (), allow_unreachable=True, accumulate_grad=True)
    else:
        loss.backward()
