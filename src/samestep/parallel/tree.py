"""The fixed tree along which results are added, and how its leaves are shared among processes.

A node spans the leaves `[start, stop)` and splits in the middle, rounded up. Its shape depends on the number of
leaves alone, so a sum taken along it has the same bits whichever process computes which part.
"""

from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Part(NamedTuple, Generic[T]):
    start: int
    stop: int
    value: T


def share(leaves: int, rank: int, processes: int) -> range:
    """The leaves of one process. With two processes, each gets one half of the tree."""
    working = min(processes, leaves)
    if rank >= working:
        return range(leaves, leaves)
    return range(-(-rank * leaves // working), -(-(rank + 1) * leaves // working))


class TreeSum(Generic[T]):
    """Takes neighbouring nodes in order and joins siblings at once, so it holds a logarithmic number of parts."""

    def __init__(self, leaves: int, join: Callable[[T, T], T]) -> None:
        self._leaves = leaves
        self._join = join
        self.parts: list[Part[T]] = []

    def add(self, start: int, value: T, stop: int | None = None) -> None:
        stop = start + 1 if stop is None else stop
        while self.parts and self._is_node(self.parts[-1].start, stop):
            left = self.parts.pop()
            start, value = left.start, self._join(left.value, value)
        self.parts.append(Part(start, stop, value))

    def _is_node(self, start: int, stop: int) -> bool:
        low, high = 0, self._leaves
        while (low, high) != (start, stop):
            middle = (low + high + 1) // 2
            if start < middle < stop:
                return False
            low, high = (low, middle) if stop <= middle else (middle, high)
        return True


def finish(parts: Iterable[Part[T]], leaves: int, join: Callable[[T, T], T]) -> T:
    """Join the parts of all processes, given in order."""
    tree = TreeSum(leaves, join)
    for start, stop, value in parts:
        tree.add(start, value, stop)
    (root,) = tree.parts
    return root.value


def spans(own: range, leaves: int) -> list[tuple[int, int]]:
    """The parts that a process is left with once it has added its own leaves."""
    tree: TreeSum[None] = TreeSum(leaves, lambda left, right: None)
    for leaf in own:
        tree.add(leaf, None)
    return [(part.start, part.stop) for part in tree.parts]
