"""samestep, as a user's own task with the default settings."""

import os
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

import samestep
from contenders import works


class Supervised(samestep.Task):
    def __init__(self, work: works.Work) -> None:
        super().__init__()
        self.net, self.criterion = work.net, work.loss

    def loss(self, batch: list[Tensor]) -> Tensor:
        return self.criterion(self.net(batch[0]), batch[1])


def train(work: works.Work, out: Path, tuned: bool, after_step: Callable[[], None], **settings: object) -> None:
    sizes = {"batch_size": work.batch_size * int(os.environ.get("WORLD_SIZE", 1)), "micro_batch_size": work.batch_size}
    config = {"epochs": work.epochs, "optimizer": work.optimizer, **sizes, **settings}
    for _ in samestep.Trainer(samestep.Job(Supervised(work), work.train), config, out).steps():
        after_step()


def build(name: str) -> samestep.Job:
    """For the command."""
    work = works.make(name)
    return samestep.Job(Supervised(work), work.train)
