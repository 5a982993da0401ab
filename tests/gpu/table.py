"""Times ResNet-50, a GPT-2 of 124M and each recipe on one GPU, beside a plain loop, and writes one table.

All sides train the same task on the same batches, which lie ready in pinned memory, and take turns in one process.
"""

import argparse
import contextlib
import copy
import gc
import itertools
import logging
import os
import statistics
import tempfile
import time
from pathlib import Path

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # PyTorch 2.9 reads it at the first product

import torch
import torchvision
from torch import nn
from torch.nn import functional as F

import samestep
from gpu import null_gpu, presets
from gpu.networks import gpt2
from samestep.data.batches import collate, detached, map_tensors, to_device
from samestep.results import LossResult
from samestep.task import loss_arguments

GPU = torch.device("cuda", 0)
IS_REHEARSAL = null_gpu.IS_ACTIVE
ROUNDS = 1 if IS_REHEARSAL else 5
DEFAULT, TUNED = {"precision": "fp32"}, {"precision": "bf16", "tf32": True, "cudnn_benchmark": True}
# The samples in a step.
RECIPES = {"classification": 128, "segmentation": 4, "climate": 4, "forecasting": 32, "super-resolution": 16}
RECIPES |= {"esrgan": 16, "diffusion": 4, "byol": 64, "audio-quantizer": 64}


class Classify(samestep.Task):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0]).flatten(0, -2), batch[1].flatten())


def resnet_50(_):
    size, side = (2, 32) if IS_REHEARSAL else (256, 224)
    net = torchvision.models.resnet50(width_per_group=4 if IS_REHEARSAL else 64)
    return samestep.Job(Classify(net), [(torch.randn(3, side, side), n) for n in range(size)]), size


def gpt_2(_):
    size, length, net = (2, 8, gpt2(64, 1, 99)) if IS_REHEARSAL else (8, 1024, gpt2())
    return samestep.Job(Classify(net), [tuple(torch.randint(99, (2, length))) for _ in range(size)]), size


def recipe(preset):
    def build(data):
        size = 2 if IS_REHEARSAL else RECIPES[preset]
        return presets.build(preset, data, "shared_batch_norm=null", is_small=IS_REHEARSAL)[0], size

    return build


class Ready:
    """A data set and its collate function, with each size of batch made once."""

    def __init__(self, job):
        self._job, self._batches = job, {}

    def __len__(self):
        return 1 << 20

    def __getitem__(self, index):
        return index

    def collate(self, indices):
        if (size := len(indices)) not in self._batches:
            samples = [self._job.train[n % len(self._job.train)] for n in range(size)]
            self._batches[size] = map_tensors((self._job.collate or collate)(samples), torch.Tensor.pin_memory)
        return self._batches[size]


@contextlib.contextmanager
def plain_flags(is_tuned):
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = is_tuned
    yield
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = False


def plain_steps(task, ready, size, is_tuned):
    task = task.to(GPU).train()
    for layer in task.modules() if is_tuned else ():
        if isinstance(layer, nn.Conv2d):
            layer.to(memory_format=torch.channels_last)
    phases = list(task.phases())
    optimizers = [torch.optim.AdamW(phase.module.parameters(), 1e-5, fused=is_tuned or None) for phase in phases]
    for task.step in itertools.count():
        with plain_flags(is_tuned):
            batch, outputs = to_device(ready.collate(range(size)), GPU), {}
            for phase, optimizer in zip(phases, optimizers, strict=True):
                with torch.autocast("cuda", torch.bfloat16, enabled=is_tuned):
                    result = LossResult(phase.loss(*loss_arguments(phase, batch, outputs)), phase.name)
                outputs |= detached(result.outputs or {})
                optimizer.zero_grad()
                result.loss.backward(inputs=[p for p in phase.module.parameters() if p.requires_grad])
                optimizer.step()
                with torch.no_grad():
                    task.after_update(phase.name, detached(result.sums or {}), detached(result.gather or {}))
        yield


