"""Getting a task ready for its first step."""

import contextlib
from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from samestep.data.batches import detached, to_device
from samestep.data.reading import Request
from samestep.engine.buffers import Buffers
from samestep.engine.setup import Setup
from samestep.errors import InputError, abridge
from samestep.task import Phase

_MOST_PROBES = 64


def move_to_device(task: nn.Module, device: torch.device) -> None:
    task.to(device)
    for module in task.modules():
        for name, buffer in module._buffers.items():
            # An expanded tensor cannot be written to.
            if buffer is not None and not is_lazy(buffer) and buffer.layout == torch.strided and 0 in buffer.stride():
                module._buffers[name] = buffer.contiguous()


def check_layers(setup: Setup) -> None:
    """Two things that would go wrong in silence."""
    for name, module in setup.task.named_modules() if len(setup.config.micro_batch_sizes) > 1 else ():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise InputError(
                f"'{name}' has max_norm, which rewrites the rows that a process happens to look up, so processes "
                "would drift apart. Leave it out, and call weight.data.renorm_(2, 0, limit) in before_step."
            )
    narrow = [name for name, p in setup.task.named_parameters() if p.requires_grad and p.dtype.itemsize < 4]
    if narrow and setup.config.ema is not None and setup.config.ema.decay > 0.99:
        raise InputError(
            f"ema: steps this small are lost in the rounding of 16-bit weights ({abridge(narrow, 2)}). "
            "Keep the weights in float32, and set precision=bf16."
        )


def weights_of(task: nn.Module) -> list[Tensor]:
    return [tensor for tensor in chain(task.parameters(), task.buffers()) if tensor.layout == torch.strided]


def start_training_mode(task: nn.Module) -> None:
    """Pretrained models often arrive in evaluation mode. A wholly frozen module is meant to stay as it is."""
    kept = {}
    for module in task.modules():
        if module is not task and module not in kept:
            trainable = [parameter.requires_grad for parameter in module.parameters()]
            if trainable and not any(trainable):
                kept.update({inner: inner.training for inner in module.modules()})
    task.train()
    for module, training in kept.items():
        module.training = training


@contextlib.contextmanager
def evaluation_mode(task: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in task.modules()]
    task.eval()
    try:
        yield
    finally:
        task.train(modes[0][1])  # for modules that do something when their mode changes
        for module, training in modes:
            module.training = training


@contextlib.contextmanager
def without_gradients(parameters: list[nn.Parameter]) -> Iterator[None]:
    """Gradients pass through these, but none are computed for them."""
    held = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in held:
        parameter.requires_grad = False
    try:
        yield
    finally:
        for parameter in held:
            parameter.requires_grad = True


def _lazy_names(task: nn.Module) -> list[str]:
    return [name for name, tensor in chain(task.named_parameters(), task.named_buffers()) if is_lazy(tensor)]


def has_lazy_weights(task: nn.Module) -> bool:
    return bool(_lazy_names(task))


def _probe(setup: Setup, phases: list[Phase], step: int, position: int) -> None:
    """Run one micro-batch forward, the same on every process."""
    assert setup.order is not None
    request = Request((step, position, "load"), setup.order.micro_batch(step, position))
    batch = to_device(setup.reader(setup.job.train, "training", training=True).read(request).batch, setup.world.device)
    outputs: dict[str, object] = {}
    made = [parameter for parameter in setup.task.parameters() if not is_lazy(parameter)]
    for phase in phases:
        setup.seed(step, position, "probe", phase.name)
        with setup.autocast(), torch.enable_grad(), without_gradients(made):
            outputs.update(detached(phase._run(batch, outputs).outputs or {}))


def materialize_lazy_weights(setup: Setup, phases: list[Phase]) -> None:
    """Lazy layers take their shapes from the first micro-batches that use them."""
    task, per_step = setup.task, len(setup.config.micro_batch_sizes)
    with evaluation_mode(task):
        for number in range(_MOST_PROBES if setup.order else 0):
            if not has_lazy_weights(task):
                return
            _probe(setup, phases, *divmod(number, per_step))
    if names := _lazy_names(task):
        raise InputError(
            f"These lazy weights got no shape from the first {_MOST_PROBES} micro-batches: {abridge(names)}. "
            "Call their layers once in the recipe, or give them their sizes."
        )


def check_single_sample_micro_batch(setup: Setup, phases: list[Phase], step: int) -> None:
    """Batch norm takes one sample if it has several positions, as an image has. Only trying tells."""
    sizes = setup.config.micro_batch_sizes
    if sizes[-1] > 1 or not any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in setup.task.modules()):
        return
    buffers = Buffers(setup.task)
    buffers.remember()
    try:
        _probe(setup, phases, step, len(sizes) - 1)
    except Exception as error:
        if "more than 1 value per channel" not in str(error):
            return  # the loss may need `before_step`; a real fault shows in the first step
        raise InputError(
            f"batch_size {setup.config.batch_size} with micro_batch_size {setup.config.micro_batch_size} gives a "
            "micro-batch of one sample, and the task's batch norm needs more than one value for each channel.\n"
            "Choose sizes that leave at least two samples in every micro-batch."
        ) from None
    finally:
        buffers.restore()
