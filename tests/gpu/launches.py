"""Counts the launches of one step, as rank 0 of many, beside DDP's. Run it on the null GPU with --no-values."""

import contextlib
import json
import logging
import sys
import tempfile
import warnings
from unittest import mock

import torch
import torch.distributed as dist
import torchvision
from torch import nn
from torch.nn import functional as F
from torch.testing._internal.distributed.fake_pg import FakeStore

import samestep
from gpu.networks import gpt2
from gpu.null_gpu.counting import counting
from samestep.parallel.world import World
from samestep.processes import RankInfo

GPU = torch.device("cuda", 0)


def build(kind, samples):
    """A network, its inputs and its labels."""
    with GPU:
        if kind == "resnet":
            images = torch.empty(samples, 3, 224, 224, memory_format=torch.channels_last)
            network = torchvision.models.resnet50().to(memory_format=torch.channels_last)
            return network, images, torch.zeros(samples, dtype=torch.long)
        tokens = torch.zeros(samples, 128, dtype=torch.long)
        return gpt2(), tokens, tokens.flatten()


class Counted(samestep.Task):
    def __init__(self, kind, samples, is_weighted):
        super().__init__()
        self.net, self.inputs, self.labels = build(kind, samples)
        self.is_weighted = is_weighted

    def loss(self, batch):
        loss = F.cross_entropy(self.net(self.inputs).flatten(0, -2), self.labels)
        return {"loss": loss, "weight": self.labels.count_nonzero()} if self.is_weighted else loss


@contextlib.contextmanager
def among(ranks):
    """The fake backend's own gathers copy once for each rank, where NCCL launches one kernel."""
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    done = mock.Mock()
    with contextlib.ExitStack() as stack:
        for name in ("all_gather_single", "all_gather_into_tensor", "all_to_all_single"):
            stack.enter_context(mock.patch.object(dist, name, lambda *_, **__: done, create=True))
        stack.enter_context(mock.patch("samestep.parallel.world._ALL_GATHER", lambda *_, **__: done))
        yield
    dist.destroy_process_group()


def of_a_warm_step(step):
    step(), step()
    with counting() as counts:
        step()
    return counts


def ddp(kind, passes, samples, *, syncs_batch_norm=False):
    def skip_all_reduce(_, bucket):  # the fake backend's futures hold nothing
        (future := torch.futures.Future()).set_result(bucket.buffer().div_(8))
        return future

    def step():
        for number in range(passes):
            network.require_backward_grad_sync = number == passes - 1
            with torch.autocast("cuda", torch.bfloat16):
                loss = F.cross_entropy(network(inputs).flatten(0, -2), labels)
            (loss / passes).backward()
        optimizer.step()
        optimizer.zero_grad()

    # SyncBatchNorm reads the ranks' counts to drop empty ones, which needs values, unless a graph is being captured.
    with among(8), mock.patch("torch.cuda.is_current_stream_capturing", lambda: syncs_batch_norm):
        network, inputs, labels = build(kind, samples)
        network = nn.SyncBatchNorm.convert_sync_batchnorm(network) if syncs_batch_norm else network
        options = {"init_sync": False, "gradient_as_bucket_view": True, "broadcast_buffers": False}
        network = nn.parallel.DistributedDataParallel(network, **options)
        network.register_comm_hook(None, skip_all_reduce)
        if kind == "resnet":
            optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9, fused=True)
        else:
            optimizer = torch.optim.AdamW(network.parameters(), fused=True)
        return of_a_warm_step(step).launches


def ours(kind, passes, samples, *, ranks=8, is_weighted=False, **settings):
    batch_size = ranks * passes * samples
    optimizer = {"name": "sgd", "lr": 0.1, "momentum": 0.9} if kind == "resnet" else "adamw"
    config = {"batch_size": batch_size, "micro_batch_size": samples, "steps": 99, "precision": "bf16", "workers": 0}
    config |= {"optimizer": optimizer, "log": {"every": 99}, "memory_format": "as_built"} | settings
    with among(ranks), tempfile.TemporaryDirectory() as out, contextlib.ExitStack() as stack:
        world = World(RankInfo(0, ranks, 0, 8), GPU)
        world.fold, world.gather, world.add_counts = lambda value, _: value, lambda value: [value] * ranks, list
        stack.enter_context(mock.patch("samestep.engine.trainer._find_own_place", lambda: world.rank_info))
        stack.enter_context(mock.patch("samestep.engine.trainer.connect", lambda *_: world))
        stack.enter_context(mock.patch("samestep.engine.start.non_finite_parameters", lambda _: set()))
        job = samestep.Job(Counted(kind, samples, is_weighted), range(batch_size), collate=len)
        steps = samestep.Trainer(job, config, out=out).steps()
        counts = of_a_warm_step(lambda: next(steps))
        assert counts.host_waits == 0
        with contextlib.suppress(KeyError):
            steps.throw(KeyError)  # there are no values to save
        return counts.launches


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    logging.disable(logging.WARNING)
    torch.cuda.set_device(GPU)
    plain = ours("resnet", 1, 256)
    pairs = {
        "ResNet-50": (plain, ddp("resnet", 1, 256)),
        "a tensor weight": (ours("resnet", 1, 256, is_weighted=True), plain),
        "GPT-2, by tokens": (ours("gpt", 4, 16, is_weighted=True), ddp("gpt", 4, 16)),
        "shared batch norm": (
            ours("resnet", 1, 32, shared_batch_norm=True),
            ddp("resnet", 1, 32, syncs_batch_norm=True),
        ),
        "bitwise": (ours("resnet", 1, 32, ranks=1024, bitwise=True), ours("resnet", 1, 32, ranks=1024)),
    }
    json.dump(pairs, sys.stdout)
