"""The MLPerf log, written from what the engine tells a job's observer."""

import itertools
import logging
import math
import re
import time
from pathlib import Path
from typing import Any

import samestep
from samestep.recipes.climate import layout
from samestep.recipes.climate.mlperf_settings import Submission, closed_division_faults, describe_settings, target_iou

logger = logging.getLogger(__name__)

_TRAIN_KEYS = {"lr": "learning_rate", "loss": "train_loss", "iou": "train_accuracy"}


def now_ms() -> int:
    return time.time_ns() // 1_000_000


class _Appender(logging.Handler):
    """Holds no file open for loader workers to inherit. Unlike logging's own handlers, it lets a failure through."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._mode = path, "w"

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open(self._mode) as file:
                file.write(record.getMessage() + "\n")
            self._mode = "a"
        except OSError as error:
            raise samestep.RunError(f"Cannot write {self._path}: {error.strerror}.") from None


class MlperfLog:
    """An observer. Each start gets a file of its own, because the checker refuses a repeated record."""

    def __init__(self, submission: Submission, facts: dict[str, Any], init_start_ms: int) -> None:
        layout.require("mlperf_logging.mllog")
        self._submission, self._facts = submission, facts
        self._init_start_ms: int | None = init_start_ms
        self._stretch: _Stretch | None = None

    def __call__(self, event: dict[str, Any]) -> None:
        if event["event"] == "start":
            self._stretch = self._begin(event)
        elif (stretch := self._stretch) is not None:
            if event["event"] == "end":
                self._stretch = None
            stretch.record(event)

    def _begin(self, start: dict[str, Any]) -> "_Stretch":
        submission, records = self._submission, self._facts | describe_settings(start)
        if submission.division == "closed" and (faults := closed_division_faults(records, start["config"])):
            logger.warning("This run is not fit for MLPerf's closed division, which needs %s.", "; ".join(faults))
        paths = (start["out"] / "mlperf" / f"run-{number}.log" for number in itertools.count(1))
        path = next(path for path in paths if not path.exists())
        logger.info("The MLPerf log is %s", path)
        sink = logging.Logger("mlperf")  # outside logging's tree, so that nothing else writes to it or hears it
        for place in filter(None, (path, submission.copy_path)):
            sink.addHandler(_Appender(place))
        package_parent = re.escape(str(Path(samestep.__file__).parent.parent))
        log = layout.require("mlperf_logging.mllog.mllog").MLLogger(sink, root_dir=package_parent)
        log.start("init_start", time_ms=self._init_start_ms)
        self._init_start_ms = None  # a later start in this process has built nothing
        head = {
            "submission_benchmark": "deepcam",
            "submission_org": submission.organization,
            "submission_division": submission.division,
            "submission_status": submission.status,
            "submission_platform": submission.platform,
            "cache_clear": submission.cache_cleared,
            "resumed_from_step": start["step"] or None,
        }
        for key, value in (head | records).items():
            log.event(key, value)
        log.end("init_stop")
        log.start("run_start")
        return _Stretch(log, start)


class _Stretch:
    """The records between run_start and run_stop."""

    def __init__(self, log: Any, start: dict[str, Any]) -> None:
        self._log = log
        self._steps_per_epoch = start["steps_per_epoch"]
        self._target = target_iou(start["config"])
        self._reached_target = False
        self._epoch: int | None = None
        self._last_step, self._last_ms = start["step"], now_ms()

    def record(self, event: dict[str, Any]) -> None:
        kind, step = event["event"], event["step"]
        if kind != "end" or step > self._last_step:
            self._enter_epoch(step)
            self._last_step, self._last_ms = step, now_ms()
        place = {"epoch_num": self._epoch, "step_num": step}
        if kind == "train":
            for name, key in _TRAIN_KEYS.items():
                if name in event["values"]:
                    self._log.event(key, event["values"][name], place)
        elif kind == "evaluating":
            self._log.start("eval_start", metadata=place)
        elif kind == "val":
            self._record_scores(event["values"], place)
            self._last_ms = now_ms()
        elif kind == "end":
            self._stop(event["summary"], place)

    def _enter_epoch(self, step: int) -> None:
        """Only the next event shows that the run went on, so these marks are written late, with their own time."""
        if self._epoch is None:
            self._epoch = max(min(self._last_step, step - 1), 0) // self._steps_per_epoch + 1
            self._log.start("epoch_start", metadata={"epoch_num": self._epoch}, time_ms=self._last_ms)
        while self._epoch < math.ceil(step / self._steps_per_epoch):
            time_ms = self._last_ms if self._last_step == self._epoch * self._steps_per_epoch else now_ms()
            self._log.end("epoch_stop", metadata={"epoch_num": self._epoch}, time_ms=time_ms)
            self._epoch += 1
            self._log.start("epoch_start", metadata={"epoch_num": self._epoch}, time_ms=time_ms)

    def _record_scores(self, values: dict[str, Any], place: dict[str, Any]) -> None:
        self._log.event("eval_accuracy", values["iou"], place)
        self._log.event("eval_loss", values["loss"], place)
        self._log.end("eval_stop", metadata=place)
        if values["iou"] >= self._target and not self._reached_target:
            self._log.event("target_accuracy_reached", self._target, place)
            self._reached_target = True

    def _stop(self, summary: dict[str, Any], place: dict[str, Any]) -> None:
        """The clock stops with the last step or evaluation, before the final checkpoint is written."""
        if self._epoch is not None:
            self._log.end("epoch_stop", metadata=place, time_ms=self._last_ms)
        is_success = self._reached_target and summary["status"] == "finished"
        self._log.end("run_stop", metadata={"status": "success" if is_success else "aborted"}, time_ms=self._last_ms)
