"""Standard output and error that never hang or end a run, whether they are blocked, broken or absent."""

import collections
import contextlib
import io
import os
import select
import stat
import sys
import threading
from collections.abc import Iterator
from typing import Any

_PATIENCE_SECONDS = 1.0
_MOST_WAITING_BYTES = 4 << 20


class _Outlet(io.RawIOBase):
    """A thread does each write, as only a thread can be left behind in one. While it is stuck, the latest text waits
    in memory. A regular file needs none of this."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self.name = descriptor, descriptor
        self.start_afresh()

    def start_afresh(self) -> None:
        self._lock = threading.RLock()  # a signal handler may print
        self._waiting: collections.deque[bytes] = collections.deque()
        self._waiting_bytes = 0
        self._thread: threading.Thread | None = None
        self._is_stuck = False

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """It outlives the text streams that are put round it."""

    def write(self, data: Any) -> int:
        data = bytes(data)
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.fstat(self._descriptor).st_mode) or sys.is_finalizing():
                self._write_all(data, patience_seconds=0)
            else:
                self._hand_over(data)
                if not self._is_stuck:
                    self.drain()
        return len(data)

    def _hand_over(self, data: bytes) -> None:
        with self._lock:
            self._waiting.append(data)
            self._waiting_bytes += len(data)
            while self._waiting_bytes > _MOST_WAITING_BYTES and len(self._waiting) > 1:
                self._waiting_bytes -= len(self._waiting.popleft())
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="samestep-output", daemon=True)
                try:
                    thread.start()
                    self._thread = thread  # only now may another thread wait for it
                except RuntimeError:  # at the limit on threads, which this text may be about
                    self._work(patience_seconds=_PATIENCE_SECONDS)

    def drain(self) -> None:
        """Waits as long as the reader takes something."""
        before = None
        while (thread := self._thread) is not None and before != (before := self._waiting_bytes):
            thread.join(_PATIENCE_SECONDS)
        self._is_stuck = self._thread is not None

    def _work(self, patience_seconds: float | None = None) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._thread, self._is_stuck = None, False
                    return
                self._waiting_bytes -= len(data := self._waiting.popleft())
            with contextlib.suppress(OSError):
                self._write_all(data, patience_seconds)

    def _write_all(self, data: bytes, patience_seconds: float | None) -> None:
        ready = select.poll()  # also for a descriptor that some other program has made non-blocking
        ready.register(self._descriptor, select.POLLOUT)
        while data and ready.poll(None if patience_seconds is None else 1000 * patience_seconds):
            with contextlib.suppress(BlockingIOError):
                data = data[os.write(self._descriptor, data) :]


_OUTLETS = {1: _Outlet(1), 2: _Outlet(2)}
for _outlet in _OUTLETS.values():
    os.register_at_fork(after_in_child=_outlet.start_afresh)
_users = 0
_replaced: dict[str, tuple[Any, Any]] = {}


def write_error(text: str) -> None:
    """Past `sys.stderr`, whose lock a stuck thread may hold."""
    _OUTLETS[2].write(text.encode(errors="backslashreplace"))


def fill_closed_descriptors() -> None:
    """Or the next file to be opened would get the number of standard output, and with it all that is printed."""
    for descriptor in range(3):
        try:
            os.fstat(descriptor)
        except OSError:  # the lowest free number is this one
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    for outlet in _OUTLETS.values():
        outlet.drain()


@contextlib.contextmanager
def guarded_output() -> Iterator[None]:
    """For the task's own prints too. A stream that the user or a notebook has put in is left alone. May overlap."""
    global _users
    if _users == 0:
        fill_closed_descriptors()
        for name in ("stdout", "stderr"):
            if (stream := getattr(sys, name)) is None or stream in (sys.__stdout__, sys.__stderr__):
                _replaced[name] = (stream, _guarded(stream))
                setattr(sys, name, _replaced[name][1])
    _users += 1
    try:
        yield
    finally:
        _users -= 1
        if _users == 0:
            flush_output()
            while _replaced:
                name, (stream, ours) = _replaced.popitem()
                if getattr(sys, name) is ours:
                    setattr(sys, name, stream)


def _guarded(stream: Any) -> Any:
    if stream is None or stream.closed:
        return open(os.devnull, "w")  # noqa: PTH123
    with contextlib.suppress(OSError):
        stream.flush()
    outlet: Any = _OUTLETS[1 if stream is sys.__stdout__ else 2]
    return io.TextIOWrapper(outlet, stream.encoding, "backslashreplace", line_buffering=True)
