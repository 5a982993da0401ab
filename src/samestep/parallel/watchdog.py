"""Turns a hang into an exit that names the rank and shows where it stood.

Each rank posts a heartbeat to the rendezvous store. A rank that makes no progress reports itself; one that has
stopped altogether, frozen or cut off, is reported by those that wait for it.
"""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch.distributed as dist

from samestep.errors import BAD_INPUT, FAILED, RunError, abridge
from samestep.fileio.streams import write_error
from samestep.processes import RankInfo

if TYPE_CHECKING:
    from samestep.parallel.debugger import Debugger

T = TypeVar("T")

_TICK_SECONDS = 0.5
_MOST_HEARTBEATS_A_SECOND = 128
_STORE_PATIENCE_SECONDS = 5.0
# Loading a large file can hold Python's lock, and with it the heartbeat.
_LEAST_SILENCE_WHILE_EXCUSED = 600.0
_LONGEST_REPORT_SECONDS = 60.0
_SHOWN_FRAMES = 6
_VERDICT = "verdict"


def last_heartbeat(store: dist.Store, rank: int) -> dict[str, Any] | None:
    key = f"heartbeat/{rank}"
    return json.loads(store.get(key)) if store.check([key]) else None


def describe_heartbeat(beat: dict[str, Any] | None) -> str:
    if beat is None:
        return "It had not begun to work."
    return f"It was last seen on {beat['host']} (pid {beat['pid']}), {beat['doing']}, here:\n{beat['stack']}"


def claim_verdict(store: dist.Store, text: str) -> tuple[str, bool]:
    """The job's first verdict, and whether it is this one, so that one process alone prints it."""
    if store.add(f"{_VERDICT}/claims", 1) == 1:
        store.set(_VERDICT, text)
        return text, True
    return store.get(_VERDICT).decode(), False


def report_death(store: dist.Store | None, rank: int, exit_code: int) -> str | None:
    """For the launcher: the job's verdict, if it has one. A rank that was killed cannot give its own."""
    if exit_code in (FAILED, BAD_INPUT):
        return store.get(_VERDICT).decode() if store is not None and store.check([_VERDICT]) else None
    ending = f"was killed by {signal.Signals(-exit_code).name}" if exit_code < 0 else f"exited with status {exit_code}"
    text = f"Rank {rank} {ending}{' (the system does that when memory runs out)' * (exit_code == -signal.SIGKILL)}."
    if store is None:
        return _tell(text, is_news=True)
    return _tell(*claim_verdict(store, f"{text} {describe_heartbeat(last_heartbeat(store, rank))}"))


def _tell(verdict: str, is_news: bool) -> str:
    if is_news:
        write_error(f"\nError: {verdict}\n")
    return verdict


def _unless_stalled(function: Callable[[], T], fallback: T) -> T:
    """The store may be on the very rank that is gone."""
    results = [fallback]

    def call() -> None:
        with contextlib.suppress(RuntimeError):
            results.append(function())

    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(_STORE_PATIENCE_SECONDS)
    return results[-1]


