"""What `bitwise` takes on trust from NCCL and cuDNN. On the null GPU these only rehearse."""

import pytest
import torch
from torch import nn

import samestep
from gpu import null_gpu
from harness import assert_same_bits

pytestmark = pytest.mark.gpu


class Tiny(samestep.Task):
    """Its gradients are denormal numbers and -0.0, and each weight keeps the sum that it was given."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1 << 16))

    def loss(self, batch):
        return (self.weight * torch.tensor([1e-41, -0.0], device=batch.device).repeat(1 << 15)).sum()

    def after_update(self, phase, sums, gather):
        self.weight.copy_(self.weight.grad)


def tiny():
    return samestep.Job(Tiny(), list(torch.zeros(4, 1)))


@pytest.mark.skipif(torch.cuda.device_count() < 3, reason="needs 3 CUDA devices")
def test_an_all_reduce_with_an_idle_rank_keeps_denormals_and_the_sign_of_zero(new_run):
    config = {"recipe": f"{__file__}:tiny", "steps": 1, "batch_size": 2, "micro_batch_size": 1, "bitwise": True}
    run = new_run(config, device="cuda", workers=0).train(nproc=3 if null_gpu.IS_ACTIVE else torch.cuda.device_count())
    denormal, zero = run.weights()["weight"].view(-1, 2).T
    assert (denormal > 0).all() and zero.signbit().all()


class Convolutions(samestep.Task):
    def __init__(self, width):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(*(nn.Conv2d(width, width, size, padding="same") for size in (3, 5, 3)))

    def loss(self, batch):
        return self.net(batch).square().mean()


def test_cudnn_keeps_its_bits_when_memory_is_short(new_run):
    """In processes of their own, because cuDNN's choice is kept for as long as one lives."""
    config = {"recipe": f"{__file__}:convolutions", "steps": 2, "batch_size": 32, "bitwise": True, "workers": 0}
    roomy = new_run(config, "roomy", device="cuda").train()
    used = roomy.events("speed")[-1]["peak_device_memory_mb"]
    short = new_run(config, "short", device="cuda", options={"most_mb": 0.9 * used})
    command = short.start()
    if command.status == 0:
        assert_same_bits(short, roomy)
    else:  # to refuse is right too
        command.expect(1, "Out of memory", "micro_batch_size")


def convolutions(most_mb: float = 0):
    width, side = (4, 8) if null_gpu.IS_ACTIVE else (128, 64)
    if most_mb and not null_gpu.IS_ACTIVE:  # it has no limit on memory
        torch.cuda.set_per_process_memory_fraction(most_mb * 1e6 / torch.cuda.mem_get_info()[1])
    images = torch.randn(32, width, side, side, generator=torch.Generator().manual_seed(0))
    return samestep.Job(Convolutions(width), list(images))
