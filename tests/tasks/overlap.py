"""A network whose gradients fill several buckets, with what can go wrong when they are sent early."""

import os
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import samestep
from samestep.parallel import exchange

exchange.BUCKET_BYTES = 500
send_early, sent = exchange.Exchange.send_early, []


def counting(self, own):
    sent.append(1)
    Path(f"sent-early-{os.environ['RANK']}").write_text(str(len(sent)))
    send_early(self, own)


exchange.Exchange.send_early = counting


@samestep.cached
def decode(index):
    if "DECODE_LOG" in os.environ:
        with Path(os.environ["DECODE_LOG"]).open("a") as log:
            log.write(f"{index}\n")
    return np.random.default_rng(index).normal(size=8)


class Decoded(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        sample = decode(index)
        sample += np.random.normal(0, 0.1)
        return sample


def fail(gradient):
    raise ValueError("broken backward")


class Layers(samestep.Task):
    def __init__(self, twist):
        super().__init__()
        self.layers, self.twist = nn.ModuleList(nn.Linear(8, 8) for _ in range(5)), twist
        self.shifts = nn.ParameterList(torch.zeros(16) for _ in range(8 if twist == "views" else 0))

    def loss(self, batch):
        x = self.layers[0](batch).tanh()
        if (str(self.step), "1") == (os.environ.get("FAIL_IN_BACKWARD"), os.environ.get("RANK")):
            x.register_hook(fail)
        for number in (1, 2, 3, 4, 4):
            if self.twist == "views":  # these two gradients and that of x are one piece of memory
                x = x + self.shifts[2 * number - 2].view(2, 8) + self.shifts[2 * number - 1].view(2, 8)
            if self.twist == "reentrant":
                x = checkpoint(self.layers[number], x, use_reentrant=True).tanh()
            elif self.twist != "unused" or number != 2 or batch[0, 0] > 0.5:
                x = self.layers[number](x).tanh()
        is_weighted = self.twist in ("weighted", "views") and batch[0, 3] > -1
        weight = {"weight": (batch[:, :2] > 0.5).sum()} if is_weighted else {}
        return {"loss": (x - batch).square().mean(), **weight}


def build(twist: str = "none"):
    return samestep.Job(Layers(twist).double(), Decoded())
