"""Everything that changes in a run, in one place, and the checkpoint that holds it."""

import dataclasses
from typing import Any

import torch
from torch import nn

from samestep.checkpoint import store
from samestep.checkpoint.encoding import Encoded, encode
from samestep.engine.model import Model
from samestep.engine.phase import PhaseRunner
from samestep.engine.progress import Progress
from samestep.engine.setup import Setup
from samestep.engine.sharded_state import whole_optimizer_state, whole_weights
from samestep.errors import RunError, abridge
from samestep.optim.optimizer import Optimizer
from samestep.parallel.shards import local_part


@dataclasses.dataclass
class RunState:
    model: Model
    progress: Progress
    runners: list[PhaseRunner]
    unbounded: set[str]
    """Parameters that were built with infinite values, such as forbidden transitions."""

    @property
    def setup(self) -> Setup:
        return self.model.setup

    def advance(self) -> None:
        self.progress.step += 1
        self.progress.samples_seen += self.setup.config.batch_size
        vars(self.setup.task)["step"] = self.progress.step
        if self.model.ema is not None:
            vars(self.model.ema.module)["step"] = self.progress.step

    def tell_task(self) -> None:
        # Written past nn.Module, which would make the average a submodule.
        position = {"step": self.progress.step, "_total_steps": self.setup.size.total_steps}
        ema = self.model.ema
        vars(self.setup.task).update(position, ema=ema and ema.module, _latest_values=self.progress.latest_values)
        if ema is not None:
            vars(ema.module).update(position)

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """Each under the name of the first phase that uses it."""
        named: dict[str, Optimizer] = {}
        for runner in self.runners:
            if runner.optimizer is not None and runner.optimizer not in named.values():
                named[runner.phase.name] = runner.optimizer
        return named

    def weights(self, which: str) -> Encoded:
        ema = self.model.ema
        return encode(whole_weights(self.model, ema.module if which == "ema" and ema is not None else self.setup.task))

    def check_weights_are_finite(self) -> None:
        """A finite gradient can still overflow in the update, and no such weights may be saved."""
        if broken := non_finite_parameters(self.setup.task) - self.unbounded:
            raise RunError(
                f"By step {self.progress.step} these weights are no longer finite: {abridge(sorted(broken))}.\n"
                "They were not saved. Lower optimizer.lr or set optimizer.clip_norm, and resume with --accept-changes."
            )

    def optimizer_states(self) -> dict[str, Any]:
        """A collective."""
        return {name: whole_optimizer_state(self.model, optimizer) for name, optimizer in self.optimizers.items()}

    def encode(
        self, optimizer_states: dict[str, Any], unlogged_sums: dict[int, Any], about: dict[str, Any]
    ) -> dict[str, Encoded]:
        """The parts of a checkpoint. They refer to the live tensors."""
        task, ema = self.setup.task, self.model.ema
        state = {
            **about,
            "progress": vars(self.progress) | {"unlogged_sums": unlogged_sums},
            "phases": {
                runner.phase.name: {
                    "has_outputs": runner.has_outputs,
                    "loss_scale": runner.loss_scale and runner.loss_scale.state_dict(),
                }
                for runner in self.runners
            },
            # `before_step` may have changed these at a step that a resumed run does not see again.
            "trainable": {name: parameter.requires_grad for name, parameter in task.named_parameters()},
            "training": {name: module.training for name, module in task.named_modules()},
            "unsaved_buffers": unsaved_buffers(task),
            "unsaved_ema_buffers": unsaved_buffers(ema.module) if ema else {},
        }
        parts = {
            store.STATE: encode(state),
            store.MODEL: self.weights("live"),
            store.OPTIMIZERS: encode(optimizer_states),
        }
        return parts | ({store.EMA: self.weights("ema")} if ema is not None else {})


def non_finite_parameters(task: nn.Module) -> set[str]:
    named = {name: local_part(p).detach() for name, p in task.named_parameters() if p.is_floating_point()}
    if not named:
        return set()
    # A sum is the quickest look; as it can overflow by itself, the few that fail it are looked at again.
    suspect = (~torch.stack([p.sum() for p in named.values()]).isfinite()).tolist()
    return {name for (name, p), odd in zip(named.items(), suspect, strict=True) if odd and not p.isfinite().all()}


def unsaved_buffers(task: nn.Module) -> dict[str, torch.Tensor]:
    """Those that `state_dict` leaves out."""
    return {
        f"{prefix}.{name}": buffer
        for prefix, module in task.named_modules()
        for name, buffer in module._buffers.items()
        if name in module._non_persistent_buffers_set and buffer is not None and buffer.layout == torch.strided
    }
