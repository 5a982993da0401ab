"""Everything that changes in a run, and how a checkpoint holds it.

    model.safetensors        the task's state dict
    ema.safetensors          the average's, if there is one
    optimizers.safetensors   each optimiser's state, by phase and parameter name
    state.safetensors        all else: see `checkpoint_parts`

The keys are part of the checkpoint format. The data order, the random streams and the rate need none, as they follow
from the seed and the step.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from samestep.checkpoint import base, store
from samestep.checkpoint.as_built import AsBuilt, restore_reshaped_buffers
from samestep.checkpoint.encoding import Encoded, LeftOut, encode
from samestep.checkpoint.loading import load_exactly, set_buffer, unsaved_buffers
from samestep.checkpoint.reader import CheckpointReader
from samestep.checkpoint.tensor_file import check_storable
from samestep.cpu_kernels.tuning import Tuning
from samestep.engine import frozen_base
from samestep.engine.buffers import Buffers
from samestep.engine.phases import PhaseState
from samestep.engine.progress import Progress
from samestep.errors import InputError, RunError, abridge
from samestep.optim.ema import Ema
from samestep.optim.optimizer import Optimizer
from samestep.parallel.parallelism import Parallelism
from samestep.parallel.shards import local_part
from samestep.strides import Strides, strides_to_keep
from samestep.task import Task, has_hook

logger = logging.getLogger(__name__)


@dataclass
class TrainState:
    task: Task
    phases: list[PhaseState]
    buffers: Buffers
    ema: Ema | None
    progress: Progress
    strides: Strides
    """The parameters' memory formats, which optimiser state must match."""
    built_infinite: set[str]
    """Parameters that were built with infinite values, such as forbidden transitions."""
    as_built: AsBuilt
    tuning: Tuning
    decisions: dict[str, Any] = field(default_factory=dict)
    """Choices that were made once, at the run's first start, and that a resume reuses."""
    _known_left_out: dict[str, LeftOut] | None = None

    @property
    def step(self) -> int:
        return self.progress.step

    def advance(self, samples: int) -> None:
        self.progress.step += 1
        self.progress.samples_seen += samples
        self.show_step()

    def show_step(self) -> None:
        object.__setattr__(self.task, "step", self.progress.step)  # a module's own way is slow
        if self.ema is not None:
            self.ema.module.step = self.progress.step  # type: ignore[assignment]

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """Each under the name of the first phase that uses it."""
        named: dict[str, Optimizer] = {}
        for phase in self.phases:
            if phase.optimizer is not None and phase.optimizer not in named.values():
                named[phase.name] = phase.optimizer
        return named

    def call_hook(self, hook: Callable[..., Any], /, *arguments: Any) -> None:
        with self.ema.shared.watching() if self.ema and self.ema.shared else contextlib.nullcontext():
            self.tuning.call_hook(hook, *arguments)

    def give_up_layout(self) -> None:
        """From now on the weights are laid out as they were built, and so must be all that goes with them."""
        self.tuning.give_up_layout()
        self.strides = strides_to_keep(parameter for parameter, _ in self.strides)
        for optimizer in self.optimizers.values():
            optimizer.load_state_dict(optimizer.state_dict())
        for phase in self.phases:
            phase.gradient_sum.forget_layout()

    @contextlib.contextmanager
    def evaluation_weights(self) -> Iterator[None]:
        """A schedule-free optimiser takes its gradients at other weights than those to evaluate and to save."""
        with contextlib.ExitStack() as stack:
            for optimizer in self.optimizers.values():
                if optimizer.eval():
                    stack.callback(optimizer.train)
            yield

    def check_weights_are_finite(self) -> None:
        """A finite gradient can still overflow in the update, and no such weights may be saved."""
        if broken := non_finite_parameters(self.task) - self.built_infinite:
            raise RunError(
                f"By step {self.step} these weights are no longer finite: {abridge(sorted(broken))}.\n"
                "They were not saved. Lower optimizer.lr or set optimizer.clip_norm, and resume with --accept-changes."
            )

    def weights(self, which: str, parallelism: Parallelism) -> Encoded:
        """A collective."""
        return self._weights(which, parallelism, self._left_out(parallelism))

    @contextlib.contextmanager
    def hashing_base_once(self, parallelism: Parallelism) -> Iterator[None]:
        """A collective, around saves between which none of the user's code runs."""
        self._known_left_out = self._left_out(parallelism)
        try:
            yield
        finally:
            self._known_left_out = None

    def _left_out(self, parallelism: Parallelism) -> dict[str, LeftOut]:
        if self._known_left_out is not None:
            return self._known_left_out
        return frozen_base.unchanged(self.task, self.ema.module if self.ema else None, self.decisions, parallelism)

    def _weights(self, which: str, parallelism: Parallelism, left_out: dict[str, LeftOut]) -> Encoded:
        module = self.ema.module if which == "ema" and self.ema is not None else self.task
        return encode(frozen_base.replaced(parallelism.whole_weights(module), left_out))

    def constants(self) -> Iterator[Tensor]:
        """Frozen weights, where no hook and no average can write to them."""
        if self.ema is None and not any(has_hook(self.task, hook) for hook in ("before_step", "after_update")):
            yield from (local_part(parameter) for parameter in self.task.parameters() if not parameter.requires_grad)

    def checkpoint_parts(
        self, about: dict[str, Any], unlogged_sums: dict[int, Any], parallelism: Parallelism, *, is_writer: bool
    ) -> dict[str, Encoded]:
        """A collective. The files of a checkpoint, which refer to the live tensors. `about` describes the run."""
        task, ema, left_out = self.task, self.ema, self._left_out(parallelism)
        optimizers = {name: parallelism.whole_optimizer_state(task, own) for name, own in self.optimizers.items()}
        parts: dict[str, Encoded] = {}
        with parallelism.world.together():
            if is_writer or parallelism.optimizer_sharding() is not None:
                self.check_weights_are_finite()
                state = {
                    **about,
                    "decisions": self.decisions,
                    "progress": self.progress.state_dict(unlogged_sums),
                    "phases": {phase.name: _phase_state(phase) for phase in self.phases},
                    # `before_step` may have changed these two at a step that a resumed run does not see again.
                    "trainable": {name: parameter.requires_grad for name, parameter in task.named_parameters()},
                    "training": {name: module.training for name, module in task.named_modules()},
                    "unsaved_buffers": frozen_base.replaced(unsaved_buffers(task), left_out),
                    "unsaved_ema_buffers": frozen_base.replaced(unsaved_buffers(ema.module), left_out) if ema else {},
                    "reshaped_buffers": self.as_built.reshaped_buffers(task),
                    "reshaped_ema_buffers": self.as_built.reshaped_buffers(ema.module) if ema else {},
                    "cache_attributes": self.buffers.cache_attributes(),
                    "ema": ema.state_dict() if ema else {},
                }
                parts = {
                    store.STATE: encode(state),
                    store.MODEL: self._weights("live", parallelism, left_out),
                    store.OPTIMIZERS: encode(optimizers),
                    **({store.EMA: self._weights("ema", parallelism, left_out)} if ema else {}),
                }
                for part in parts.values():
                    check_storable(part)
        return parts

    def load_phases(self, stored: dict[str, Any]) -> None:
        for phase in self.phases:
            own = stored["phases"].get(phase.name, {})
            phase.has_outputs = own.get("has_outputs")
            if phase.plateau is not None and "plateau" in own:
                phase.plateau.load_state_dict(own["plateau"])
            if phase.scale.loss_scale is not None and own.get("loss_scale"):
                phase.scale.loss_scale.load_state_dict(own["loss_scale"])

    def load_optimizers(
        self, checkpoint: CheckpointReader, parallelism: Parallelism, *, reset: bool, accept_changes: bool
    ) -> None:
        """A collective."""
        optimizers = self.optimizers

        def own_part(key: str, tensor: Tensor) -> Tensor:
            phase, _, rest = key.partition("/parameters/")  # PHASE/parameters/NAME/FIELD
            if phase not in optimizers:
                return tensor
            return parallelism.own_part(optimizers[phase], rest.rpartition("/")[0], tensor)

        states = {} if reset else checkpoint.read(store.OPTIMIZERS, own_part) or {}
        with parallelism.world.together():
            for name, optimizer in optimizers.items():
                if name in states and states[name]["name"] == optimizer.name:
                    optimizer.load_state_dict(states.pop(name))
                elif name in states and not accept_changes:  # no setting has changed, so a function has
                    raise InputError(
                        f"Phase '{name}' was trained by {states[name]['name']}, and now has {optimizer.name}. "
                        "Undo the change, or add --accept-changes to go on with fresh optimiser state."
                    )
                else:
                    logger.info("The optimiser of phase '%s' starts afresh.", name)


