"""The batches that this process is given: its micro-batches of each step, and its share of each validation set."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from samestep.data import loader
from samestep.data.assignment import DataAssignment, EvaluationShare
from samestep.data.batches import Copier, to_device
from samestep.data.current_step import at_step, set_current_step
from samestep.data.order import DataOrder
from samestep.data.reading import BadSample, BatchReader, Loaded, Request, file_of
from samestep.parallel import tree
from samestep.parallel.world import World


@dataclass
class MicroBatch:
    position: int
    """Its place in the step's fixed list."""
    indices: list[int]
    batch: Any
    is_padding: bool = False
    """It has no weight, and is run only to keep in step: sharded processes must all make the same number of passes,
    and the sum over micro-batches needs every position, also one that a warm-up's small batch does not reach."""
    outputs: dict[str, Any] = field(default_factory=dict)
    """What the step's earlier phases have returned for it."""
    copier: Copier | None = None
    """With one, `batch` is still on the host. A step's micro-batches then go to the GPU one at a time."""
    _copy: Any = field(default=None, init=False, repr=False)

    def on_device(self) -> Any:
        if self.copier is None:
            return self.batch
        if self._copy is None:
            self._copy = self.copier.copy(self.batch)
        return self._copy

    def free_copy(self) -> None:
        """After the step's last pass over it."""
        self._copy = None

    @property
    def is_first(self) -> bool:
        return self.position == 0 and not self.is_padding


@dataclass(frozen=True)
class LoaderOptions:
    collate: Callable[[list[Any]], Any] | None = None
    seed: int = 0
    skip_bad: bool = False
    workers: int = 0
    pin_memory: bool = False
    bitwise: bool = False
    pads: bool = False
    """Whether every process must make as many passes as the busiest."""
    deals_in_turn: bool = False

    def shares(self, num_micro_batches: int, world: World) -> tree.Shares:
        return tree.Shares(num_micro_batches, world.size, self.deals_in_turn)

    def reader(self, dataset: Any, name: str, replacement: Callable[[int, int], int] | None = None) -> BatchReader:
        return BatchReader(dataset, name, self.collate, self.seed, self.skip_bad, replacement)

    def stream(
        self, reader: BatchReader, requests: Iterable[Request], most_workers: int, ahead: int
    ) -> Generator[Loaded, None, None]:
        """With workers, even one batch is read by a worker. A data set may open a file at its first use, and workers
        that were forked after that would share its position."""
        workers = min(self.workers, most_workers)
        return loader.stream(reader, requests, workers=workers, ahead=ahead, pin=self.pin_memory, bitwise=self.bitwise)


