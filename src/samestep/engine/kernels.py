"""PyTorch's process-wide switches, set for a run and put back afterwards."""

import contextlib
import os
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def kernel_settings(threads: int, bitwise: bool, device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if threads != torch.get_num_threads():
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if bitwise and not torch.are_deterministic_algorithms_enabled():
            # The public function also imports the compiler, which takes seconds.
            undo.callback(torch._C._set_deterministic_algorithms, False)
            torch._C._set_deterministic_algorithms(True)
            # Filling each new tensor with NaN only shows up code that reads it unwritten, and costs a pass.
            _set(undo, torch.utils.deterministic, "fill_uninitialized_memory", False)
        if device.type == "cuda":
            if bitwise:
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
                _set(undo, torch.backends.cudnn, "benchmark", False)
        yield


def _set(undo: contextlib.ExitStack, holder: object, name: str, value: object) -> None:
    undo.callback(setattr, holder, name, getattr(holder, name))
    setattr(holder, name, value)
