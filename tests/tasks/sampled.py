"""Jobs whose weights show which samples they were trained on, and in which micro-batch: one for each kind of data."""

import itertools
import os
import random

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

import samestep

SETTINGS = {
    "steps": 14,
    "batch_size": 10,
    "micro_batch_size": 3,
    "bitwise": True,
    "workers": 0,
    "threads": 1,
    "device": "cpu",
    "optimizer": {"name": "sgd", "lr": 0.05},
    "eval": {"every": 7, "batch_size": 4},
    "log": {"every": 2},
}


class Task(samestep.Task):
    """A sample is its number and some noise."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(3, dtype=torch.float64))
        self.seen = []

    def loss(self, batch):
        numbers, noise = batch.double().reshape(-1, 2).unbind(1)
        if self.training:
            self.seen.append((self.step, numbers.long().tolist()))
        features = torch.stack([numbers.sin(), numbers.cumsum(0).cos(), noise], 1)
        return (features @ self.weight - (numbers * 0.7).sin()).square().mean()

    def evaluate(self, batch):
        numbers = batch.reshape(-1, 2)[:, 0]
        return {"loss": self.loss(batch), "count": samestep.Sum(len(numbers)), "total": samestep.Sum(numbers.sum())}

    def steps(self):
        """Each step's samples."""
        steps = {}
        for step, numbers in self.seen:
            steps.setdefault(step, []).extend(numbers)
        return list(steps.values())

    def samples(self):
        return [number for _, numbers in self.seen for number in numbers]


def noisy(number):
    return torch.tensor([number, random.random() + torch.rand(()).item()], dtype=torch.float64)


class Numbers:
    def __init__(self, length, first=0):
        self.numbers = range(first, first + length)

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        return noisy(self.numbers[index])


class Stepped(Numbers):
    def __getitem__(self, index):
        return torch.tensor([index, samestep.current_step()])


class Plain:
    """Knows nothing of PyTorch."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return map(noisy, range(self.length))


class Sized(Plain):
    def __len__(self):
        return self.length


class Shifted(Plain):
    def __iter__(self):
        return map(noisy, itertools.count(self.length))


class Failing(Plain):
    def __iter__(self):
        yield from super().__iter__()
        raise OSError("the connection was reset")


class ByWorker(IterableDataset):
    """Splits itself as the manuals show, into parts of very different lengths."""

    def __init__(self, length):
        self.length = length

    def own(self):
        worker = get_worker_info()
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        part, parts = rank * worker.num_workers + worker.id, ranks * worker.num_workers
        return range(self.length * part**2 // parts**2, self.length * (part + 1) ** 2 // parts**2)

    def __iter__(self):
        return map(noisy, self.own())


class Stateful(ByWorker):
    done, reads = 0, []

    def __iter__(self):
        for number in self.own()[self.done :]:
            self.done += 1
            self.reads.append(number)
            yield noisy(number)

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def mixture():
    return samestep.Mixture({"many": Numbers(70), "few": Numbers(9, 100)}, weights={"many": 0.7, "few": 0.3})


CASES = {
    "blocks": lambda: ({"train": Numbers(95)}, {"shuffle": {"block": 5, "window": 2}}),
    "in_order": lambda: ({"train": Stepped(95)}, {"shuffle": False, "optimizer": {"name": "sgd", "lr": 0.002}}),
    "weights": lambda: ({"train": Numbers(95), "sample_weights": torch.arange(95) % 3}, {}),
    "sorted": lambda: ({"train": Numbers(95), "sort_key": lambda index: index % 7}, {"sort_window": 4}),
    "warmup": lambda: ({"train": Numbers(55)}, {"batch_warmup": {"start": 2, "over": 9}}),
    "mixture": lambda: ({"train": mixture(), "val": mixture()}, {}),
    "plain_stream": lambda: ({"train": Plain(75), "val": Plain(37)}, {}),
    "sized_stream": lambda: ({"train": Sized(55)}, {"batch_warmup": {"start": 3, "over": 5}}),
    "split_stream": lambda: ({"train": ByWorker(95), "val": ByWorker(37)}, {}),
    "stateful_stream": lambda: ({"train": Stateful(200)}, {"lanes": 2}),
}
FAULTY = {
    "by_rank": lambda: ({"train": Shifted(int(os.environ["RANK"]))}, {}),
    "failing": lambda: ({"train": Failing(70)}, {}),
}


def build(name, folder):
    job, settings = (CASES | FAULTY)[name]()
    return samestep.Job(Task(), **{"val": Numbers(11), **job}), SETTINGS | settings


def fit(out, train, stop_at=None, job=None, accept_changes=False, **settings):
    """In this process. Returns the task."""
    settings = SETTINGS | {"steps": None} | settings
    job = samestep.Job(Task(), train, **job or {})
    samestep.Trainer(job, settings, out, accept_changes=accept_changes).fit(stop_at=stop_at)
    return job.task
