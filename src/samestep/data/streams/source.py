"""Training batches from a stream.

Each lane is read by one process, and fills the same slots of every batch: as a rule, those of that process's
micro-batches. Where a lane has run out, the others fill its slots, and those samples are sent across. A pass is over
when all lanes together cannot fill a batch. So it has each sample once, on any number of processes.
"""

import contextlib
import logging
import pickle
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

from samestep.data.batches import collate, to_device
from samestep.data.current_step import at_step, set_current_step
from samestep.data.loader import one_thread
from samestep.data.order import shrunk
from samestep.data.reading import Loaded
from samestep.data.source import BatchSource, LoaderOptions, MicroBatch
from samestep.data.streams.lanes import CHUNK, Chunk, Cursor, Lane
from samestep.data.streams.readers import LaneReaders, WorkerReaders, pickled
from samestep.errors import InputError
from samestep.pace import Pace
from samestep.parallel.world import World
from samestep.randomness import seed_generators

logger = logging.getLogger(__name__)


class StreamSource(BatchSource):
    def __init__(
        self,
        dataset: Any,
        length: int | None,
        pace: Pace,
        sizes: list[int],
        decisions: dict[str, Any],
        can_store: Callable[[Any], bool],
        options: LoaderOptions,
        world: World,
    ) -> None:
        super().__init__(length or pace.length, len(sizes), options, world)
        self._dataset, self._has_length, self._pace, self._sizes = dataset, length is not None, pace, sizes
        self._lanes, self._is_repeatable, self._can_store = decisions["lanes"], decisions["is_repeatable"], can_store
        dealt = {at: rank for rank in range(world.size) for at in options.shares(len(sizes), world).of(rank)}
        self._position_ranks = [dealt[position] for position in range(len(sizes))]
        self._lane_ranks = [self._position_ranks[lane * len(sizes) // self._lanes] for lane in range(self._lanes)]
        self._own_lanes = [lane for lane, rank in enumerate(self._lane_ranks) if rank == world.rank]
        self._passes_done, self._epoch, self._accepts_changes = 0, 0, False
        self._cursors: dict[int, tuple[Cursor, int]] = {}
        """For each own lane that has begun this pass: its chunk, and how many samples of it are used."""
        self._latest: dict[tuple[int, int], list[Any]] = {}
        self._first_samples: list[Any] = []

    def go_on_from(self, stored: dict[str, Any] | None, *, accept_changes: bool) -> None:
        if stored is not None:
            self._passes_done, self._epoch, self._accepts_changes = stored["passes"], stored["epoch"], accept_changes
            own = {lane: at for lane, at in stored["lanes"].items() if lane in self._own_lanes}
            self._cursors = {lane: (Cursor(*cursor), used) for lane, (cursor, used) in own.items()}

    def cursors(self) -> dict[str, Any]:
        own = {lane: [list(cursor), used] for lane, (cursor, used) in self._cursors.items()}
        lanes = dict(sorted(self._world.fold(own, lambda left, right: left | right).items()))
        return {"passes": self._passes_done, "epoch": self._epoch, "lanes": lanes}

    def logged_values(self, step: int) -> dict[str, float]:
        return {} if self._has_length else {"data/passes": self._passes_done}

    def read(self, step: int, position: int) -> Any:
        """The latest step's micro-batch. For any other, which is only tried out, the stream's first samples."""
        samples = self._latest.get((step, position)) or self._filler(self._sizes[position])
        return to_device(self._collated(samples, step, position), self._world.device)

    def _filler(self, count: int) -> list[Any]:
        if not self._first_samples:
            self._first_samples = Lane(self._dataset, 0, 1, self._options.seed).next_chunk(0).samples
        samples = [self._first_samples[number % len(self._first_samples)] for number in range(count)]
        return pickle.loads(pickled(samples))  # collate may change them

    def _collated(self, samples: list[Any], step: int, position: int) -> Any:
        with at_step(step), one_thread() if self._options.bitwise else contextlib.nullcontext():
            seed_generators(self._options.seed, step, position, "load")
            return (self._options.collate or collate)(samples)

    @contextlib.contextmanager
    def loading(self, steps: range) -> Iterator[None]:
        options = self._options
        lanes = {
            lane: Lane(self._dataset, lane, self._lanes, options.seed, self._can_store) for lane in self._own_lanes
        }
        self._chunks: dict[int, Chunk] = {}
        self._readers = LaneReaders(lanes, bitwise=options.bitwise)
        if options.workers and lanes and steps:
            self._readers = WorkerReaders(lanes, options.workers, -(-2 * sum(self._sizes) // (CHUNK * self._lanes)))
        with contextlib.closing(self._readers), at_step(steps.start):
            with self._world.watchdog.excusing("finding its place in the stream"), self._world.together():
                self._find_cursors() if steps else None
            yield

    def _find_cursors(self) -> None:
        self._chunks = self._readers.seek({lane: at for lane, (at, _) in self._cursors.items()}, self._is_repeatable)
        for lane, chunk in self._chunks.items():
            cursor, used = self._cursors[lane]
            if chunk.cursor.checksum != cursor.checksum and self._is_repeatable and not self._accepts_changes:
                raise InputError(
                    f"The stream has changed since the run was saved: near sample {cursor.number * CHUNK} of lane "
                    f"{lane} it gives other samples. Undo that, or go on with it by adding --accept-changes."
                )
            self._cursors[lane] = (chunk.cursor, min(used, len(chunk.samples)))

    def next(self, step: int) -> list[MicroBatch]:
        """A collective."""
        self._world.watchdog.beat("loading", step)
        set_current_step(step)
        place = self._pace.place(step)
        if self._has_length and place.epoch != self._epoch:
            self._epoch = place.epoch
            self._begin_pass()
        if (drawn := self._draw(step, place.batch_size)) is None:
            if self._has_length:
                logger.warning("The stream has ended before its len() of %d, and begins again.", self.num_samples)
            self._begin_pass()
            if (drawn := self._draw(step, place.batch_size)) is None:
                raise InputError(f"The stream has fewer samples than one batch of {place.batch_size}.")
        edges = [0, *accumulate(shrunk(self._sizes, place.batch_size))]
        samples, micro_batches = self._sent_across(*drawn, edges), []
        self._latest = {}
        for turn, position in enumerate(self._passes):
            slots = range(edges[position], edges[position + 1]) if turn < len(self.positions) else range(0)
            own = self._latest[step, position if slots else -1] = [samples[slot] for slot in slots]
            loaded = Loaded(self._collated(own or self._filler(edges[1]), step, position), [], [])
            batch = (loaded.pin_memory() if self._options.pin_memory else loaded).batch
            numbers = [place.seen + slot for slot in slots or range(edges[1])]
            micro_batches.append(self._micro_batch(position, numbers, batch, is_padding=not slots))
        return micro_batches

    def _begin_pass(self) -> None:
        self._passes_done, self._cursors, self._chunks = self._passes_done + 1, {}, {}

    def _draw(self, step: int, size: int) -> tuple[list[int], dict[int, Any]] | None:
        """Each slot's lane, and the samples of this process's lanes by slot. None at the end of the pass."""
        slot_lanes, samples = [0] * size, dict[int, Any]()
        open_slots, lanes = list(range(size)), list(range(self._lanes))
        while open_slots and lanes:
            asked: dict[int, list[int]] = {}
            for number, slot in enumerate(open_slots):  # evenly; the step decides who gets what is left over
                slot_lanes[slot] = lanes[(number * len(lanes) + step % len(lanes)) // len(open_slots)]
                asked.setdefault(slot_lanes[slot], []).append(slot)
            lacking = [0] * self._lanes
            with self._world.defer_errors():
                for lane in (lane for lane in self._own_lanes if lane in asked):
                    taken = self._take(lane, len(asked[lane]))
                    samples.update(zip(asked[lane], taken, strict=False))
                    lacking[lane] = len(asked[lane]) - len(taken)
            *lacking, failures = self._world.add_counts([*lacking, self._world.has_failed])
            if failures:
                self._world.raise_failures()
            open_slots = [slot for lane, slots in asked.items() for slot in slots[len(slots) - lacking[lane] :]]
            lanes = [lane for lane in lanes if not lacking[lane]]
        return None if open_slots else (slot_lanes, samples)

    def _take(self, lane: int, count: int) -> list[Any]:
        taken: list[Any] = []
        while len(taken) < count:
            chunk, used = self._chunks.get(lane), self._cursors[lane][1] if lane in self._cursors else 0
            if chunk is None or used == CHUNK:
                chunk, used = self._readers.next_chunk(lane, self._passes_done), 0
                self._chunks[lane] = chunk
            taken += (part := chunk.samples[used : used + count - len(taken)])
            self._cursors[lane] = (chunk.cursor, used + len(part))
            if chunk.is_last:
                break
        return taken

    def _sent_across(self, slot_lanes: list[int], samples: dict[int, Any], edges: list[int]) -> dict[int, Any]:
        """With the samples that other processes have read for this one."""
        world = self._world
        if world.size == 1:
            return samples
        strays = {
            slot: self._lane_ranks[slot_lanes[slot]]
            for position, rank in enumerate(self._position_ranks)
            for slot in range(edges[position], edges[position + 1])
            if self._lane_ranks[slot_lanes[slot]] != rank
        }
        if not (senders := set(strays.values())):
            return samples
        sent = None
        with world.defer_errors():
            sent = pickled({slot: samples[slot] for slot, rank in strays.items() if rank == world.rank})
        parts = world.gather(sent) if len(senders) > 1 else [world.broadcast(sent, *senders)]
        if None in parts:
            world.raise_failures()
        return {slot: sample for part in parts for slot, sample in pickle.loads(part or b"").items()} | samples
