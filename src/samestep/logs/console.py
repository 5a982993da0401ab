"""The terminal: one progress bar, or plain lines where the output is no terminal."""

import contextlib
import logging
import math
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from samestep.fileio.streams import guarded_output

_PLAIN_LINE_SECONDS = 1.0
_MOST_ROWS = 24


def _print(text: str, to: str) -> None:
    with guarded_output(), contextlib.suppress(OSError, ValueError):  # the user's own stream may be closed
        stream = getattr(sys, to)
        encoding = getattr(stream, "encoding", None) or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def _is_terminal(stream: Any) -> bool:
    try:
        return bool(stream.isatty())
    except (AttributeError, ValueError):
        return False


def print_error(text: str) -> None:
    _print(f"Error: {text}", "stderr")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            _print(f"Warning: {record.getMessage()}", "stderr")
        else:
            _print(record.getMessage(), "stdout")


def show_messages(on_this_process: bool) -> None:
    """The engine and the recipes speak through the logger "samestep". One process shows it, unless the user's
    program has given that logger a handler of its own."""
    logger = logging.getLogger("samestep")
    if not logger.handlers:
        logger.addHandler(_Handler() if on_this_process else logging.NullHandler())
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate = False


def format_number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "nan"
    return str(value).lower() if isinstance(value, int) else f"{value:.5g}"


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"


@dataclass
class Position:
    """How far the run is, in the unit of `log.axis`."""

    unit: str
    done: int
    total: int
    loss: float | None = None
    samples_per_second: float = 0.0
    seconds_left: float | None = None
    units_per_second: dict[str, float] = field(default_factory=dict)
    """In the job's own unit, if it names one."""

    def speed(self) -> str:
        left = "-:--:--" if self.seconds_left is None else format_duration(self.seconds_left)
        units = "".join(f"{speed:,.0f} {unit}/s  " for unit, speed in self.units_per_second.items())
        return f"{self.samples_per_second:,.1f} samples/s  {units}{left} left"


class Display:
    def __init__(self) -> None:
        self._bar: Any = None
        self._last_line = -math.inf
        self._logger = logging.getLogger("samestep")

    def open(self) -> None:
        if not (_is_terminal(sys.stdout) or "ipykernel" in sys.modules) or not self._logger.isEnabledFor(logging.INFO):
            return
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

        columns = (
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[tail]}"),
        )
        # No refresh thread: it could hold the console's lock while loader workers are forked.
        self._bar = Progress(*columns, auto_refresh=False, redirect_stderr=_is_terminal(sys.stderr))
        self._bar.add_task("", tail="")
        self._bar.start()

    def close(self) -> None:
        if self._bar is not None:
            with contextlib.suppress(OSError):
                self._bar.stop()
            self._bar = None

    def move_bar(self, position: Position, note: str = "") -> None:
        if self._bar is not None:
            loss = "" if position.loss is None else f"loss {format_number(position.loss)}  "
            with contextlib.suppress(OSError):
                self._bar.update(
                    self._bar.task_ids[0],
                    description=position.unit,
                    completed=position.done,
                    total=position.total,
                    tail=note or loss + position.speed(),
                    refresh=True,
                )

    def train_line(self, position: Position, values: Mapping[str, Any], *, is_last: bool, title: str = "train") -> None:
        now = time.monotonic()
        if self._bar is None and (is_last or now - self._last_line >= _PLAIN_LINE_SECONDS):
            self._last_line = now
            pairs = "  ".join(f"{name}={format_number(value)}" for name, value in values.items())
            self._logger.info(
                "%s %s %d/%d  %s  %s", title, position.unit, position.done, position.total, pairs, position.speed()
            )

    def evaluation(
        self, title: str, values: Mapping[str, Any], monitored: str, is_best: bool, split: str = "val"
    ) -> None:
        best, names = monitored if is_best else None, list(values)
        if len(names) > _MOST_ROWS:
            names = sorted(names, key=lambda name: name != monitored)[:_MOST_ROWS]
        width = max(map(len, names))
        rows = [
            f"  {split} {name:<{width}}  {format_number(values[name])}{'  (best)' * (name == best)}" for name in names
        ]
        if len(values) > len(names):
            rows.append(f"  ... and {len(values) - len(names)} more in metrics.jsonl")
        self._logger.info("%s", "\n".join([title, *rows]))
