"""`precision: auto` and `micro_batch_size: auto`. What is chosen here is stored as the run's setting."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from samestep.config.schema import LARGEST_DEFAULT_MICRO_BATCH, Config
from samestep.data.batches import detached
from samestep.engine.backend_flags import is_out_of_memory
from samestep.engine.data import open_data
from samestep.engine.run import Run, RunSpec
from samestep.engine.state import TrainState
from samestep.engine.trial import copy_on_same_tensors
from samestep.logs import machine
from samestep.modes import without_gradients
from samestep.parallel.parallelism import FullySharded
from samestep.parallel.world import World
from samestep.task import compute_loss

logger = logging.getLogger(__name__)

# Beside a pass and its gradients: Adam's two moments, the sum over micro-batches, and the exchange's buckets.
_COPIES_OF_WEIGHTS = 4
_SPARE_SHARE = 0.15  # of a GPU's memory, for longer samples and for fragments
_PRECISIONS = ("fp32", "fp16", "bf16")


def with_precision(spec: RunSpec, world: World) -> RunSpec:
    """A collective. Where machines differ, the least able decides."""
    if spec.config.precision != "auto":
        return spec
    own = _fastest_precision(spec.job.task, spec.config, world.device)
    precision = min(world.gather(own), key=_PRECISIONS.index)
    return replace(spec, config=spec.config.model_copy(update={"precision": precision}))


def _fastest_precision(task: nn.Module, config: Config, device: torch.device) -> str:
    weights = [parameter for parameter in task.parameters() if not is_lazy(parameter)]
    if any(weight.dtype == torch.float64 for weight in weights):
        return "fp32"
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        return "bf16" if generation >= 8 else "fp16" if generation == 7 and not config.has_closure else "fp32"
    # Casts cost more than they save in a small network, and depthwise convolutions are slower in bfloat16.
    is_depthwise = any(isinstance(m, nn.Conv2d) and 1 < m.groups == m.in_channels for m in task.modules())
    is_large = sum(weight.numel() for weight in weights) >= 1_000_000
    return "bf16" if machine.has_fast("bf16") and is_large and not is_depthwise else "fp32"


def largest_micro_batch(spec: RunSpec, run: Run, state: TrainState) -> int:
    """A collective. One micro-batch for each process, or else as few as fit in memory."""
    config, world = run.config, run.world
    share = math.ceil(config.batch_size / world.size)
    if isinstance(run.parallelism, FullySharded):  # it cannot be started twice
        return config.micro_batch_sizes[0]
    with run.backend_flags.applied(), state.tuning.applied(), world.watchdog.excusing("trying micro-batch sizes"):
        for size in _halved(share):
            if world.is_cpu and size > LARGEST_DEFAULT_MICRO_BATCH:  # a CPU gains nothing from more
                continue
            tried = config.model_copy(update={"micro_batch_size": size})
            batches = open_data(
                spec, spec.job, tried, {}, {}, min(run.resources["workers"], 1), run.parallelism
            ).batches
            error = None
            try:
                _make_pass(batches.read(0, 0), run, state)
            except Exception as raised:
                error = is_out_of_memory(raised)
            too_large, unknown = world.add_counts([error is True, error is False])
            if unknown:  # the loss may need `before_step`; a real fault shows in the first step
                return min(size, config.micro_batch_sizes[0])
            if not too_large:
                return size
    return 1


def _halved(size: int) -> Iterator[int]:
    while size > 1:
        yield size
        size = math.ceil(size / 2)


def _make_pass(batch: object, run: Run, state: TrainState) -> None:
    """Forward and backward in every phase, beside as much memory as the rest of a step takes."""
    device, task, outputs = run.world.device, copy_on_same_tensors(state.task), dict[str, object]()
    spare = 0
    if device.type == "cuda":
        trained = sum(parameter.nbytes for parameter in task.parameters() if parameter.requires_grad)
        spare = _COPIES_OF_WEIGHTS * trained + int(_SPARE_SHARE * torch.cuda.mem_get_info(device)[1])
    state.buffers.snapshot()
    try:
        reserved = torch.empty(spare, dtype=torch.uint8, device=device)
        for phase, own in zip(task.phases(), state.phases, strict=True):
            run.seed(0, 0, "probe", phase.name)
            with without_gradients(own.other_parameters), torch.enable_grad():
                with run.autocast():
                    result = compute_loss(phase, batch, outputs)
                if result.loss.requires_grad:
                    result.loss.backward()
            outputs |= detached(result.outputs or {})
        del reserved
    finally:
        task.zero_grad()
        state.buffers.restore()
        state.buffers.release()


def announce(asked: Config, chosen: Config) -> None:
    keys = [key for key in ("micro_batch_size", "precision") if getattr(asked, key) == "auto"]
    if keys:
        logger.info(
            "auto has chosen %s. That makes this first start depend on the machine; the choice is stored, and a resume "
            "keeps it. To repeat the run elsewhere, set the same.",
            " ".join(f"{key}={getattr(chosen, key)}" for key in keys),
        )
