"""A second copy of the run, kept up from a thread of its own. Its troubles are warnings, and never stop training."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

from samestep.checkpoint.remote import RemoteFolder
from samestep.checkpoint.store import Checkpoint

logger = logging.getLogger(__name__)


class Mirror:
    def __init__(self, remote: RemoteFolder, folder: Path, keep: int, on_failure: Callable[[int, str], None]) -> None:
        self._remote, self._folder, self._keep, self._on_failure = remote, folder, keep, on_failure
        self._lock = threading.Lock()
        self._waiting: list[Checkpoint] = []
        self._thread: threading.Thread | None = None
        self._is_failing = False

    def offer(self, checkpoint: Checkpoint) -> None:
        """A mirror that has fallen behind skips to the newest, but for those that are kept for good."""
        with self._lock:
            self._waiting = [*(earlier for earlier in self._waiting if earlier.manifest["spared"]), checkpoint]
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="samestep-mirror", daemon=True)
                self._thread.start()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._thread = None
                    return
                checkpoint = self._waiting.pop(0)
            try:
                self._remote.send(self._folder, checkpoint, self._keep)
                self._is_failing = False
            except Exception as error:
                if not self._is_failing:
                    logger.warning("The mirror is behind, and will be tried again at the next save. %s", error)
                self._is_failing = True
                self._on_failure(checkpoint.step, str(error))

    def finish(self, seconds: float) -> None:
        if (thread := self._thread) is not None:
            thread.join(seconds)
            if thread.is_alive():
                self._on_failure = lambda step, reason: None  # the log is about to be closed
                logger.warning("The mirror %s has not caught up, and is left behind.", self._remote.url)
