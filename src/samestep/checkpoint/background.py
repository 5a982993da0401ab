"""Writing while training goes on, one job at a time."""

import threading
from collections.abc import Callable


class BackgroundWriter:
    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        self._on_failure = on_failure
        self._thread: threading.Thread | None = None
        self.has_failed = False

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
            self._thread = None

    def start(self, job: Callable[[], None], *, in_background: bool) -> None:
        """After a failure nothing more is written: a later save may rest on the one that failed."""
        self.wait()
        if self.has_failed:
            return
        if in_background:
            self._thread = threading.Thread(target=self._run, args=(job,), name="samestep-save")
            self._thread.start()
        else:
            self._run(job)

    def _run(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            self.has_failed = True
            self._on_failure(error)
