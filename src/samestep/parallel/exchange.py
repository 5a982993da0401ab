"""Adding lists of tensors over micro-batches and over processes, in a few large collectives."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from samestep.parallel import tree
from samestep.parallel.world import World
from samestep.strides import dense_strides

# A missing tensor is one that nothing contributed to, such as the gradient of an unused parameter.
Terms = list[Tensor | None]

# Kernels may round differently at other alignments, and a view must behave as a tensor of its own would.
_ALIGNMENT = 64
# The only number that changes no bit of what it is added to: -0.0 + 0.0 is 0.0.
_NOTHING = -0.0
# Smaller buckets start sooner; larger ones pay the network's latency less often.
BUCKET_BYTES = 16 << 20


def add_terms(left: Terms, right: Terms) -> Terms:
    """Reuses the tensors of both sides."""
    pairs = [(a, b) for a, b in zip(left, right, strict=True) if a is not None and b is not None]
    if pairs:
        torch._foreach_add_([a for a, _ in pairs], [b for _, b in pairs])
    return [b if a is None else a for a, b in zip(left, right, strict=True)]


class LocalSum:
    """One process's terms: joined along the fixed tree if `exact`, or else as they come."""

    def __init__(self, leaves: int, exact: bool) -> None:
        self._tree = tree.TreeSum(leaves, add_terms) if exact else None
        self._running: Terms | None = None

    def add(self, leaf: int, terms: Terms) -> None:
        if self._tree is not None:
            self._tree.add(leaf, terms)
        else:
            self._running = terms if self._running is None else add_terms(self._running, terms)

    def take_some(self, positions: Sequence[int]) -> Terms:
        """Not for an exact sum."""
        running = self._running
        if running is None:
            return [None] * len(positions)
        taken = [running[position] for position in positions]
        for position in positions:
            running[position] = None
        return taken

    def take(self) -> list[Terms]:
        if self._tree is not None:
            parts, self._tree.parts = self._tree.parts, []
            return [part.value for part in parts]
        running, self._running = self._running, None
        return [] if running is None else [running]


