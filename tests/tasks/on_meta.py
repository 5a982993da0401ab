"""Tasks that are built on the meta device."""

import atexit
import os
import re
from pathlib import Path

import psutil
import torch
from torch import nn

import samestep


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(width, width), nn.BatchNorm1d(width), nn.Linear(width, width)
        # After Transformers' from_pretrained, linspace may ignore the default device for the rest of the process.
        self.register_buffer("table", torch.linspace(1, 2, width, device=self.up.weight.device), persistent=False)

    def forward(self, x):
        return x + self.down(self.norm(self.up(x * self.table)).tanh())


class Stack(samestep.Task):
    def __init__(self, width, depth):
        super().__init__()
        self.first, self.blocks = nn.Linear(3, width), nn.Sequential(*(Block(width) for _ in range(depth)))
        self.gain = nn.Parameter(torch.tensor(0.5))

    def predict(self, batch):
        return self.blocks(self.first(batch))[:, :3] * self.gain

    def loss(self, batch):
        return (self.predict(batch) - batch).square().mean()


def fill(module):
    if isinstance(module, Block):
        module.table = torch.linspace(1, 2, len(module.table))
    if isinstance(module, Stack):
        module.gain.fill_(0.5)
        for block in module.blocks:
            block.down.weight.mul_(0.1)


def points(length):
    return list(torch.randn(length, 3, generator=torch.Generator().manual_seed(length)))


def build(width: int = 725, depth: int = 2, frozen: int = 0):
    with torch.device("meta"):
        task = Stack(width, depth)
    task.first.requires_grad_(not frozen), task.blocks[:frozen].requires_grad_(False)
    return samestep.Job(task, points(24), points(8), fill=fill)


def measured(width: int, depth: int):
    """At its exit, a rank notes how far its peak memory lies above that before the job was built."""
    import torch.distributed.fsdp  # noqa: F401 (it takes memory whatever the model)

    before, job = psutil.Process().memory_info().rss, build(width, depth, frozen=depth - 1)
    exit_now = os._exit

    def note(*_):
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
        Path(f"memory-{os.environ['RANK']}").write_text(str(peak - before))

    atexit.register(note)
    os._exit = lambda status: (note(), exit_now(status))
    return job


class Language(samestep.Task):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def loss(self, batch):
        return self.net(batch, labels=batch, use_cache=False).loss

    def evaluate(self, batch):
        return {"logits": samestep.Collect(self.net(batch, use_cache=False).logits)}

    def summarize(self, totals):
        torch.save(totals["logits"], f"logits-{self.step}-{os.environ.get('RANK', 0)}.pt")
        return {"loss": 0.0}


TOKENS = torch.randint(500, (8, 6), generator=torch.Generator().manual_seed(0))


def llama(folder: str):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        net = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    return samestep.Job(Language(net), list(TOKENS), list(TOKENS))
