"""Adding lists of tensors over micro-batches and over processes, in one collective for each data type."""

from collections.abc import Sequence

import torch
from torch import Tensor

from samestep.parallel import tree
from samestep.parallel.world import World

# A missing tensor is one that nothing contributed to, such as the gradient of an unused parameter.
Terms = list[Tensor | None]

# Kernels may round differently at other alignments, and a view must behave as a tensor of its own would.
_ALIGNMENT = 64
# The only number that changes no bit of what it is added to: -0.0 + 0.0 is 0.0.
_NOTHING = -0.0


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

    def take(self) -> list[Terms]:
        if self._tree is not None:
            parts, self._tree.parts = self._tree.parts, []
            return [part.value for part in parts]
        running, self._running = self._running, None
        return [] if running is None else [running]


class _Bucket:
    """The terms of one data type, side by side in one tensor, with room for some counts after them."""

    def __init__(self, like: dict[int, Tensor], spare: int, world: World) -> None:
        offsets, length = {}, 0
        for position, tensor in like.items():
            offsets[position] = length
            length += -(-tensor.numel() // _ALIGNMENT) * _ALIGNMENT
        padded = -(-(length + spare) // world.size) * world.size
        self.flat = torch.zeros(padded, dtype=next(iter(like.values())).dtype, device=world.device)
        self.spare = self.flat[length : length + spare]
        self.views = {
            position: self.flat.as_strided(tensor.shape, dense_strides(tensor), offsets[position])
            for position, tensor in like.items()
        }

    def pack(self, terms: Terms | None) -> None:
        targets, sources = [], []
        for position, view in self.views.items():
            if terms is None or (term := terms[position]) is None:
                view.fill_(_NOTHING)
            else:
                targets.append(view)
                sources.append(term)
        if targets:
            torch._foreach_copy_(targets, sources)


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The layout that autograd gives a gradient: the parameter's own, unless that has gaps or overlaps."""
    return torch.empty_like(tensor, device="meta").stride()


class Exchange:
    """Adds terms shaped as `like` over all processes. Host-side counts travel with them."""

    def __init__(self, world: World, like: Sequence[Tensor], leaves: int, exact: bool, num_counts: int = 0) -> None:
        self._world = world
        self._leaves = leaves
        self._num_terms = len(like)
        self._spans: list[list[tuple[int, int]]] | None = None
        self._buckets: list[_Bucket] = []
        self._carrier: _Bucket | None = None
        if world.size == 1:
            return
        if exact:
            spans = [tree.spans(tree.share(leaves, rank, world.size), leaves) for rank in range(world.size)]
            if sum(map(len, spans)) > 2:  # a sum of two has no order, so the faster all-reduce gives the same bits
                self._spans = spans
        dtypes = list(dict.fromkeys(tensor.dtype for tensor in like))
        # On an accelerator the counts go apart, between the hosts: reading them back would wait for the device.
        rides = world.reads_freely and self._spans is None
        carrier = next((dtype for dtype in dtypes if dtype in (torch.float32, torch.float64) and rides), None)
        for dtype in dtypes:
            members = {position: tensor for position, tensor in enumerate(like) if tensor.dtype == dtype}
            self._buckets.append(_Bucket(members, len(like) + num_counts if dtype == carrier else 0, world))
            if dtype == carrier:
                self._carrier = self._buckets[-1]

    def nothing(self, own: range) -> list[Terms]:
        """The parts of a process that has failed, and takes part only to say so."""
        return [[None] * self._num_terms for _ in (tree.spans(own, self._leaves) if self._spans else ())]

    def sum(self, parts: list[Terms], counts: list[int]) -> tuple[Terms, list[int]]:
        """`parts` is what this process's `LocalSum` holds. The result is valid until the next call."""
        if self._world.size == 1:
            return (parts[0] if parts else [None] * self._num_terms), counts
        present = [0] * self._num_terms
        for terms in parts:
            present = [seen or term is not None for seen, term in zip(present, terms, strict=True)]
        counts = [*present, *counts]
        for bucket in self._buckets:
            if self._spans is not None:
                self._sum_along_tree(bucket, parts, self._spans)
                continue
            bucket.pack(parts[0] if parts else None)
            if bucket is self._carrier:
                bucket.spare.numpy()[:] = counts
            self._world.all_reduce(bucket.flat)
        counts = self._world.add_counts(counts) if self._carrier is None else self._carrier.spare.tolist()
        total: Terms = [None] * self._num_terms
        for bucket in self._buckets:
            for position, view in bucket.views.items():
                if counts[position]:
                    total[position] = view
        return total, counts[self._num_terms :]

    def _sum_along_tree(self, bucket: _Bucket, parts: list[Terms], spans: list[list[tuple[int, int]]]) -> None:
        """Each process gets one slice of every part, finishes the tree for that slice, and shares the result."""
        slices = bucket.flat.view(self._world.size, -1)
        if len(parts) == 1:
            bucket.pack(parts[0])
            outgoing = slices
        else:
            by_receiver = slices.new_empty(self._world.size, len(parts), slices.shape[1])
            for number, terms in enumerate(parts):
                bucket.pack(terms)
                by_receiver[:, number] = slices
            outgoing = by_receiver.flatten(0, 1)
        incoming = self._world.all_to_all(outgoing, rows_from=[len(own) for own in spans])
        nodes = (tree.Part(*span, row) for span, row in zip((s for own in spans for s in own), incoming, strict=True))
        self._world.all_gather(slices, tree.finish(nodes, self._leaves, Tensor.add_))
