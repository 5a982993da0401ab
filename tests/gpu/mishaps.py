"""What goes wrong only on a GPU. MISHAP chooses one."""

import gc
import os
import signal

import torch
from torch import nn

import samestep

MISHAP = os.environ.get("MISHAP")


class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        if MISHAP == "cycle" and torch.utils.data.get_worker_info():
            gc.collect()  # as Python does by itself, sooner or later
        return torch.full((2,), index / 16)


class Task(samestep.Task):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(2, 2)

    def loss(self, batch):
        if self.step == 1 and os.environ.get("RANK") == "1" and MISHAP == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.step == 1 and os.environ.get("RANK") == "1" and MISHAP == "assert":
            fail_a_device_side_assert(batch)
            (batch + 1).sum().item()  # the user's own line
        if MISHAP == "cycle":
            gc.disable()
            state = {"batch": batch}
            state["self"] = state
        return self.net(batch).square().mean()


def fail_a_device_side_assert(batch):
    if "NULL_GPU_FOLDER" in os.environ:
        from gpu.null_gpu import library

        library.fail_a_device_side_assert()
    else:
        batch[torch.tensor([99], device=batch.device)]


def build():
    return samestep.Job(Task(), Points(), Points())
