"""Accelerate, as its quick tour has it."""

from collections.abc import Callable
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch.utils.data import DataLoader

from contenders.works import Work


def train(work: Work, out: Path, tuned: bool, after_step: Callable[[], None]) -> None:
    handlers = [DistributedDataParallelKwargs(gradient_as_bucket_view=True)] if tuned else []
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), kwargs_handlers=handlers)
    loader = DataLoader(work.train, work.batch_size, shuffle=True, drop_last=True, **work.loading(tuned))
    model, optimizer, loader = accelerator.prepare(work.net.to(accelerator.device), work.make_optimizer(tuned), loader)
    val = work.val and accelerator.prepare(DataLoader(work.val, work.batch_size, **work.loading(tuned)))
    for _ in range(work.epochs):
        model.train()
        for inputs, targets in loader:
            optimizer.zero_grad()
            accelerator.backward(work.loss(model(work.prepare(inputs)), targets))
            optimizer.step()
            after_step()
        if val is not None:
            model.eval()
            with torch.no_grad():
                hits = [accelerator.gather_for_metrics(model(work.prepare(x)).argmax(1) == y) for x, y in val]
            accelerator.print(f"accuracy {torch.cat(hits).float().mean():.3f}")
    accelerator.save_state(str(out))
    accelerator.end_training()
