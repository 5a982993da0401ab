"""A task trained as one would by hand, for `samestep verify` to compare with. It uses no part of the engine's step.

It takes the same micro-batches and seeds. Batch norm's statistics follow the documented rule; all other state moves as
it does in any loop.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from samestep.data.batches import detached
from samestep.data.source import MicroBatch
from samestep.engine import joining
from samestep.engine.run import Run
from samestep.engine.side_results import join_records
from samestep.engine.state import TrainState
from samestep.results import LossResult
from samestep.task import Phase, compute_loss, is_active, loss_arguments

RATE, CLIP_NORM = 0.01, 1.0


class PlainLoop:
    def __init__(self, run: Run, state: TrainState) -> None:
        self._run, self._state, self._task = run, state, state.task
        norms = (m for m in self._task.modules() if isinstance(m, nn.modules.batchnorm._NormBase))
        self._statistics = list(dict.fromkeys(buffer for norm in norms for buffer in norm.buffers(recurse=False)))
        self.chained_buffers: set[str] = set()
        """Those that one micro-batch has left changed for the next, which samestep does not do."""

    def train(self) -> None:
        run, state = self._run, self._state
        if state.ema is not None:
            state.ema.shared.copy_all()
        with run.backend_flags.applied(), run.batches.loading(range(state.step, run.size.total_steps)):
            for step in range(state.step, run.size.total_steps):
                micro_batches = [micro for micro in run.batches.next(step) if not micro.is_padding]
                run.seed(step, "before_step")
                self._task.before_step()
                for phase in state.phases:
                    if is_active(phase.definition, step):
                        self._train_phase(phase.definition, phase.parameters, micro_batches, step)
                if state.ema is not None:
                    state.ema.update(step + 1, state.buffers.cache_attributes)
                state.advance(sum(len(micro.indices) for micro in micro_batches))

    def _train_phase(self, phase: Phase, own: list[nn.Parameter], micro_batches: list[MicroBatch], step: int) -> None:
        updates, first = step % phase.every == 0, [buffer.clone() for buffer in self._statistics]
        trained = [parameter for parameter in own if parameter.requires_grad and updates]
        results, weights, gradients = [], [], dict[nn.Parameter, Tensor]()
        for result, samples in self._losses(phase, micro_batches, step):
            results.append(result)
            weights.append(weight := float(samples if result.weight is None else result.weight))
            if weight and trained and result.loss.requires_grad:
                result.loss.backward()
                for parameter in trained:
                    if parameter.grad is not None:
                        gradients[parameter] = gradients.get(parameter, 0) + weight * parameter.grad.to_dense()
            self._task.zero_grad()

        for parameter, gradient in gradients.items():
            parameter.grad = gradient / sum(weights)
        norm = nn.utils.clip_grad_norm_(list(gradients), CLIP_NORM)
        losses = [result.loss for result, weight in zip(results, weights, strict=True) if weight]
        is_sound = bool(losses) and all(value.isfinite() for value in (norm, *losses))
        if not (is_sound and (updates or any(result.outputs for result in results))):
            self._set_statistics(first)
        if is_sound and updates:
            self._update(phase, list(gradients), results, step)
        self._task.zero_grad()

    def _losses(self, phase: Phase, micro_batches: list[MicroBatch], step: int) -> Iterator[tuple[LossResult, int]]:
        """Each with its number of samples."""
        first, latest, encodings = [buffer.clone() for buffer in self._statistics], [], []
        for micro in micro_batches:
            self._set_statistics(first)
            before = self._other_buffers()
            self._run.seed(step, micro.position, "phase", phase.name)
            if phase.encode is None:
                yield (result := compute_loss(phase, micro.on_device(), micro.outputs)), len(micro.indices)
                micro.outputs |= detached(result.outputs or {})
            else:
                encoded = phase.encode(*loss_arguments(phase, micro.on_device(), micro.outputs))
                encodings.append(joining.as_encoding(encoded, phase.name))
            latest.append([buffer.clone() for buffer in self._statistics])
            if micro.position > 0:
                self.chained_buffers |= {name for name, _ in self._other_buffers() - before}
        self._set_statistics([_combined(each) for each in zip(*latest, strict=True)])
        if encodings:
            self._run.seed(step, "whole batch", phase.name)
            joined = joining.join(encodings, phase.name, self._run.world.device)
            yield LossResult(phase.loss(joining.as_returned(joined)), phase.name), 1

    @torch.no_grad()
    def _update(self, phase: Phase, parameters: list[nn.Parameter], results: list[LossResult], step: int) -> None:
        for parameter in parameters:
            parameter.sub_(parameter.grad, alpha=RATE)  # type: ignore[arg-type]
        sums: dict[str, Any] = defaultdict(int)
        pieces: dict[str, list[Any]] = defaultdict(list)
        for result in results:
            for name, value in (result.sums or {}).items():
                sums[name] = sums[name] + torch.as_tensor(value).detach()
            for name, value in (result.gather or {}).items():
                pieces[name].append(detached(value))
        self._run.seed(step, "update", phase.name)
        self._task.after_update(phase.name, dict(sums), {name: join_records(own) for name, own in pieces.items()})

    def _set_statistics(self, values: list[Tensor]) -> None:
        for buffer, value in zip(self._statistics, values, strict=True):
            buffer.data.copy_(value)

    def _other_buffers(self) -> set[tuple[str, tuple[int, int]]]:
        """The persistent ones, each with a mark that any write or assignment changes."""
        statistics = set(self._statistics)
        return {
            (f"{path}.{name}".lstrip("."), (id(buffer), buffer._version))
            for path, module in self._task.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set and buffer not in statistics
        }


def _combined(values: tuple[Tensor, ...]) -> Tensor:
    return torch.stack(values).mean(0) if values[0].is_floating_point() else values[0]