class BatchSource:
    """This process's training batches. By itself, that of a job which is only evaluated."""

    def __init__(self, num_samples: int, num_micro_batches: int, options: LoaderOptions, world: World) -> None:
        self.num_samples = num_samples
        """On all hosts together."""
        self._options, self._world = options, world
        self._copier = Copier(world.device) if world.device.type == "cuda" else None
        self.positions = options.shares(num_micro_batches, world).of(world.rank)
        """This process's micro-batches in every step."""
        padding = -(-num_micro_batches // world.size) - len(self.positions) if options.pads else 0
        self._passes = [*self.positions, *[0] * padding]
        self.bad_samples: list[BadSample] = []
        """Those that were skipped, until the loop takes them."""

    def read(self, step: int, position: int) -> Any:
        """Any micro-batch, read now. No collective."""
        raise NotImplementedError

    def locate(self, index: int) -> str | None:
        """The file of a training sample, with its key or line, where that is known."""
        return None

    def loading(self, steps: range) -> contextlib.AbstractContextManager[None]:
        """Loads ahead for `next`, which must be asked for these steps in order."""
        return contextlib.nullcontext()

    def next(self, step: int) -> list[MicroBatch]:
        raise NotImplementedError

    def _micro_batch(self, position: int, indices: list[int], batch: Any, *, is_padding: bool) -> MicroBatch:
        if self._copier is None:
            return MicroBatch(position, indices, to_device(batch, self._world.device), is_padding)
        return MicroBatch(position, indices, batch, is_padding, copier=self._copier)

    def cursors(self) -> dict[str, Any] | None:
        """A collective. What a checkpoint must hold, if the batches do not follow from the step."""
        return None

    def logged_values(self, step: int) -> dict[str, float]:
        return {}


class IndexedSource(BatchSource):
    """Batches from a map-style data set. They follow from the step alone."""

    def __init__(
        self,
        dataset: Any,
        num_samples: int,
        order: DataOrder,
        num_micro_batches: int,
        options: LoaderOptions,
        world: World,
    ) -> None:
        super().__init__(num_samples, num_micro_batches, options, world)
        self._order, self._reader = order, options.reader(dataset, "training", order.sequence.replacement)

    def _request(self, step: int, position: int) -> Request:
        """A position that has no samples gets those of the first, for a pass that is thrown away."""
        indices = self._order.micro_batch(step, position) or self._order.micro_batch(step, 0)
        return Request((step, position, "load"), indices, step)

    def read(self, step: int, position: int) -> Any:
        return self.read_micro_batch(step, position).batch

    def read_micro_batch(self, step: int, position: int) -> MicroBatch:
        """With the samples that it holds."""
        stream = self._options.stream(self._reader, [self._request(step, position)], most_workers=1, ahead=1)
        with contextlib.closing(stream):
            loaded = next(stream)
        is_padding = position >= self._order.filled_positions(step)
        return MicroBatch(position, loaded.indices, to_device(loaded.batch, self._world.device), is_padding)

    def locate(self, index: int) -> str | None:
        return file_of(self._reader.dataset, index)

    @contextlib.contextmanager
    def loading(self, steps: range) -> Iterator[None]:
        requests = (self._request(step, position) for step in steps for position in self._passes)
        self._loaded = self._options.stream(self._reader, requests, self._options.workers, 2 * len(self._passes))
        with contextlib.closing(self._loaded), at_step(steps.start):
            yield

    def next(self, step: int) -> list[MicroBatch]:
        micro_batches, filled = [], self._order.filled_positions(step)
        set_current_step(step)
        for turn, position in enumerate(self._passes):
            self._world.watchdog.beat("loading", step)
            loaded = next(self._loaded)
            self.bad_samples += loaded.bad
            is_padding = turn >= len(self.positions) or position >= filled
            micro_batches.append(self._micro_batch(position, loaded.indices, loaded.batch, is_padding=is_padding))
        return micro_batches

    def logged_values(self, step: int) -> dict[str, float]:
        values = self._order.sequence.logged_values(self._order.place(step).seen)
        return {f"data/{name}": value for name, value in values.items()}


@dataclass(frozen=True)
class ValidationSource:
    datasets: dict[str, Any]
    """By name; a single one has the empty name."""
    assignment: DataAssignment
    batch_size: int
    options: LoaderOptions
    step: Callable[[], int] = int
    """The steps done, for `current_step`."""
    most_batches: int | None = None

    @staticmethod
    def label(name: str) -> str:
        return f"validation '{name}'" if name else "validation"

    def share(self, name: str, *, trial: bool) -> EvaluationShare:
        spreads = not getattr(self.datasets[name], "_samestep_reads_through", False)
        return self.assignment.evaluation_share(
            name, self.batch_size, trial=trial, most=self.most_batches, spreads=spreads
        )

    def num_batches(self, name: str) -> int:
        """Of the whole set."""
        return self.assignment.evaluation_share(name, self.batch_size, trial=False).batches

    def load(self, name: str, share: EvaluationShare) -> Generator[Loaded, None, None]:
        options = self.options
        padding = [share.first] * (share.turns - len(share.own)) if options.pads else []
        numbers, dataset = [*share.own, *padding], self.datasets[name]
        requests = [Request(("eval", name, number, "load"), share.indices(number), self.step()) for number in numbers]
        most_workers = min(len(requests), getattr(dataset, "_samestep_most_workers", len(requests)))
        return options.stream(options.reader(dataset, self.label(name)), requests, most_workers, ahead=2)
