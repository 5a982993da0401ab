"""The batches that this process is given: its micro-batches of each step, and its share of each validation set."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from samestep.data import loader
from samestep.data.assignment import DataAssignment, EvaluationShare
from samestep.data.batches import Copier, to_device
from samestep.data.order import DataOrder
from samestep.data.reading import BadSample, BatchReader, Loaded, Request
from samestep.parallel import tree
from samestep.parallel.world import World


@dataclass
class MicroBatch:
    position: int
    """Its place in the step's fixed list."""
    indices: list[int]
    batch: Any
    is_padding: bool = False
    """It has no weight, and is run only because sharded processes must all make the same number of passes."""
    outputs: dict[str, Any] = field(default_factory=dict)
    """What the step's earlier phases have returned for it."""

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

    def reader(self, dataset: Any, name: str, *, training: bool) -> BatchReader:
        return BatchReader(dataset, name, self.collate, self.seed, self.skip_bad, replace_bad=training)

    def stream(
        self, reader: BatchReader, requests: Iterable[Request], most_workers: int, ahead: int
    ) -> Generator[Loaded, None, None]:
        """With workers, even one batch is read by a worker. A data set may open a file at its first use, and workers
        that were forked after that would share its position."""
        workers = min(self.workers, most_workers)
        return loader.stream(reader, requests, workers=workers, ahead=ahead, pin=self.pin_memory, bitwise=self.bitwise)


class BatchSource:
    """Training batches from a map-style data set. They follow from the step alone, so there is no state to save."""

    def __init__(
        self,
        dataset: Any,
        num_samples: int,
        order: DataOrder | None,
        num_micro_batches: int,
        options: LoaderOptions,
        world: World,
    ) -> None:
        """A job that is only evaluated has no `order`."""
        self._reader = options.reader(dataset, "training", training=True)
        self.num_samples = num_samples
        """On all hosts together."""
        self._order, self._options, self._world = order, options, world
        self.positions = tree.share(num_micro_batches, world.rank, world.size)
        """This process's micro-batches in every step."""
        padding = -(-num_micro_batches // world.size) - len(self.positions) if options.pads else 0
        self._passes = [*self.positions, *[0] * padding]
        self.bad_samples: list[BadSample] = []
        """Those that were skipped, until the loop takes them."""

    def _request(self, step: int, position: int) -> Request:
        assert self._order is not None
        return Request((step, position, "load"), self._order.micro_batch(step, position))

    def read(self, step: int, position: int) -> Any:
        """Any micro-batch, read now."""
        loaded = self._options.stream(self._reader, [self._request(step, position)], most_workers=1, ahead=1)
        with contextlib.closing(loaded):
            return to_device(next(loaded).batch, self._world.device)

    @contextlib.contextmanager
    def loading(self, steps: range) -> Iterator[None]:
        """Loads ahead for `next`, which must be asked for these steps in order."""
        requests = (self._request(step, position) for step in steps for position in self._passes)
        self._copier = Copier(self._world.device)
        self._loaded = self._options.stream(self._reader, requests, self._options.workers, 2 * len(self._passes))
        with contextlib.closing(self._loaded):
            yield

    def next(self, step: int) -> list[MicroBatch]:
        micro_batches = []
        for turn, position in enumerate(self._passes):
            self._world.watchdog.beat("loading", step)
            loaded = next(self._loaded)
            self.bad_samples += loaded.bad
            is_padding = turn >= len(self.positions)
            micro_batches.append(MicroBatch(position, loaded.indices, self._copier.copy(loaded.batch), is_padding))
        return micro_batches


@dataclass(frozen=True)
class ValidationSource:
    datasets: dict[str, Any]
    """By name; a single one has the empty name."""
    assignment: DataAssignment
    batch_size: int
    options: LoaderOptions

    @staticmethod
    def label(name: str) -> str:
        return f"validation '{name}'" if name else "validation"

    def share(self, name: str, *, trial: bool) -> EvaluationShare:
        return self.assignment.evaluation_share(name, self.batch_size, trial=trial)

    def load(self, name: str, share: EvaluationShare) -> Generator[Loaded, None, None]:
        options = self.options
        padding = [share.first] * (share.turns - len(share.own)) if options.pads else []
        requests = [Request(("eval", name, number, "load"), share.indices(number)) for number in [*share.own, *padding]]
        reader = options.reader(self.datasets[name], self.label(name), training=False)
        return options.stream(reader, requests, most_workers=len(requests), ahead=2)
