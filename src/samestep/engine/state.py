"""Everything that changes in a run, in one place: what a checkpoint holds, and how it is put back."""

import dataclasses
import logging
from typing import Any

import torch
from torch import nn

from samestep.checkpoint import store
from samestep.checkpoint.encoding import Encoded, encode
from samestep.checkpoint.tensor_file import check_storable
from samestep.checkpoint.weights import match_weights, start_from
from samestep.engine import phase_setup, preparation
from samestep.engine.buffers import Buffers
from samestep.engine.phase import PhaseRunner
from samestep.engine.progress import Progress
from samestep.engine.setup import Setup
from samestep.errors import InputError, RunError, abridge
from samestep.optim.ema import Ema
from samestep.optim.optimizer import Optimizer
from samestep.parallel import tree
from samestep.task import Phase

logger = logging.getLogger(__name__)

Stored = dict[str, Any]
"""The decoded parts of a checkpoint, by file name."""


@dataclasses.dataclass
class RunState:
    setup: Setup
    progress: Progress
    buffers: Buffers
    runners: list[PhaseRunner]
    ema: Ema | None
    unbounded: set[str]
    """Parameters that were built with infinite values, such as forbidden transitions."""

    def advance(self) -> None:
        self.progress.step += 1
        self.progress.samples_seen += self.setup.config.batch_size
        self.tell_task()

    def tell_task(self) -> None:
        # Written past nn.Module, which would make the average a submodule.
        position = {"step": self.progress.step, "total_steps": self.setup.size.total_steps}
        vars(self.setup.task).update(position, ema=self.ema and self.ema.module)
        if self.ema is not None:
            vars(self.ema.module).update(position)

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """Each under the name of the first phase that uses it."""
        named: dict[str, Optimizer] = {}
        for runner in self.runners:
            if runner.optimizer is not None and runner.optimizer not in named.values():
                named[runner.phase.name] = runner.optimizer
        return named

    def weights(self, which: str) -> Encoded:
        module = self.ema.module if which == "ema" and self.ema is not None else self.setup.task
        return encode(module.state_dict())

    def check_weights_are_finite(self) -> None:
        """A finite gradient can still overflow in the update, and no such weights may be saved."""
        if broken := _non_finite(self.setup.task) - self.unbounded:
            raise RunError(
                f"By step {self.progress.step} these weights are no longer finite: {abridge(sorted(broken))}.\n"
                "They were not saved. Lower optimizer.lr or set optimizer.clip_norm, and resume with --accept-changes."
            )

    def encode(self, unlogged_sums: dict[int, Any], about: dict[str, Any]) -> dict[str, Encoded]:
        """The parts of a checkpoint. They refer to the live tensors."""
        task = self.setup.task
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
            "unsaved_buffers": _unsaved_buffers(task),
            "unsaved_ema_buffers": _unsaved_buffers(self.ema.module) if self.ema else {},
        }
        parts = {
            store.STATE: encode(state),
            store.MODEL: self.weights("live"),
            store.OPTIMIZERS: encode({name: optimizer.state_dict() for name, optimizer in self.optimizers.items()}),
        }
        return parts | ({store.EMA: self.weights("ema")} if self.ema is not None else {})


def _non_finite(task: nn.Module) -> set[str]:
    named = {name: p.detach() for name, p in task.named_parameters() if p.is_floating_point() and p.numel()}
    if not named:
        return set()
    # A sum is the quickest look; as it can overflow by itself, the few that fail it are looked at again.
    suspect = (~torch.stack([p.sum() for p in named.values()]).isfinite()).tolist()
    return {name for (name, p), odd in zip(named.items(), suspect, strict=True) if odd and not p.isfinite().all()}


def _unsaved_buffers(task: nn.Module) -> dict[str, torch.Tensor]:
    """Those that `state_dict` leaves out."""
    return {
        f"{prefix}.{name}": buffer
        for prefix, module in task.named_modules()
        for name, buffer in module._buffers.items()
        if name in module._non_persistent_buffers_set and buffer is not None and buffer.layout == torch.strided
    }