def _phase_state(phase: PhaseState) -> dict[str, Any]:
    loss_scale, plateau = phase.scale.loss_scale, {"plateau": phase.plateau.state_dict()} if phase.plateau else {}
    return {"has_outputs": phase.has_outputs, "loss_scale": loss_scale and loss_scale.state_dict(), **plateau}


def load_modes(task: nn.Module, stored: dict[str, Any]) -> None:
    """Which parameters were trainable, and which modules were in training mode."""
    trainable, training = stored.get("trainable", {}), stored.get("training", {})
    for name, parameter in task.named_parameters():
        parameter.requires_grad = trainable.get(name, parameter.requires_grad)
    for name, module in task.named_modules():
        module.training = training.get(name, module.training)


def load_module(
    module: nn.Module, weights: dict[str, Any], stored: dict[str, Any], device: torch.device, *, averaged: bool
) -> None:
    """The state dict, and the buffers that it leaves out or has no room for. `stored` is the state file's content."""
    unsaved = stored.get("unsaved_ema_buffers" if averaged else "unsaved_buffers", {})
    if not averaged and (other := base.other_than_left_out(unsaved, unsaved_buffers(module))):
        logger.warning(
            "These non-persistent buffers were left out, and are now built with other values: %s.", abridge(other)
        )
    unsaved = {key.lstrip("."): value for key, value in base.without_left_out(unsaved).items()}
    reshaped = stored.get("reshaped_ema_buffers" if averaged else "reshaped_buffers", {})
    restore_reshaped_buffers(module, reshaped, weights | unsaved, device)
    advice = "\nUndo the change, or start a new run from what fits: choose another --out, with init_from this one."
    load_exactly(module, weights, advice, resizes=not stored)
    for key, buffer in unsaved_buffers(module).items():
        if (value := unsaved.get(key.lstrip("."))) is not None and value.shape == buffer.shape:
            path, _, name = key.rpartition(".")
            set_buffer(module.get_submodule(path), name, value.to(buffer.dtype), is_persistent=False)


def non_finite_parameters(task: nn.Module) -> set[str]:
    named = {name: local_part(p).detach() for name, p in task.named_parameters() if p.is_floating_point()}
    if not named:
        return set()
    # A sum is the quickest look; as it can overflow by itself, the few that fail it are looked at again.
    suspect = (~torch.stack([p.sum() for p in named.values()]).isfinite()).tolist()
    return {name for (name, p), odd in zip(named.items(), suspect, strict=True) if odd and not p.isfinite().all()}
