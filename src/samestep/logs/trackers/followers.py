"""Starting and ending the processes that feed the trackers."""

import contextlib
import hashlib
import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from samestep.logs.settings import LogSettings
from samestep.processes import stop_signals_held

logger = logging.getLogger(__name__)

TRACKERS = ("tensorboard", "wandb", "mlflow")
_PATIENCE_SECONDS = {"finished": 120.0, "interrupted": 20.0, "failed": 20.0}  # a pre-empted job has little time


def identify_run(events: Iterable[dict[str, Any]], experiment: dict[str, Any], *, resumed: bool) -> str:
    """The same through resumes, and when a run that had no checkpoint yet starts again with the same settings."""
    starts = [event for event in events if event.get("event") == "start"]
    if resumed and starts and "run_id" in starts[-1]:
        return str(starts[-1]["run_id"])
    origin = str(starts[0].get("run_id", ""))[:12] if starts else ""
    settings = json.dumps(experiment, sort_keys=True)
    return (origin or os.urandom(6).hex()) + hashlib.sha256(settings.encode()).hexdigest()[:8]


class Followers:
    def __init__(self) -> None:
        self._processes: dict[str, subprocess.Popen[str]] = {}

    def start(self, folder: Path, label: str, settings: LogSettings, run_id: str) -> None:
        for name in (name for name in TRACKERS if getattr(settings, name) is not None):
            order = {"tracker": name, "folder": str(folder), "label": label, "run_id": run_id, "parent": os.getpid()}
            try:
                with stop_signals_held():
                    command = [sys.executable, "-P", "-m", "samestep.logs.trackers.follow", json.dumps(order)]
                    self._processes[name] = subprocess.Popen(command, stdin=subprocess.PIPE, text=True)
            except OSError as error:
                logger.warning("Cannot start the tracker %s: %s. Training goes on.", name, error)

    def finish(self, status: str) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS[status]
        for process in self._processes.values():
            assert process.stdin is not None
            with contextlib.suppress(OSError), process.stdin as pipe:
                pipe.write(f"{status}\n")
        while self._processes:
            name, process = self._processes.popitem()
            try:
                if process.wait(max(deadline - time.monotonic(), 0)) < 0:
                    logger.warning("The tracker %s was killed, and may lack the latest values.", name)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
                logger.warning("The tracker %s does not answer, and may lack the latest values.", name)
