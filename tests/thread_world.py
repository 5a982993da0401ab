"""Several ranks as threads of the test's own process, for parts of the engine that make collectives.

Only the transport is played. The random generators are shared, so a rank must not draw from them.
"""

import copy
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from samestep.parallel.world import World
from samestep.processes import RankInfo

CPU = torch.device("cpu")


def one_process(rank=0, size=1):
    """With a `size`, for parts that ask for their place but make no collective."""
    return World(RankInfo(rank, size, rank, size), CPU)


class ThreadWorld(World):
    def __init__(self, rank_info, values, barrier):
        super().__init__(rank_info, CPU)
        self._values, self._barrier = values, barrier

    def gather(self, value):
        self._values[self.rank] = value
        self._barrier.wait()
        values = copy.deepcopy(self._values)
        self._barrier.wait()
        return values

    def fold(self, value, join):
        return functools.reduce(join, self.gather(value))

    def broadcast(self, value, source=0):
        return self.gather(value)[source]

    def add_counts_later(self, counts):
        totals = [sum(column) for column in zip(*self.gather(list(counts)), strict=True)]
        return lambda: totals

    def all_reduce(self, tensor, group=None):
        tensor.copy_(self.fold(tensor, torch.add))

    def all_reduce_later(self, tensor):
        self.all_reduce(tensor)
        return lambda: None

    def all_to_all_later(self, incoming, outgoing, rows_from):
        torch.cat([rows.tensor_split(self.size)[self.rank] for rows in self.gather(outgoing)], out=incoming)
        return lambda: None

    def subgroup(self, size):
        return None

    def all_gather_later(self, rows, own_row):
        self.all_gather(rows, own_row)
        return lambda: None

    def all_gather(self, rows, own_row):
        rows.copy_(torch.stack(self.gather(own_row)).view_as(rows))


def on_ranks(size, function, hosts=1):
    """What `function(world)` returns on each rank. An error on one ends the others, and is raised."""
    values, barrier, local_size = [None] * size, threading.Barrier(size, timeout=60), size // hosts

    def run(rank):
        try:
            return function(ThreadWorld(RankInfo(rank, size, rank % local_size, local_size), values, barrier))
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        ranks = [pool.submit(run, rank) for rank in range(size)]
    ranks.sort(key=lambda rank: isinstance(rank.exception(), threading.BrokenBarrierError))
    return [rank.result() for rank in ranks]
