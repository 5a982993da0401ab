"""A PyTorch profiler trace of chosen steps."""

import contextlib
import logging
from pathlib import Path

import torch

from samestep.engine.setup import Setup
from samestep.stopwatch import PAUSED

logger = logging.getLogger(__name__)


class Profiler:
    def __init__(self, setup: Setup, folder: Path) -> None:
        settings = setup.config.profile
        self._setup, self._folder = setup, folder
        self._steps = range(settings.after, settings.after + settings.steps) if settings else range(0)
        self._trace: torch.profiler.profile | None = None
        self._label = contextlib.ExitStack()
        self._first = 0
        if settings and settings.after >= setup.size.total_steps:
            logger.warning("profile.after is %d, and the run ends before that, so there is no trace.", settings.after)
        elif settings and setup.task.step >= self._steps.stop and not folder.exists():
            logger.warning("profile.after is %d, and the run is past that, so there is no trace.", settings.after)

    def before_step(self, steps_done: int) -> None:
        if steps_done not in self._steps:
            self.finish(steps_done)
        elif self._trace is None and self._setup.world.is_first:
            kinds = torch.profiler.ProfilerActivity
            activities = [kinds.CPU] + [kinds.CUDA] * (self._setup.world.device.type == "cuda")
            self._trace, self._first = torch.profiler.profile(activities=activities, record_shapes=True), steps_done
            self._trace.start()
            self._setup.stopwatch.on_switch = self._mark

    def _mark(self, activity: str) -> None:
        self._label.close()
        if activity != PAUSED:
            self._label.enter_context(torch.profiler.record_function(f"samestep: {activity}"))

    def finish(self, steps_done: int) -> None:
        if (trace := self._trace) is None:
            return
        self._trace = self._setup.stopwatch.on_switch = None
        self._label.close()
        trace.stop()
        file = self._folder / f"steps-{self._first + 1}-{steps_done}.json"
        try:
            self._folder.mkdir(exist_ok=True)
            trace.export_chrome_trace(str(file))
            logger.info("Wrote the trace %s. Perfetto and chrome://tracing open it.", file)
        except (OSError, RuntimeError) as error:
            logger.warning("Cannot write the trace %s: %s", file, error)
