"""A PyTorch profiler trace of chosen steps."""

import contextlib
import logging

import torch

from samestep.checkpoint.run_folder import RunFolder
from samestep.logs.settings import ProfileSettings
from samestep.stopwatch import PAUSED, Stopwatch

logger = logging.getLogger(__name__)


class Profiler:
    def __init__(
        self,
        settings: ProfileSettings | None,
        folder: RunFolder,
        stopwatch: Stopwatch,
        device: torch.device,
        is_first: bool,
    ) -> None:
        self._folder, self._stopwatch, self._device, self._is_first = folder, stopwatch, device, is_first
        self._steps = range(settings.after, settings.after + settings.steps) if settings else range(0)
        self._trace: torch.profiler.profile | None = None
        self._label = contextlib.ExitStack()
        self._first = 0

    def warn_if_out_of_reach(self, step: int, total_steps: int) -> None:
        after = self._steps.start
        if self._steps and after >= total_steps:
            logger.warning("profile.after is %d, and the run ends before that, so there is no trace.", after)
        elif self._steps and step >= self._steps.stop and not self._folder.traces.exists():
            logger.warning("profile.after is %d, and the run is past that, so there is no trace.", after)

    def before_step(self, steps_done: int) -> None:
        if steps_done not in self._steps:
            self.finish(steps_done)
        elif self._trace is None and self._is_first:
            kinds = torch.profiler.ProfilerActivity
            activities = [kinds.CPU] + [kinds.CUDA] * (self._device.type == "cuda")
            self._trace, self._first = torch.profiler.profile(activities=activities, record_shapes=True), steps_done
            self._trace.start()
            self._stopwatch.on_switch = self._mark

    def _mark(self, activity: str) -> None:
        self._label.close()
        if activity != PAUSED:
            self._label.enter_context(torch.profiler.record_function(f"samestep: {activity}"))

    def finish(self, steps_done: int) -> None:
        if (trace := self._trace) is None:
            return
        self._trace = self._stopwatch.on_switch = None
        self._label.close()
        trace.stop()
        file = self._folder.traces / f"steps-{self._first + 1}-{steps_done}.json"
        try:
            self._folder.traces.mkdir(exist_ok=True)
            trace.export_chrome_trace(str(file))
            logger.info("Wrote the trace %s. Perfetto and chrome://tracing open it.", file)
        except (OSError, RuntimeError) as error:
            logger.warning("Cannot write the trace %s: %s", file, error)
