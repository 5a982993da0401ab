"""The process that feeds one tracker. A line on its standard input tells it how the run has ended."""

import contextlib
import importlib
import itertools
import json
import os
import select
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from samestep.checkpoint.lock import LOCK_FILE
from samestep.fileio import yaml_text
from samestep.logs.trackers.entries import Logs
from samestep.logs.trackers.tracker import Tracker
from samestep.processes import STOP_SIGNALS, die_with_parent, release_stop_signals

_POLL_SECONDS, _RETRY_SECONDS = 2.0, 60.0
_ENTRIES_AT_ONCE = 200


class _Ending:
    status = ""

    def wait(self, seconds: float) -> bool:
        if not self.status and select.select([sys.stdin], [], [], seconds)[0]:
            self.status = sys.stdin.readline().strip() or "failed"
        return bool(self.status)


def _warn(terminal: int, text: str) -> None:
    with contextlib.suppress(OSError):
        if select.select([], [terminal], [], _POLL_SECONDS)[1]:
            os.write(terminal, f"Warning: {text}\n".encode())


def _read_lock(folder: Path) -> bytes | None:
    try:
        return (folder / LOCK_FILE).read_bytes()
    except OSError:
        return None


def _feed(tracker: Tracker, ending: _Ending, is_ours: Callable[[], bool]) -> None:
    logs = Logs(tracker.folder, tracker.open())
    while True:
        is_last = ending.wait(0)
        entries = logs.read_new()
        while (batch := list(itertools.islice(entries, _ENTRIES_AT_ONCE))) and is_ours():
            tracker.deliver(batch)
        if not is_ours():  # the logs at this place are now another job's
            return None
        if is_last:
            return tracker.close(ending.status)
        ending.wait(_POLL_SECONDS)


def follow(tracker: str, folder: Path, label: str, run_id: str, terminal: int) -> None:
    ending, has_warned = _Ending(), False
    config = yaml_text.parse(yaml_text.read_text(folder / "config.yaml"), "config.yaml")[0]
    lock = _read_lock(folder)
    while _read_lock(folder) == lock:
        is_last = ending.wait(0)
        try:
            kind = importlib.import_module(f"samestep.logs.trackers.to_{tracker}").TRACKER
            return _feed(kind(tracker, folder, label, run_id, config), ending, lambda: _read_lock(folder) == lock)
        except ImportError as error:
            advice = (
                f"Install it: pip install 'samestep[{tracker}]'. Training goes on, and a resume sends all it logged."
            )
            return _warn(terminal, f"log.{tracker}: {error}. {advice}")
        except Exception as error:
            traceback.print_exc()
            if not has_warned:
                reason = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
                advice = f"Training goes on, and it is tried again every minute. See trackers/{tracker}.log in the run."
                _warn(terminal, f"the tracker {tracker} failed ({reason[:300]}). {advice}")
            has_warned = True
        if is_last:
            return None
        ending.wait(_RETRY_SECONDS)
    return None


def main() -> None:
    order = json.loads(sys.argv[1])
    for number in STOP_SIGNALS:  # they are for the ranks, whose last lines are still to come
        signal.signal(number, signal.SIG_IGN)
    release_stop_signals()
    die_with_parent(order["parent"], parent_thread_lasts=False)
    folder, terminal = Path(order["folder"]), os.dup(2)
    with contextlib.suppress(OSError):  # the libraries are talkative
        (folder / "trackers").mkdir(exist_ok=True)
        with (folder / "trackers" / f"{order['tracker']}.log").open("a") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
    follow(order["tracker"], folder, order["label"], order["run_id"], terminal)


if __name__ == "__main__":
    main()
