"""A second copy of the run, kept up from a thread of its own. Its troubles are warnings, and never stop training."""

import logging
import threading
from collections.abc import Callable

from samestep.checkpoint.remote import RemoteFolder
from samestep.checkpoint.store import Checkpoint

logger = logging.getLogger(__name__)


class Mirror:
    def __init__(
        self, remote: RemoteFolder, send: Callable[[Checkpoint], None], on_failure: Callable[[int, str], None]
    ) -> None:
        self._url, self._send, self._on_failure = remote.url, send, on_failure
        self._lock = threading.Lock()
        self._waiting: list[Checkpoint] = []
        self._sending: list[Checkpoint] = []
        self._missed: list[Checkpoint] = []
        self._thread: threading.Thread | None = None
        self._is_failing = False

    def offer(self, checkpoint: Checkpoint) -> None:
        """A mirror that has fallen behind skips to the newest, but for those that are kept for good."""
        with self._lock:
            earlier = (*self._missed, *self._waiting)
            kept = [each for each in earlier if each.manifest["spared"] and each.step != checkpoint.step]
            self._waiting, self._missed = [*kept, checkpoint], []
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="samestep-mirror", daemon=True)
                self._thread.start()

    def steps_in_use(self) -> list[int]:
        """Those that must not be pruned yet."""
        with self._lock:
            return [each.step for each in (*self._sending, *self._waiting[-1:])]

    def _work(self) -> None:
        while True:
            with self._lock:
                self._sending, self._waiting = self._waiting[:1], self._waiting[1:]
                if not self._sending:
                    self._thread = None
                    return
            checkpoint = self._sending[0]
            try:
                if checkpoint.folder.exists():
                    self._send(checkpoint)
                    self._is_failing = False
            except Exception as error:
                self._fall_behind(checkpoint, error)

    def _fall_behind(self, checkpoint: Checkpoint, error: Exception) -> None:
        if not self._is_failing:
            logger.warning("The mirror is behind, and will be tried again at the next save. %s", error)
        self._is_failing = True
        self._on_failure(checkpoint.step, str(error))
        with self._lock:  # in an outage, only the newest is worth waiting for
            self._missed += [checkpoint, *self._waiting[:-1]]
            self._waiting = self._waiting[-1:]

    def finish(self, seconds: float) -> None:
        if (thread := self._thread) is not None:
            thread.join(seconds)
            if thread.is_alive():
                self._on_failure = lambda step, reason: None  # the log is about to be closed
                logger.warning("The mirror %s has not caught up, and is left behind.", self._url)
                return
        if self._is_failing:
            logger.warning("The mirror %s lacks the run's last save.", self._url)
