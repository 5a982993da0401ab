"""A classifier that uses every source of randomness and keeps every kind of state."""

import os
import random

import faults
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import samestep


class Points(torch.utils.data.Dataset):
    def __init__(self, length, dtype, name):
        generator = torch.Generator().manual_seed(length)
        self.inputs = torch.randn(length, 2, 4, 4, generator=generator, dtype=dtype)
        self.labels = (self.inputs.sum((1, 2, 3)) > 0).long()
        self.files = [f"/data/{name}/{index}.bin" for index in range(length)]
        self.name = name.upper()

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        if index in faults.numbers(f"UNREADABLE_{self.name}"):
            raise OSError("truncated file")
        if "READ_LOG" in os.environ and self.name == "TRAIN":
            with open(os.environ["READ_LOG"], "a") as log:  # noqa: PTH123
                log.write(f"{index}\n")
        noise = 0.1 * torch.randn_like(self.inputs[index]) + np.random.normal(0, 0.1) + random.gauss(0, 0.1)
        if index in faults.numbers(f"NAN_{self.name}"):
            noise = noise * float("nan")
        return self.inputs[index] + noise, self.labels[index], index


class Noisy(samestep.Task):
    def __init__(self, width):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(2, width, 3),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Flatten(),
            nn.Dropout(0.3),
            nn.Linear(4 * width, 2),
        ).to(memory_format=torch.channels_last)
        self.history = {"draws": [], "steps": 0}

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, state):
        self.history = state

    def before_step(self):
        self.history = {"draws": [*self.history["draws"][-2:], random.random()], "steps": self.history["steps"] + 1}

    def loss(self, batch):
        faults.happen("loss", self.step)
        inputs, labels, _ = batch
        logits = self.net(inputs * (1 + 0.1 * (np.random.rand() + random.random() + self.history["draws"][0])))
        loss = F.cross_entropy(logits, labels)
        if self.step in faults.numbers("NAN_GRADIENT_STEPS") and os.environ.get("RANK", "0") == os.environ["NAN_RANK"]:
            loss = loss + (logits.sum() * 0).sqrt()
        if self.step in faults.numbers("NAN_LOSS_STEPS"):
            loss = loss * float("nan")
        return {"loss": loss, "accuracy": (logits.argmax(1) == labels).double().mean()}

    def evaluate(self, batch):
        faults.happen("evaluate", self.step)
        inputs, labels, indices = batch
        logits = self.net(inputs + 0.01 * torch.randn_like(inputs))
        loss = F.cross_entropy(logits, labels, reduction="none")
        return {"loss": loss, "accuracy": logits.argmax(1) == labels, "index": indices}


def build(width: int = 6, double: bool = False, val: int = 30, data: str = ""):
    faults.happen("build", 0)
    dtype = torch.float64 if double else torch.float32
    train = Points(int(os.environ.get("TRAIN_LENGTH", 95)), dtype, "train")
    return samestep.Job(Noisy(width).to(dtype), train=train, val=Points(val, dtype, "val"))
