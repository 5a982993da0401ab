"""pdb inside a rank: it gets the launcher's standard input, ranks take turns, and the watchdog waits."""

import bdb
import contextlib
import pdb
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch.distributed as dist

from samestep.errors import RunError
from samestep.processes import RankInfo

_TURN = "debugger"
_CLEAR_LINE_AND_SHOW_CURSOR = "\r\x1b[K\x1b[?25h"
_POLL_SECONDS = 0.1
_LONGEST_STEP_SECONDS = 2.0


class _StandardInput:
    """A forked rank's `sys.stdin` is closed, but the file is still open. Nothing is read ahead, as the next line may be
    for another rank."""

    def readline(self) -> str:
        with open(0, "rb", buffering=0, closefd=False) as file:
            return file.readline().decode(errors="replace")


class Debugger(pdb.Pdb):
    def __init__(
        self,
        rank_info: RankInfo,
        store: dist.Store | None,
        excusing: Callable[[str], contextlib.AbstractContextManager[None]],
    ) -> None:
        own_input: Any = None if store is None else _StandardInput()
        super().__init__(stdin=own_input, nosigint=True)
        self.use_rawinput = store is None
        self._store, self._name, self._excusing = store, str(rank_info.rank), excusing
        self._hand_over: threading.Timer | None = None
        if rank_info.size > 1:
            self.prompt = f"(Pdb, rank {rank_info.rank}) "

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        if self._hand_over is not None:
            self._hand_over.cancel()
        self.stdout = getattr(sys.stdout, "rich_proxied_file", sys.stdout)  # past the progress bar
        with self._excusing("in the debugger"), contextlib.redirect_stdout(self.stdout):
            while self._store is not None and self._store.compare_set(_TURN, "", self._name) != self._name.encode():
                time.sleep(_POLL_SECONDS)
            try:
                self.stdout.write(_CLEAR_LINE_AND_SHOW_CURSOR * self.stdout.isatty())
                super().interaction(frame, traceback)
            finally:
                # A rank that steps keeps its turn, unless the step waits for the others.
                self._hand_over = threading.Timer(
                    _LONGEST_STEP_SECONDS if frame and sys.gettrace() else 0, self._end_turn
                )
                self._hand_over.daemon = True
                self._hand_over.start()

    def _end_turn(self) -> None:
        if self._store is not None:
            self._store.compare_set(_TURN, self._name, "")

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        try:
            return super().trace_dispatch(frame, event, arg)
        except bdb.BdbQuit:
            raise RunError("The debugger was quit, or had no input to read.") from None
