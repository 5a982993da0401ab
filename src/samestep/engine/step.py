"""One step: this process's share of the batch, through every phase."""

import contextlib
import operator
from collections.abc import Iterator

from samestep.data import loader
from samestep.data.batches import Copier
from samestep.data.reading import BadSample, Loaded, Request
from samestep.engine.agreement import Agreement
from samestep.engine.ledger import Ledger
from samestep.engine.media import MediaTray, first_of_each
from samestep.engine.passes import MicroBatch
from samestep.engine.recorder import Recorder
from samestep.engine.state import RunState
from samestep.task import Task


class Stepper:
    def __init__(self, state: RunState, agreement: Agreement, ledger: Ledger, recorder: Recorder) -> None:
        self._state = state
        self._setup = setup = state.setup
        self._agreement = agreement
        self._ledger = ledger
        self._recorder = recorder
        passes = -(-len(setup.config.micro_batch_sizes) // setup.world.size) if state.model.shards else 0
        self._positions = [*setup.own_positions, *[0] * (passes - len(setup.own_positions))]
        self._copier = Copier(setup.world.device)
        self._has_hook = type(setup.task).before_step is not Task.before_step
        self._media = MediaTray(self._announce_news)
        self._bad_samples: list[BadSample] = []
        self._loaded: Iterator[Loaded] = iter(())

    def _announce_news(self) -> None:
        self._agreement.has_news = True

    def _requests(self, first_step: int) -> Iterator[Request]:
        order = self._setup.order
        assert order is not None
        for step in range(first_step, self._setup.size.total_steps):
            for position in self._positions:
                yield Request((step, position, "load"), order.micro_batch(step, position))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        setup = self._setup
        self._loaded = stream = loader.stream(
            setup.reader(setup.job.train, "training", training=True),
            self._requests(self._state.progress.step),
            workers=setup.workers,
            ahead=2 * len(self._positions),
            pin=setup.world.device.type == "cuda",
            bitwise=setup.config.bitwise,
        )
        with contextlib.closing(stream), self._media.attached_to(setup.task):
            yield

    def take_step(self) -> None:
        state, world, stopwatch = self._state, self._setup.world, self._setup.stopwatch
        step = state.progress.step
        micro_batches: list[MicroBatch] = []
        stopwatch.switch("data")
        try:
            micro_batches = self._load(step)
        except Exception as error:
            world.hold_failure(error)
        stopwatch.switch("compute")
        try:
            if self._has_hook:  # even after a failure, since it decides what is exchanged
                self._setup.seed(step, "before_step")
                self._setup.task.before_step()
        except Exception as error:
            world.hold_failure(error)
        runners = [runner for runner in state.runners if runner.runs_at(step)]
        records = [runner.run(step, micro_batches, self._setup.own_positions, self._agreement) for runner in runners]
        if not runners:
            self._agreement.confer()
        if state.model.ema is not None:
            state.model.ema.update(step + 1)
        stopwatch.switch("other")
        state.advance()
        self._share_news(step)
        self._ledger.add([record for record in records if record is not None])

    def _load(self, step: int) -> list[MicroBatch]:
        world = self._setup.world
        micro_batches = []
        for turn, position in enumerate(self._positions):
            world.watchdog.beat("loading", step)
            loaded = next(self._loaded)
            if loaded.bad:
                self._bad_samples += loaded.bad
                self._announce_news()
            is_padding = turn >= len(self._setup.own_positions)
            micro_batches.append(MicroBatch(position, loaded.indices, self._copier.copy(loaded.batch), is_padding))
        return micro_batches

    def _share_news(self, step: int) -> None:
        media = self._media.take()
        if self._agreement.take_news():
            bad, self._bad_samples = self._setup.world.fold(self._bad_samples, operator.add), []
            media = self._setup.world.fold(media, first_of_each)
            self._ledger.note_bad_samples(bad, {"training": self._setup.layout.train_length or 0}, step + 1)
        if media:
            self._recorder.media(media, "train", step)