class _Bucket:
    """Terms of one data type, side by side in one tensor, with room for some counts after them."""

    def __init__(self, like: Sequence[Tensor], positions: list[int], spare: int, world: World) -> None:
        self.positions = positions
        offsets, length = [], 0
        for position in positions:
            offsets.append(length)
            length += -(-like[position].numel() // _ALIGNMENT) * _ALIGNMENT
        padded = -(-(length + spare) // world.size) * world.size
        self.flat = torch.zeros(padded, dtype=like[positions[0]].dtype, device=world.device)
        self.spare = self.flat[length : length + spare]
        self.views = [
            self.flat.as_strided(like[position].shape, dense_strides(like[position]), offset)
            for position, offset in zip(positions, offsets, strict=True)
        ]

    def own(self, terms: Terms | None) -> Terms:
        return [None if terms is None else terms[position] for position in self.positions]

    def pack(self, own: Terms) -> None:
        targets, sources = [], []
        for view, term in zip(self.views, own, strict=True):
            if term is None:
                view.fill_(_NOTHING)
            else:
                targets.append(view)
                sources.append(term)
        if targets:
            torch._foreach_copy_(targets, sources)


def _full_buckets(like: Sequence[Tensor], count: int) -> Iterator[list[int]]:
    """From the last of the first `count` terms on, as backward reaches them. What fills no bucket is left over."""
    filling: dict[torch.dtype, tuple[list[int], int]] = {}
    for position in reversed(range(count)):
        tensor = like[position]
        positions, size = filling.pop(tensor.dtype, ([], 0))
        positions.append(position)
        if size + tensor.nbytes >= BUCKET_BYTES:
            yield positions
        else:
            filling[tensor.dtype] = (positions, size + tensor.nbytes)


class Exchange:
    """Adds terms shaped as `like` over all processes. Host-side counts travel with them.

    Of the first `num_early` terms, those that fill `early_buckets` may be sent before the rest is known. Every process
    makes the same collectives in the same order, whether or not it sends any early.
    """

    def __init__(
        self, world: World, like: Sequence[Tensor], leaves: int, exact: bool, num_counts: int = 0, num_early: int = 0
    ) -> None:
        self._world = world
        self._leaves = leaves
        self._num_terms = len(like)
        self._join_order: tree.JoinOrder | None = None
        self._buckets: list[_Bucket] = []
        self._carrier: _Bucket | None = None
        self._in_flight: list[Callable[[], object]] = []
        self._present = [False] * len(like)
        self.early_buckets: list[list[int]] = []
        if world.size == 1:
            return
        # A sum of two has no order, so the faster all-reduce gives the same bits.
        if exact and sum((order := tree.JoinOrder(leaves, world.size)).parts_from) > 2:
            self._join_order = order
            self._rounds = [
                [side if isinstance(side, slice) else torch.tensor(side, device=world.device) for side in pair]
                for pair in order.rounds
            ]
        else:
            self.early_buckets = list(_full_buckets(like, num_early))
        self._buckets = [_Bucket(like, positions, 0, world) for positions in self.early_buckets]
        rest = sorted(set(range(len(like))).difference(*self.early_buckets))
        dtypes = list(dict.fromkeys(like[position].dtype for position in rest))
        # On an accelerator the counts go apart, between the hosts: reading them back would wait for the device.
        rides = world.is_cpu and self._join_order is None
        carrier = next((dtype for dtype in dtypes if dtype in (torch.float32, torch.float64) and rides), None)
        for dtype in dtypes:
            members = [position for position in rest if like[position].dtype == dtype]
            self._buckets.append(_Bucket(like, members, len(like) + 1 + num_counts if dtype == carrier else 0, world))
            if dtype == carrier:
                self._carrier, self._carried = self._buckets[-1], self._buckets[-1].spare.numpy()

    def nothing(self, own: range) -> list[Terms]:
        """The parts of a process that has failed, and takes part only to say so."""
        return [[None] * self._num_terms for _ in (tree.spans(own, self._leaves) if self._join_order else ())]

    def send_early(self, own: Terms) -> None:
        """This process's whole sum of the terms of the next early bucket."""
        bucket = self._buckets[len(self._in_flight)]
        for position, term in zip(bucket.positions, own, strict=True):
            self._present[position] = term is not None
        bucket.pack(own)
        self._in_flight.append(self._world.all_reduce_later(bucket.flat))

    def sum(self, parts: list[Terms], counts: list[int]) -> tuple[Terms, list[int]]:
        """`parts` is what this process's `LocalSum` holds. The result is valid until the next call."""
        if self._world.size == 1:
            return (parts[0] if parts else [None] * self._num_terms), counts
        present, self._present = self._present, [False] * self._num_terms
        for terms in parts:
            present = [seen or term is not None for seen, term in zip(present, terms, strict=True)]
        first, sent = parts[0] if parts else None, len(self._in_flight)
        is_late = any(term is not None for bucket in self._buckets[:sent] for term in bucket.own(first))
        counts = [*present, is_late, *counts]
        for bucket in self._buckets[sent:]:
            if self._join_order is not None:
                self._sum_along_tree(bucket, parts, self._join_order)
                continue
            bucket.pack(bucket.own(first))
            if bucket is self._carrier:
                self._carried[:] = counts
            self._in_flight.append(self._world.all_reduce_later(bucket.flat))
        while self._in_flight:
            self._in_flight.pop(0)()
        counts = self._world.add_counts(counts) if self._carrier is None else self._carried.tolist()
        if counts[self._num_terms]:
            self._add_late_terms(first, sent)
        total: Terms = [None] * self._num_terms
        for bucket in self._buckets:
            for position, view in zip(bucket.positions, bucket.views, strict=True):
                if counts[position]:
                    total[position] = view
        return total, counts[self._num_terms + 1 :]

    def _add_late_terms(self, terms: Terms | None, sent: int) -> None:
        """Re-entrant checkpointing can add to a gradient that seemed complete, and has been sent."""
        for number, bucket in enumerate(self._buckets[: len(self.early_buckets)]):
            earlier = bucket.flat.clone()
            bucket.pack(bucket.own(terms if number < sent else None))
            self._world.all_reduce(bucket.flat)
            bucket.flat += earlier

    def _sum_along_tree(self, bucket: _Bucket, parts: list[Terms], order: tree.JoinOrder) -> None:
        """Each process gets one slice of every part, finishes the tree for that slice, and shares the result."""
        slices = bucket.flat.view(self._world.size, -1)
        if len(parts) == 1:
            bucket.pack(bucket.own(parts[0]))
            outgoing = slices
        else:
            by_receiver = slices.new_empty(self._world.size, len(parts), slices.shape[1])
            for number, terms in enumerate(parts):
                bucket.pack(bucket.own(terms))
                by_receiver[:, number] = slices
            outgoing = by_receiver.flatten(0, 1)
        rows = self._world.all_to_all(outgoing, rows_from=order.parts_from)
        for left, right in self._rounds:
            rows[left] += rows[right]
        self._world.all_gather(slices, rows[0])
