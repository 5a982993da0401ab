"""The fixed tree along which results are added, and how its leaves are shared among processes.

A node spans the leaves `[start, stop)` and splits in the middle, rounded up. Its shape depends on the number of
leaves alone, so a sum taken along it has the same bits whichever process computes which part.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")
Span = tuple[int, int]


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


class Shares(NamedTuple):
    """Who computes which leaf: each process a stretch of neighbours, or all processes one leaf `in_turn`."""

    leaves: int
    processes: int
    in_turn: bool = False

    def of(self, rank: int) -> range:
        return range(rank, self.leaves, self.processes) if self.in_turn else share(self.leaves, rank, self.processes)


class TreeSum(Generic[T]):
    """Takes nodes from left to right and joins siblings at once, so it holds a logarithmic number of parts."""

    def __init__(self, leaves: int, join: Callable[[T, T], T]) -> None:
        self._leaves = leaves
        self._join = join
        self.parts: list[Part[T]] = []

    def add(self, start: int, value: T, stop: int | None = None) -> None:
        stop = start + 1 if stop is None else stop
        while self.parts and self.parts[-1].stop == start and self._is_node(self.parts[-1].start, stop):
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


def spans(own: range, leaves: int) -> list[Span]:
    """The parts that a process is left with once it has added its own leaves."""
    tree: TreeSum[None] = TreeSum(leaves, lambda left, right: None)
    for leaf in own:
        tree.add(leaf, None)
    return [(part.start, part.stop) for part in tree.parts]


class JoinOrder:
    """How a table's rows, each of which holds one node, are joined as far as the tree allows.

    Each round joins all the siblings of one depth, so there are only logarithmically many.
    """

    def __init__(self, leaves: int, rows: Sequence[Span | None]) -> None:
        """A row whose span is None holds nothing."""
        joins: dict[int, list[tuple[int, int]]] = {}

        def join(left: tuple[int, int], right: tuple[int, int]) -> tuple[int, int]:
            height = max(left[1], right[1]) + 1
            joins.setdefault(height, []).append((left[0], right[0]))
            return left[0], height

        parts = merge(sorted(Part(*span, (row, 0)) for row, span in enumerate(rows) if span), leaves, join)
        self.rounds = [
            (_as_index([left for left, _ in pairs]), _as_index([right for _, right in pairs]))
            for _, pairs in sorted(joins.items())
        ]
        self.spans_left = [(part.start, part.stop) for part in parts]
        self.rows_left = _as_index([part.value[0] for part in parts])


def _as_index(numbers: list[int]) -> slice | list[int]:
    """A slice where there is one, as that needs no copy."""
    evenly = range(numbers[0], numbers[-1] + 1, max(numbers[1] - numbers[0], 1) if numbers[1:] else 1)
    return slice(evenly.start, evenly.stop, evenly.step) if list(evenly) == numbers else numbers
