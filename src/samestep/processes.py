"""A process's place in its job, and the signals that ask it to stop."""

import contextlib
import ctypes
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

from samestep.errors import FAILED

LOOPBACK = "127.0.0.1"
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1
# One Ctrl-C arrives twice under a wrapper that passes it on, such as `timeout`, and must still save.
_SAME_INTERRUPT_SECONDS = 1.0


@dataclass(frozen=True)
class RankInfo:
    """One process of a job, as its launcher describes it."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    address: str = LOOPBACK
    port: int = 0
    hosts_store: bool = True  # false where the launcher, not rank 0, serves the rendezvous
    interface: str = ""  # the network interface, where the platform names one
    job_id: str = ""  # the same through a launcher's restarts
    supervised: bool = False  # our own launcher is watching, and reports a rank's death itself
    launcher: str = "none"
    launcher_pid: int | None = None  # of one that would leave its ranks running if it were killed
    warning: str = ""  # why it is doubtful that this process is meant to be alone

    @property
    def launch_id(self) -> str:
        """Tells a launcher's restart from a new start by the user."""
        return self.job_id or (f"{socket.gethostname()}:{self.launcher_pid}" if self.launcher_pid else "")


class _StopRequest:
    """Set by a signal handler, which does nothing else; the loop reads it between steps."""

    def __init__(self) -> None:
        self.signal_name: str | None = None
        self._interrupted_at: float | None = None
        self._listeners = 0
        self._owns_process = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.signal_name = self.signal_name or signal.Signals(number).name
        if number != signal.SIGINT:
            return
        if self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
        elif time.monotonic() - self._interrupted_at > _SAME_INTERRUPT_SECONDS:
            if not self._owns_process:
                raise KeyboardInterrupt  # someone's program or notebook, which may want to go on
            with contextlib.suppress(OSError):
                if select.select([], [2], [], 1)[1]:
                    os.write(2, b"\nEnded at once by a second interrupt. The last checkpoint is whole.\n")
            os._exit(FAILED)  # children die with their parent

    def install(self) -> None:
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
                signal.signal(number, self._handle)

    def listen_from_now_on(self) -> None:
        self._listeners += 1
        self._owns_process = True
        self.install()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Nests, and may overlap: several trainers can be stepped in turn."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        if self._listeners == 0:
            self._earlier = {number: signal.getsignal(number) for number in STOP_SIGNALS}
            self.install()
        self._listeners += 1
        try:
            yield
        finally:
            self._listeners -= 1
            if self._listeners == 0:
                for number, handler in self._earlier.items():
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)
                self.signal_name = self._interrupted_at = None


stop_request = _StopRequest()


@contextlib.contextmanager
def stop_signals_held() -> Iterator[None]:
    """Hold signals back around a fork, until the child has chosen how to treat them."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def release_stop_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def die_with_parent(parent_pid: int, *, parent_thread_lasts: bool = True) -> None:
    """End this process when its parent ends, even by SIGKILL."""
    # Linux ties the signal to the thread that forked, so it is of use only if that thread stays.
    if sys.platform == "linux" and parent_thread_lasts:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != parent_pid:
            os._exit(FAILED)
        return

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        os._exit(FAILED)

    threading.Thread(target=watch, name="samestep-parent-watch", daemon=True).start()
