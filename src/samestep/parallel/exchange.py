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
# An all-to-all sends each process a message of its own, so beyond this many processes its buckets grow.
_MOST_MESSAGES_IN_A_BUCKET = 256


def add_terms(left: Terms, right: Terms) -> Terms:
    """Reuses the tensors of both sides."""
    pairs = [(a, b) for a, b in zip(left, right, strict=True) if a is not None and b is not None]
    if pairs:
        torch._foreach_add_([a for a, _ in pairs], [b for _, b in pairs])
    return [b if a is None else a for a, b in zip(left, right, strict=True)]


def _added(left: Terms, right: Terms) -> Terms:
    """Writes to neither side."""
    pairs = [(a, b) for a, b in zip(left, right, strict=True) if a is not None and b is not None]
    sums = iter(torch._foreach_add([a for a, _ in pairs], [b for _, b in pairs]) if pairs else ())
    return [b if a is None else a if b is None else next(sums) for a, b in zip(left, right, strict=True)]


class RowSum:
    """Joins the rows of a tensor along the tree, with one addition for each depth."""

    def __init__(self, order: tree.JoinOrder, device: torch.device) -> None:
        def on_device(index: slice | list[int]) -> slice | Tensor:
            return index if isinstance(index, slice) else torch.tensor(index, device=device)

        self._rounds = [(on_device(left), on_device(right)) for left, right in order.rounds]
        self._rows_left = on_device(order.rows_left)

    def __call__(self, rows: Tensor) -> Tensor:
        """It writes to `rows`, and returns the nodes that are left."""
        for left, right in self._rounds:
            rows[left] += rows[right]
        return rows[self._rows_left]


class LocalSum:
    """One process's terms: joined along the fixed tree if `exact`, or else as they come."""

    def __init__(self, leaves: int, own: range, exact: bool) -> None:
        self._leaves, self._own = leaves, own
        self._tree = tree.TreeSum(leaves, add_terms) if exact else None
        self._running: Terms | None = None

    def add(self, leaf: int, terms: Terms) -> None:
        if leaf not in self._own:  # a pass that was made only to keep in step
            return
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

    def preview(self, positions: Sequence[int], leaf: int, terms: Terms) -> list[Terms]:
        """Of an exact sum: what `take` would give at these positions after one more `add`. Nothing changes."""
        assert self._tree is not None
        parts = [part._replace(value=[part.value[n] for n in positions]) for part in self._tree.parts]
        return [part.value for part in tree.merge([*parts, tree.Part(leaf, leaf + 1, terms)], self._leaves, _added)]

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

    def own(self, parts: list[Terms]) -> list[Terms]:
        return [[terms[position] for position in self.positions] for terms in parts]

    def pack(self, own: Terms) -> None:
        pairs = [(view, term) for view, term in zip(self.views, own, strict=False) if term is not None]
        if len(pairs) < len(self.views):
            self.flat.fill_(_NOTHING)
        if pairs:
            torch._foreach_copy_([view for view, _ in pairs], [term for _, term in pairs])


def _full_buckets(like: Sequence[Tensor], count: int, least_bytes: int) -> Iterator[list[int]]:
    """From the last of the first `count` terms on, as backward reaches them. What fills no bucket is left over."""
    filling: dict[torch.dtype, tuple[list[int], int]] = {}
    for position in reversed(range(count)):
        tensor = like[position]
        positions, size = filling.pop(tensor.dtype, ([], 0))
        positions.append(position)
        if size + tensor.nbytes >= least_bytes:
            yield positions
        else:
            filling[tensor.dtype] = (positions, size + tensor.nbytes)


