"""A DataLoader loop, under DistributedDataParallel if there are several processes."""

import os
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from contenders.works import Work


def train(work: Work, out: Path, tuned: bool, after_step: Callable[[], None]) -> None:
    on_gpu, several = torch.cuda.is_available(), int(os.environ.get("WORLD_SIZE", 1)) > 1
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if on_gpu else torch.device("cpu")
    model = work.net.to(device)
    if on_gpu:
        torch.cuda.set_device(device)
    if several:
        dist.init_process_group("nccl" if on_gpu else "gloo")
        model = DistributedDataParallel(model, gradient_as_bucket_view=tuned)
    optimizer = work.make_optimizer(tuned)
    sampler = DistributedSampler(work.train) if several else None
    loader = DataLoader(work.train, work.batch_size, not several, sampler, drop_last=True, **work.loading(tuned))
    for epoch in range(work.epochs):
        if sampler is not None:
            sampler.set_epoch(epoch)
        model.train()
        for inputs, targets in loader:
            optimizer.zero_grad()
            work.loss(model(work.prepare(inputs.to(device))), targets.to(device)).backward()
            optimizer.step()
            after_step()
        if work.val is not None:
            evaluate(work, device, several, tuned)
    if not several or dist.get_rank() == 0:
        torch.save({"model": work.net.state_dict(), "optimizer": optimizer.state_dict()}, out / "checkpoint.pth")
    if several:
        dist.destroy_process_group()


@torch.no_grad()
def evaluate(work: Work, device: torch.device, several: bool, tuned: bool) -> None:
    sampler = DistributedSampler(work.val, shuffle=False) if several else None
    work.net.eval()
    correct = sum(
        (work.net(work.prepare(inputs.to(device))).argmax(1) == targets.to(device)).sum()
        for inputs, targets in DataLoader(work.val, work.batch_size, sampler=sampler, **work.loading(tuned))
    )
    if several:
        dist.all_reduce(correct)
    print(f"accuracy {int(correct) / len(work.val):.3f}")