def build_state(setup: Setup, stored: Stored | None, *, changed: set[str], reset_optimizer: bool) -> RunState:
    """A collective. `changed` holds the keys of the settings that differ from the stored run's."""
    task, world = setup.task, setup.world
    with world.together(), world.watchdog.excusing("preparing the task"):
        vars(task).update(step=0, total_steps=setup.size.total_steps, ema=None)
        phases = phase_setup.checked_phases(task, setup.config) if setup.order else []
        preparation.move_to_device(task, world.device)
        _load_weights(setup, phases, stored)
        phase_setup.freeze_groups(task, phases, setup.config)
        if phases:
            preparation.start_training_mode(task)
        check_storable(encode(task.state_dict()))
        shapes = [(tuple(tensor.shape), tensor.dtype) for tensor in preparation.weights_of(task)]
    if stored is None:  # a task built from Python may differ between processes
        is_same = world.broadcast(shapes) == shapes
        with world.together():
            if not is_same:
                raise InputError(
                    "The task's weights have other shapes than on rank 0. Build it the same on every rank."
                )
        world.broadcast_tensors(preparation.weights_of(task))
    with world.together(), world.watchdog.excusing("preparing the optimisers"):
        buffers = Buffers(task)
        runners = phase_setup.make_runners(setup, phases, buffers) if phases else []
        ema = Ema(task, setup.config.ema.decay) if setup.config.ema else None
        state = RunState(setup, Progress(), buffers, runners, ema, _non_finite(task))
        if stored is not None:
            _restore(state, stored, changed, reset_optimizer)
        state.tell_task()
        if phases and state.progress.step < setup.size.total_steps:
            preparation.check_single_sample_micro_batch(setup, phases, state.progress.step)
    return state


def _load_weights(setup: Setup, phases: list[Phase], stored: Stored | None) -> None:
    task = setup.task
    if stored is not None:
        match = match_weights(task, stored[store.MODEL])
        if not match.is_exact:
            raise InputError(
                f"The checkpoint does not fit the task, which must have been changed.{match.leftovers()}\n"
                "Undo the change, or start a new run from what fits: choose another --out and set init_from to this one."
            )
        task.load_state_dict(stored[store.MODEL])
    elif setup.config.init_from is not None:
        if setup.order is not None:
            preparation.materialize_lazy_weights(setup, phases)
        match = start_from(task, setup.config.init_from)
        text = f"Loaded {len(match.loaded)} tensors from {setup.config.init_from.path}.{match.leftovers()}"
        logger.log(logging.INFO if match.is_exact else logging.WARNING, "%s", text)
    preparation.materialize_lazy_weights(setup, phases)


def _restore(state: RunState, stored: Stored, changed: set[str], reset_optimizer: bool) -> None:
    task, rest = state.setup.task, stored[store.STATE]
    state.progress = Progress(**rest["progress"])
    state.progress.unlogged_sums = _own_sums(state.progress.unlogged_sums, state.setup)
    if changed & {"eval.monitor", "eval.mode", "eval.weights", "validation samples"}:
        state.progress.forget_best()
    # New options or groups may freeze other things, and then the task as it was built is right.
    if not any(key.startswith("options.") or key.endswith("optimizer.groups") for key in changed):
        for name, parameter in task.named_parameters():
            parameter.requires_grad = rest["trainable"].get(name, parameter.requires_grad)
        for name, module in task.named_modules():
            module.training = rest["training"].get(name, module.training)
    _copy_buffers(task, rest["unsaved_buffers"])
    if state.ema is not None and store.EMA in stored:
        state.ema.module.load_state_dict(stored[store.EMA])
        _copy_buffers(state.ema.module, rest["unsaved_ema_buffers"])
    for runner in state.runners:
        own = rest["phases"].get(runner.phase.name, {})
        runner.has_outputs = own.get("has_outputs")
        if runner.loss_scale is not None and own.get("loss_scale"):
            runner.loss_scale.load_state_dict(own["loss_scale"])
    for name, optimizer in state.optimizers.items():
        learnt = stored[store.OPTIMIZERS].get(name)
        if reset_optimizer or learnt is None or learnt["name"] != optimizer.settings.name:
            logger.info("The optimiser of phase '%s' starts afresh.", name)
        else:
            optimizer.load_state_dict(learnt)


def _own_sums(sums: dict[int, Any], setup: Setup) -> dict[int, Any]:
    """Each position goes to the process that now computes it; one that no longer exists, to rank 0."""
    count = len(setup.config.micro_batch_sizes)
    own = tree.share(count, setup.world.rank, setup.world.size)
    return {n: values for n, values in sums.items() if n in own or (n >= count and setup.world.is_first)}


@torch.no_grad()
def _copy_buffers(task: nn.Module, stored: dict[str, torch.Tensor]) -> None:
    for name, buffer in _unsaved_buffers(task).items():
        if name in stored and stored[name].shape == buffer.shape:
            buffer.copy_(stored[name])