class Exchange:
    """Adds terms shaped as `like` over all processes. Host-side counts travel with them.

    Of the first `num_early` terms, those that fill `early_buckets` may be sent before the rest is known. Every process
    makes the same collectives in the same order, whether or not it sends any early.
    """

    def __init__(
        self,
        world: World,
        like: Sequence[Tensor],
        shares: tree.Shares,
        exact: bool,
        num_counts: int = 0,
        num_early: int = 0,
    ) -> None:
        self._world, self._exact, self._num_terms = world, exact, len(like)
        self._row_sum: RowSum | None = None
        self._buckets: list[_Bucket] = []
        self._carrier: _Bucket | None = None
        self._num_sent = 0
        self._in_flight: list[Callable[[], object]] = []
        self._slices_on_their_way: tuple[_Bucket, Tensor, Callable[[], object]] | None = None
        self._present = [False] * len(like)
        self.early_buckets: list[list[int]] = []
        if world.size == 1:
            return
        least_bytes = BUCKET_BYTES
        owned = [tree.spans(shares.of(rank), shares.leaves) for rank in range(world.size)] if exact else []
        self._parts_from = [len(spans) for spans in owned]
        # A sum of two has no order, so the faster all-reduce gives the same bits.
        if sum(self._parts_from) > 2:
            order = tree.JoinOrder(shares.leaves, [span for spans in owned for span in spans])
            self._row_sum = RowSum(order, world.device)
            least_bytes *= max(world.size // _MOST_MESSAGES_IN_A_BUCKET, 1)
        self.early_buckets = list(_full_buckets(like, num_early, least_bytes))
        self._buckets = [_Bucket(like, positions, 0, world) for positions in self.early_buckets]
        rest = sorted(set(range(len(like))).difference(*self.early_buckets))
        dtypes = list(dict.fromkeys(like[position].dtype for position in rest))
        # On an accelerator the counts go apart, between the hosts: reading them back would wait for the device.
        rides = world.is_cpu and self._row_sum is None
        carrier = next((dtype for dtype in dtypes if dtype in (torch.float32, torch.float64) and rides), None)
        for dtype in dtypes:
            members = [position for position in rest if like[position].dtype == dtype]
            self._buckets.append(_Bucket(like, members, len(like) + 1 + num_counts if dtype == carrier else 0, world))
            if dtype == carrier:
                self._carrier, self._carried = self._buckets[-1], self._buckets[-1].spare.numpy()

    def nothing(self) -> list[Terms]:
        """The parts of a process that has failed, and takes part only to say so."""
        return [[None] * self._num_terms for _ in range(self._parts_from[self._world.rank] if self._row_sum else 0)]

    def send_early(self, own: list[Terms]) -> None:
        """This process's parts of the next early bucket. An exact sum gets them again in `sum`, and others do not."""
        bucket = self._buckets[self._num_sent]
        for position, term in zip(bucket.positions, own[0], strict=True):
            self._present[position] = term is not None
        self._send(bucket, own)
        self._num_sent += 1

    def sum(self, parts: list[Terms], counts: list[int], *, is_late: bool = False) -> tuple[Terms, list[int]]:
        """`parts` is what this process's `LocalSum` holds. The result is valid until the next call.

        Re-entrant checkpointing can add to a gradient that seemed complete, and has been sent: that one `is_late`.
        """
        if self._world.size == 1:
            return (parts[0] if parts else [None] * self._num_terms), counts
        present, self._present = self._present, [False] * self._num_terms
        for terms in parts:
            present = [seen or term is not None for seen, term in zip(present, terms, strict=True)]
        sent, self._num_sent = self._num_sent, 0
        if parts and not self._exact:
            is_late = any(parts[0][position] is not None for own in self.early_buckets[:sent] for position in own)
        counts = [*present, is_late, *counts]
        for bucket in self._buckets[sent:]:
            self._send(bucket, bucket.own(parts), counts)
        self._wait()
        counts = self._world.add_counts(counts) if self._carrier is None else self._carried.tolist()
        if counts[self._num_terms]:
            self._send_again(parts, sent)
        total: Terms = [None] * self._num_terms
        for bucket in self._buckets:
            for position, view in zip(bucket.positions, bucket.views, strict=True):
                if counts[position]:
                    total[position] = view
        return total, counts[self._num_terms + 1 :]

    def _send(self, bucket: _Bucket, own: list[Terms], counts: Sequence[int] = ()) -> None:
        if self._row_sum is not None:
            self._send_slices(bucket, own)
            return
        bucket.pack(own[0] if own else [])
        if bucket is self._carrier:
            self._carried[:] = counts
        self._in_flight.append(self._world.all_reduce_later(bucket.flat))

    def _wait(self) -> None:
        self._finish_slices()
        while self._in_flight:
            self._in_flight.pop(0)()

    def _send_again(self, parts: list[Terms], sent: int) -> None:
        """An exact sum starts afresh. Another adds what came late."""
        for number, bucket in enumerate(self._buckets[: len(self.early_buckets)]):
            earlier = None if self._exact else bucket.flat.clone()
            self._send(bucket, bucket.own(parts if self._exact or number < sent else []))
            self._wait()
            if earlier is not None:
                bucket.flat += earlier

    def _send_slices(self, bucket: _Bucket, own: list[Terms]) -> None:
        """Each process gets one slice of every part, finishes the tree for that slice, and shares the result."""
        outgoing = slices = bucket.flat.view(self._world.size, -1)
        if len(own) == 1:
            bucket.pack(own[0])
        else:
            by_receiver = slices.new_empty(self._world.size, len(own), slices.shape[1])
            for number, terms in enumerate(own):
                bucket.pack(terms)
                by_receiver[:, number] = slices
            outgoing = by_receiver.flatten(0, 1)
        rows = outgoing.new_empty(sum(self._parts_from), slices.shape[1])
        wait = self._world.all_to_all_later(rows, outgoing, self._parts_from)
        self._finish_slices()  # those of the bucket before have had time to arrive
        self._slices_on_their_way = (bucket, rows, wait)

    def _finish_slices(self) -> None:
        if self._slices_on_their_way is not None and self._row_sum is not None:
            (bucket, rows, wait), self._slices_on_their_way = self._slices_on_their_way, None
            wait()
            self._in_flight.append(self._world.all_gather_later(bucket.flat, self._row_sum(rows)[0].clone()))
