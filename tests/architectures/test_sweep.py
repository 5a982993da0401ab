"""Real architectures in training mode: each equals a plain loop, has the same bits on two processes, and resumes."""

import pytest
import torch
from torch import nn
from torch.utils.data import default_collate

import samestep
from architectures import zoo
from on_several import assert_resumes_to_the_same_bits, begun_on
from samestep.cpu_kernels.memory_format import convolution_weights, would_gain
from samestep.data.order import DataOrder
from samestep.randomness import seed_generators

QUICK = {"llama_dynamic_rope", "mixtral", "conformer", "llama_lora", "resnet", "squeezenet", "retinanet"}
NAMES = [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in zoo.ARCHITECTURES]

begun = begun_on(2, zoo)


def plain_loop(job):
    """Batch norm's statistics are the mean over the micro-batches, which all start from the same ones."""
    task, order = job.task.train(), DataOrder(len(job.train), [4, 4], seed=0)
    optimizer = torch.optim.SGD(task.parameters(), lr=0.01, momentum=0.9)
    statistics = [b for m in task.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm) for b in m.buffers()]
    for step in range(zoo.SETTINGS["steps"]):
        optimizer.zero_grad()
        first, after, total = [buffer.clone() for buffer in statistics], [], 0
        for position in range(2):
            batch = (job.collate or default_collate)([job.train[n] for n in order.micro_batch(step, position)])
            seed_generators(0, step, position, "phase", "main")
            result = task.loss(batch)
            loss, weight = (result["loss"], result["weight"]) if isinstance(result, dict) else (result, 4)
            (loss * weight).backward()
            total += weight
            after.append([buffer.clone() for buffer in statistics])
            for buffer, value in zip(statistics, first, strict=True):
                buffer.copy_(value)
        for buffer, one, two in zip(statistics, *after, strict=True):
            buffer.copy_((one + two) / 2 if buffer.is_floating_point() else one)
        for parameter in task.parameters():
            if parameter.grad is not None:
                parameter.grad /= total
        nn.utils.clip_grad_norm_(task.parameters(), 1.0)
        optimizer.step()


@torch.no_grad()
def distance(one, other):
    return sum((a.double() - b.double()).square().sum() for a, b in zip(one, other, strict=True)) ** 0.5


@pytest.mark.parametrize("name", NAMES)
def test_it_equals_a_plain_loop(name, tmp_path):
    first, plain = zoo.build(name), zoo.build(name)
    plain_loop(plain)
    # Channels-last kernels round otherwise, and a deep random network with ReLUs makes much of that.
    is_deep = would_gain(convolution_weights(first.task))
    for layout, tolerance in ({"as_built": 1e-4, "auto": 2e-2} if is_deep else {"auto": 1e-4}).items():
        samestep.Trainer(ours := zoo.build(name), zoo.SETTINGS | {"memory_format": layout}, tmp_path / layout).fit()
        for kind in (nn.Module.parameters, nn.Module.buffers):
            moved, gap = (distance(kind(plain.task), kind(other.task)) for other in (first, ours))
            assert moved > 0 or kind is nn.Module.buffers
            assert gap <= tolerance * moved, f"{layout}, {kind.__name__}: {gap / moved:.1e} of the distance moved"


@pytest.mark.quick_cases(3)
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", NAMES)
def test_a_run_from_two_processes_resumes_on_one_to_the_same_bits(name, begun, tmp_path):
    assert_resumes_to_the_same_bits(zoo, name, begun, tmp_path)
