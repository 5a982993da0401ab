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


def merge(parts: Iterable[Part[T]], leaves: int, join: Callable[[T, T], T]) -> list[Part[T]]:
    """Join the parts of neighbouring processes, given in order, as far as the tree allows."""
    tree = TreeSum(leaves, join)
    for start, stop, value in parts:
        tree.add(start, value, stop)
    return tree.parts


def spans(own: range, leaves: int) -> list[tuple[int, int]]:
    """The parts that a process is left with once it has added its own leaves."""
    tree: TreeSum[None] = TreeSum(leaves, lambda left, right: None)
    for leaf in own:
        tree.add(leaf, None)
    return [(part.start, part.stop) for part in tree.parts]


class JoinOrder:
    """How the parts of all processes, numbered in order, are joined into the first of them.

    Each round joins all the siblings of one depth, so there are only logarithmically many.
    """

    def __init__(self, leaves: int, processes: int) -> None:
        owned = [spans(share(leaves, rank, processes), leaves) for rank in range(processes)]
        self.parts_from = [len(own) for own in owned]
        joins: dict[int, list[tuple[int, int]]] = {}

        def join(left: tuple[int, int], right: tuple[int, int]) -> tuple[int, int]:
            height = max(left[1], right[1]) + 1
            joins.setdefault(height, []).append((left[0], right[0]))
            return left[0], height

        parts = (span for own in owned for span in own)
        merge((Part(*span, (number, 0)) for number, span in enumerate(parts)), leaves, join)
        self.rounds = [
            (_as_index([left for left, _ in pairs]), _as_index([right for _, right in pairs]))
            for _, pairs in sorted(joins.items())
        ]


def _as_index(numbers: list[int]) -> slice | list[int]:
    """A slice where there is one, as that needs no copy."""
    evenly = range(numbers[0], numbers[-1] + 1, numbers[1] - numbers[0] if numbers[1:] else 1)
    return slice(evenly.start, evenly.stop, evenly.step) if list(evenly) == numbers else numbers