def our_steps(task, ready, size, out, settings):
    config = {"steps": 10**6, "batch_size": size, "workers": 0, "device": "cuda", "optimizer": {"lr": 1e-5}}
    config |= {"log": {"every": 10**6}, "checkpoint": {"every": 10**6}} | settings
    steps = samestep.Trainer(samestep.Job(task, ready, collate=ready.collate), config, out=out).steps()
    try:
        for _ in steps:
            yield
    finally:
        with contextlib.suppress(KeyError):
            steps.throw(KeyError)  # to close it would be to save


def seconds_of(steps, count):
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(count):
        next(steps)
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / count


def measure(job, size, folder, seconds):
    """Each side's time for a step, in each round."""
    ready, whole = Ready(job), {"micro_batch_size": size}
    ours = {"default": DEFAULT, "tuned": TUNED | whole}
    ours |= {f"{name}, bitwise": settings | {"bitwise": True} for name, settings in ours.items()}
    sides = {
        f"plain {name}": plain_steps(copy.deepcopy(job.task), ready, size, name == "tuned")
        for name in ours
        if "," not in name
    }
    sides |= {name: our_steps(copy.deepcopy(job.task), ready, size, folder / name, own) for name, own in ours.items()}
    with contextlib.ExitStack() as stack:
        for steps in sides.values():
            stack.callback(steps.close)
            seconds_of(steps, 1 if IS_REHEARSAL else 3)
        count = 1 if IS_REHEARSAL else max(int(seconds / ROUNDS / sum(seconds_of(s, 1) for s in sides.values())), 2)
        rounds = [{name: seconds_of(steps, count) for name, steps in sides.items()} for _ in range(ROUNDS)]
    return {name: [each[name] for each in rounds] for name in sides}


def row(times):
    def ratio(name, other):
        ratios = [mine / theirs for mine, theirs in zip(times[name], times[other], strict=True)]
        return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"

    cells = []
    for name in ("default", "tuned"):
        plain = f"{statistics.median(times[f'plain {name}']) * 1e3:,.1f}"
        cells += [plain, ratio(name, f"plain {name}"), ratio(f"{name}, bitwise", name)]
    return cells


def main():
    works = {"ResNet-50": resnet_50, "GPT-2": gpt_2} | {preset: recipe(preset) for preset in RECIPES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=", ".join(works))
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-table.md"))
    parser.add_argument("--seconds", type=float, default=200, help="after which no further work is begun")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    where = "the null GPU, so the times mean nothing" if IS_REHEARSAL else torch.cuda.get_device_name()
    head = ["Work", "Plain, ms", "samestep ÷ plain", "`bitwise` ÷ that"]
    head += ["Plain and tuned, ms", "samestep, tuned ÷ that", "`bitwise` ÷ that"]
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    deadline, has_failed = time.monotonic() + arguments.seconds, False
    with tempfile.TemporaryDirectory() as scratch, arguments.out.open("w") as file:

        def write(line):
            for target in (None, file):
                print(line, file=target, flush=True)

        os.environ["XDG_CACHE_HOME"] = scratch
        presets.write_data(data := Path(scratch, "data"), is_small=IS_REHEARSAL)
        write(f"On {where}, with PyTorch {torch.__version__}. Medians of {ROUNDS} round(s), with their ranges.\n")
        write(f"| {' | '.join(head)} |\n|{'---|' * len(head)}")
        for name in arguments.works or works:
            try:
                is_in_time = time.monotonic() < deadline or IS_REHEARSAL
                cells = row(measure(*works[name](data), Path(scratch, name), 6)) if is_in_time else ["out of time"]
            except Exception as error:  # a GPU may be at hand for only a few minutes, so the others go on
                cells, has_failed = [f"failed: {type(error).__name__}: {str(error)[:200]!r}"], True
            write(f"| {' | '.join([name, *cells])} |")
            gc.collect()
            torch.cuda.empty_cache()
    return has_failed


if __name__ == "__main__":
    raise SystemExit(main())