class Watchdog:
    def __init__(self, rank_info: RankInfo, store: dist.Store | None) -> None:
        self._rank_info = rank_info
        self._store = store
        self._tick = max(_TICK_SECONDS, rank_info.size / _MOST_HEARTBEATS_A_SECOND)  # one process serves the store
        self._doing = ("starting", -1)
        self._progress = 0
        self._waiting = False
        self.excused = False
        """While set, this rank may take as long as it likes: it is building, or its caller has control."""
        self.on_verdict: Callable[[str], object] | None = None
        self._idle_seconds = 0.0
        self._timeout = 0.0
        self._watchers = 0
        self._threads: list[threading.Thread] = []
        self._done = threading.Event()
        self._watched_thread = 0
        self._pid = os.getpid()

    def beat(self, doing: str, step: int = -1) -> None:
        self._doing = (doing, step)
        self._progress += 1

    @property
    def doing(self) -> str:
        return self._doing[0]

    def debugger(self) -> "Debugger":
        from samestep.parallel.debugger import Debugger

        return Debugger(self._rank_info, self._store, self.excusing)

    def _breakpoint(self, *, header: str | None = None) -> None:
        if os.getpid() != self._pid:
            raise RunError("breakpoint() was called in a loader worker, which has no terminal. Set workers=0.")
        debugger = self.debugger()
        if header is not None:
            debugger.message(header)
        debugger.set_trace(sys._getframe(1))

    def start_waiting(self) -> None:
        self._waiting = True
        self._progress += 1

    def stop_waiting(self) -> None:
        self._waiting = False
        self._progress += 1

    @contextlib.contextmanager
    def excusing(self, doing: str) -> Iterator[None]:
        self.beat(doing)
        earlier, self.excused = self.excused, True
        try:
            yield
        finally:
            self.beat("going on")
            self.excused = earlier

    @contextlib.contextmanager
    def watching(self, timeout_seconds: float) -> Iterator[None]:
        self._timeout, self.excused = timeout_seconds, False
        self._watched_thread = threading.get_ident()
        self._watchers += 1
        if self._watchers == 1:
            self._done = threading.Event()
            jobs = [self._judge] if self._store is None else [self._judge, self._post_heartbeats]
            self._threads = [threading.Thread(target=job, args=(self._done,), daemon=True) for job in jobs]
            for thread in self._threads:
                thread.start()
            if sys.breakpointhook is sys.__breakpointhook__ and not os.environ.get("PYTHONBREAKPOINT"):
                sys.breakpointhook = self._breakpoint
        try:
            yield
        finally:
            self._watchers -= 1
            self.excused = True  # another trainer may still be open, with its caller in control
            if self._watchers == 0:
                if sys.breakpointhook == self._breakpoint:
                    sys.breakpointhook = sys.__breakpointhook__
                self._done.set()
                for thread in self._threads:
                    thread.join(1.0)

    def _heartbeat(self, tick: int = 0) -> dict[str, Any]:
        frame = sys._current_frames().get(self._watched_thread)
        doing, step = self._doing
        return {
            "tick": tick,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "doing": doing if step < 0 else f"{doing} step {step + 1}",
            "waiting": self._waiting,
            "excused": self.excused,
            "idle": self._idle_seconds,
            "stack": "".join(traceback.format_stack(frame, _SHOWN_FRAMES)).rstrip() if frame else "",
        }

    def _post_heartbeats(self, done: threading.Event) -> None:
        assert self._store is not None
        with contextlib.suppress(RuntimeError):  # the store is gone, which the next collective will find too
            for tick in range(sys.maxsize):
                self._store.set(f"heartbeat/{self._rank_info.rank}", json.dumps(self._heartbeat(tick)))
                if done.wait(self._tick):
                    return

    def _read_others(self) -> dict[int, dict[str, Any] | None] | None:
        store, rank_info = self._store, self._rank_info
        assert store is not None
        others = [rank for rank in range(rank_info.size) if rank != rank_info.rank]
        return _unless_stalled(lambda: {rank: last_heartbeat(store, rank) for rank in others}, None)

    def another_rank_is_waiting(self) -> bool:
        return any(beat and beat["waiting"] and beat["idle"] > 2 for beat in (self._read_others() or {}).values())

    def _judge(self, done: threading.Event) -> None:
        progress, then = -1, time.monotonic()
        heard: dict[int, tuple[Any, float]] = {}
        while not done.wait(_TICK_SECONDS / 2):
            now = time.monotonic()
            # A long gap means that the whole process was suspended, which is not being stuck.
            self._idle_seconds += min(now - then, _STORE_PATIENCE_SECONDS + 1 if self._waiting else 1.0)
            then = now
            if progress != self._progress or (self.excused and not self._waiting):
                progress, self._idle_seconds = self._progress, 0.0
                heard.clear()
            verdict = None
            if not self._waiting and self._idle_seconds > self._timeout:
                verdict = (
                    f"Rank {self._rank_info.rank} is stuck: {self._too_long()}. {describe_heartbeat(self._heartbeat())}"
                )
            elif self._waiting and self._idle_seconds > self._timeout / 4:
                verdict = self._judge_others(heard)
                done.wait(min(self._timeout / 16, 5.0))
            if verdict and progress == self._progress and not done.is_set():
                self._end_process(verdict)

    def _too_long(self) -> str:
        return f"no progress for {self._timeout:g} seconds (the setting `timeout`)"

    def _judge_others(self, heard: dict[int, tuple[Any, float]]) -> str | None:
        beats = self._read_others()
        if beats is None:
            return f"{self._store_is_gone()}: {self._too_long()}." if self._idle_seconds > self._timeout else None
        for rank, beat in beats.items():
            tick = beat and beat["tick"]
            if rank not in heard or heard[rank][0] != tick:
                heard[rank] = (tick, self._idle_seconds)
            allowed = self._timeout * 0.75
            if beat is None or beat["excused"]:
                allowed = max(allowed, _LEAST_SILENCE_WHILE_EXCUSED)
            if self._idle_seconds - heard[rank][1] > max(allowed, 4 * self._tick):
                return f"Rank {rank} does not answer: {self._too_long()}. {describe_heartbeat(beat)}"
        everyone = {**beats, self._rank_info.rank: self._heartbeat()}
        if all(beat and beat["waiting"] and beat["idle"] > self._timeout for beat in everyone.values()):
            places = "\n".join(f"Rank {rank}: {describe_heartbeat(everyone[rank])}" for rank in sorted(everyone)[:4])
            return f"All ranks wait for each other: {self._too_long()}. The network may be down.\n{places}"
        return None

    def _store_is_gone(self) -> str:
        holder = "Rank 0" if self._rank_info.hosts_store else "The launcher"
        return f"{holder}, at {self._rank_info.address}:{self._rank_info.port}, does not answer"

    def _claim(self, text: str) -> tuple[str, bool]:
        store = self._store
        if store is None:
            return text, True
        return _unless_stalled(lambda: claim_verdict(store, text), (text, self._rank_info.rank <= 1))

    def _end_process(self, verdict: str) -> None:
        try:
            verdict = _tell(*self._claim(verdict))
            if self.on_verdict is not None:  # it writes to the disk, which may be what hangs
                thread = threading.Thread(target=self.on_verdict, args=(verdict,), daemon=True)
                thread.start()
                thread.join(min(max(self._timeout, _STORE_PATIENCE_SECONDS), _LONGEST_REPORT_SECONDS))
        finally:
            os._exit(FAILED)

    def explain_lost_contact(self, backend_message: str) -> tuple[str, bool]:
        """After a collective broke: which rank is gone, and whether this process is the one to say so."""
        store = self._store
        assert store is not None
        before = self._read_others()
        for _ in range(4):
            # Our launcher, or the rank itself, may know better how it ended.
            if before is not None and _unless_stalled(lambda: store.check([_VERDICT]), False):
                return self._claim("")
            time.sleep(self._tick)
        after = self._read_others()
        if before is None or after is None:
            return self._claim(f"{self._store_is_gone()}, so the job cannot go on.")
        gone = [rank for rank in after if (after[rank] or {}).get("tick") == (before[rank] or {}).get("tick")]
        if not gone:
            return self._claim(f"Rank {self._rank_info.rank} lost contact with the others: {backend_message}")
        return self._claim(f"Rank {abridge(gone)} has died. {describe_heartbeat(after[gone[0]])}")
