"""Whether a phase's summed gradients are fit for an update, and their final scale.

On the CPU the figures are Python numbers, which are far quicker than small tensors. On an accelerator they stay
tensors, because reading one would wait for the device. The same lines serve both.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samestep.engine.model import Model
from samestep.optim.accumulation import Gradients
from samestep.optim.loss_scale import LossScale
from samestep.optim.optimizer import Optimizer
from samestep.parallel.exchange import Terms
from samestep.patterns import matches

Figure = Any
"""A number, or a tensor with one element."""


class Verdict(NamedTuple):
    """How an update went, as all processes see it."""

    weight: Figure
    weighted_loss: Figure
    updated: Figure
    grad_norms: dict[str, Figure]
    """By their names in the log; `grad_norm` is that of all gradients."""
    backed_off: Figure = False
    loss_scale: Figure = None


class Judge:
    def __init__(
        self, model: Model, parameters: list[nn.Parameter], optimizer: Optimizer | None, loss_scale: LossScale | None
    ) -> None:
        self._model = model
        self._loss_scale = loss_scale
        self._on_host = model.setup.world.reads_freely and loss_scale is None
        self._limit = optimizer.settings.clip_norm if optimizer else None
        self._clips_later = optimizer is not None and optimizer.accumulator is not None
        self._is_narrow = any(parameter.element_size() < 4 for parameter in parameters)
        named = list(model.setup.task.named_parameters(remove_duplicate=False))
        self._groups = {
            f"grad_norm/{group}": {parameter for name, parameter in named if matches(name, patterns)}
            for group, patterns in model.setup.config.log.grad_norms.items()
        }

    def judge(self, used: Gradients, scalars: Tensor, changes: Terms, own_weights: bool) -> tuple[Verdict, Figure]:
        """Brings the gradients to their final scale, and returns their norm then."""
        weight, weighted_loss, _ = scalars.tolist() if self._on_host else scalars.clone().unbind()
        size = self._model.buffers.size_of_changes(changes)
        is_sound = (abs(weighted_loss) + (float(size) if self._on_host else size) < math.inf) & (weight > 0)
        factor = None
        if own_weights:
            factor = self._model.setup.config.batch_size / ((weight or math.nan) if self._on_host else weight)
        if self._loss_scale is not None:
            factor = (1 if factor is None else factor) / self._loss_scale.value
        norms = self._norms(used, factor)
        final_norm = self._scale(used, factor, norms["grad_norm"], None if self._clips_later else self._limit)
        updated = is_sound & (norms["grad_norm"] < math.inf)
        if self._loss_scale is None:
            return Verdict(weight, weighted_loss, updated, norms), final_norm
        backed_off = self._loss_scale.adapt(updated, overflowed=is_sound & ~updated)
        return Verdict(weight, weighted_loss, updated, norms, backed_off, self._loss_scale.value), final_norm

    def clip(self, used: Gradients) -> Figure:
        """For gradients that were accumulated over several steps. Returns their final norm."""
        return self._scale(used, None, self._norms(used, None)["grad_norm"], self._limit)

    def _norms(self, used: Gradients, factor: Figure) -> dict[str, Figure]:
        if not used:
            return {"grad_norm": 0.0}
        gradients = [g.float() if self._is_narrow and g.element_size() < 4 else g for _, g in used]
        shards = self._model.shards
        each = torch._foreach_norm(gradients) if shards is None else shards.norms(gradients).unbind()
        members = {"grad_norm": list(each)}
        for name, group in self._groups.items():
            members[name] = [norm for norm, (parameter, _) in zip(each, used, strict=True) if parameter in group]
        norms = {
            name: math.hypot(*map(Tensor.item, own)) if self._on_host else torch.linalg.vector_norm(torch.stack(own))
            for name, own in members.items()
            if own
        }
        return norms if factor is None else {name: norm * factor for name, norm in norms.items()}

    def _scale(self, used: Gradients, factor: Figure, norm: Figure, limit: float | None) -> Figure:
        if limit and used and not (self._on_host and norm + 1e-6 <= limit):
            clipping = limit / (norm + 1e-6) if self._on_host else (limit / (norm + 1e-6)).clamp(max=1)
            factor, norm = (1 if factor is None else factor) * clipping, norm * clipping
        if factor is not None and used:
            torch._foreach_mul_([gradient for _, gradient in used], factor)
        return norm
