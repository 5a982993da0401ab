"""Trains a run again and again, each time breaking it at the next of its file operations, and resumes each.

Usage: breaking_disk.py kill|full. Every case is a forked process, so a kill is a real SIGKILL.
"""

import errno
import os
import random
import signal
import sys
import threading
from pathlib import Path

import torch
from torch import nn

import samestep

OPERATIONS = ("open", "write", "fsync", "replace", "mkdir", "unlink", "rmdir", "ftruncate")
CONFIG = {
    "steps": 3,
    "batch_size": 4,
    "workers": 0,
    "device": "cpu",
    "checkpoint": {"every": 1, "keep": 1},
    "log": {"every": 2},
    "eval": {"every": 2},
}


class Tiny(samestep.Task):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Dropout(), nn.Linear(2, 1))

    def loss(self, batch):
        for thread in threading.enumerate():  # so that the operations come in one order
            if thread.name == "samestep-save":
                thread.join()
        return self.net(batch).square().mean()


def break_at(target, how):
    count = 0

    def wrap(name, original):
        def broken(*arguments, **keywords):
            nonlocal count
            number = count = count + 1  # the saving thread may count on during the write below
            creates = name in ("write", "fsync", "mkdir") or (name == "open" and arguments[1] & os.O_CREAT)
            if number == target and name == "write":
                original(arguments[0], arguments[1][: random.Random(target).randrange(len(arguments[1]))])
            if number == target and how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if how == "full" and (number == target or (number > target and creates)):
                raise OSError(errno.ENOSPC, "No space left on device")
            return original(*arguments, **keywords)

        return broken

    for name in OPERATIONS:
        setattr(os, name, wrap(name, getattr(os, name)))
    return lambda: count >= target


def train(folder):
    torch.manual_seed(0)
    data = list(torch.randn(9, 2))
    samestep.Trainer(samestep.Job(Tiny(), data, data), CONFIG, out=folder).fit()


def train_until_broken(folder, target, how):
    """Returns whether there was an operation left to break."""
    if (child := os.fork()) == 0:
        was_broken = break_at(target, how)
        try:
            train(folder)
        except (samestep.RunError, samestep.InputError) as error:
            os._exit(1 if "No space left" in str(error) else 3)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(3)
        os._exit(4 if was_broken() else 0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    # Making a folder that is there already is the one operation whose failure may pass.
    assert status in (0, 4, -signal.SIGKILL if how == "kill" else 1), f"operation {target}: status {status}"
    if status == 4:
        print(f"passed over at operation {target}", flush=True)
    return status != 0


def contents(folder):
    return {name: (folder / name).read_bytes() for name in ("model.safetensors", "best.safetensors", "metrics.jsonl")}


def last_event(folder, kind):
    from samestep.fileio.json_lines import read_records

    return [{"step": 0}, *(event for event in read_records(folder / "events.jsonl") if event["event"] == kind)][-1]


if __name__ == "__main__":
    train(Path("unbroken"))
    target = 1
    while train_until_broken(folder := Path(f"case-{target}"), target, sys.argv[1]):
        saved = last_event(folder, "save")["step"]
        train(folder)
        assert contents(folder) == contents(Path("unbroken")), f"operation {target}"
        assert saved in (3, last_event(folder, "start")["step"], last_event(folder, "start")["step"] - 1), (
            f"operation {target}"
        )
        assert [path.name for path in (folder / "checkpoints").iterdir()] == ["step-00000003"], f"operation {target}"
        target += 1
    print(f"broke {target - 1} operations")
