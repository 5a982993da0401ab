"""PyTorch's process-wide flags and autocast, and the errors that they cause."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from samestep.config.schema import Config
from samestep.errors import RunError

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(precision: str, device: torch.device) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    if precision not in _HALF_TYPES:
        return contextlib.nullcontext
    return functools.partial(torch.autocast, device.type, _HALF_TYPES[precision])


def anomaly_mode(config: Config) -> tuple[bool, bool] | None:
    """Whether to trace errors, and whether NaN is one. In fp16 it is how the loss scale finds its limit."""
    return (True, config.precision != "fp16") if config.detect_anomaly else None


class BackendFlags:
    """Threads, deterministic kernels and TF32. They hold in a run's own steps, and not in its caller's code."""

    def __init__(self, config: Config, threads: int, device: torch.device) -> None:
        self._threads, self._device, self._bitwise, self._compiles = threads, device, config.bitwise, config.compile
        self._tf32, self._benchmarks = config.tf32, False if config.bitwise else config.cudnn_benchmark
        self._anomaly = anomaly_mode(config)
        self._undo: list[Callable[[], object]] = []

    def set(self) -> None:
        if self._threads != torch.get_num_threads():
            self._undo.append(functools.partial(torch.set_num_threads, torch.get_num_threads()))
            torch.set_num_threads(self._threads)
        if self._bitwise and not torch.are_deterministic_algorithms_enabled():
            # The public function also imports the compiler, which takes seconds.
            self._undo.append(functools.partial(torch._C._set_deterministic_algorithms, False))
            torch._C._set_deterministic_algorithms(True)
            # Filling each new tensor with NaN only shows up code that reads it unwritten, and costs a pass.
            self._assign(torch.utils.deterministic, "fill_uninitialized_memory", False)
        if self._bitwise and (self._compiles or "torch._inductor.config" in sys.modules):
            from torch._inductor import config as inductor

            # Or timings would choose its reductions and its padding. PyTorch 2.9 has a flag only for the second.
            self._assign(
                inductor, *(("deterministic", True) if hasattr(inductor, "deterministic") else ("shape_padding", False))
            )
        if self._bitwise and self._device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        if self._benchmarks is not None:
            self._assign(torch.backends.cudnn, "benchmark", self._benchmarks)
        if self._anomaly is not None:
            before = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
            self._undo.append(functools.partial(torch.set_anomaly_enabled, *before))
            torch.set_anomaly_enabled(*self._anomaly)
        if self._tf32 is not None:
            self._set_tf32(self._tf32)

    def _set_tf32(self, allowed: bool) -> None:
        """PyTorch has two sets of flags. The older cannot be read once the user's code has made them disagree, but
        libraries still read it, so it is set wherever it can be put back."""
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        newer: list[Any] = [matmul, cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
        for holder in newer:
            self._undo.append(functools.partial(setattr, holder, "fp32_precision", holder.fp32_precision))
        for holder in (matmul, cudnn):
            with contextlib.suppress(RuntimeError):
                self._assign(holder, "allow_tf32", allowed)
        for holder in newer:
            holder.fp32_precision = "tf32" if allowed else "ieee"

    def _assign(self, holder: object, name: str, value: object) -> None:
        self._undo.append(functools.partial(setattr, holder, name, getattr(holder, name)))
        setattr(holder, name, value)

    def unset(self) -> None:
        while self._undo:
            self._undo.pop()()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        try:
            self.set()
            yield
        finally:
            self.unset()


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator: can't allocate" in str(
        error
    )


def explain_device_error(config: Config, error: Exception) -> Exception:
    """The errors from inside a pass that a setting causes, and that a setting cures."""
    first_line = next(iter(str(error).splitlines()), "")
    if is_out_of_memory(error):
        return RunError(
            f"Out of memory with micro_batch_size={config.micro_batch_size} and eval.batch_size="
            f"{config.eval.batch_size}: {first_line[:200]}\n"
            "Lower them (batch_size can stay), or use precision=bf16, activation_checkpointing, or sharding."
        )
    if "view size is not compatible" in first_line and config.memory_format != "as_built":
        error.add_note("If samestep made the convolutions channels-last: call reshape, or set memory_format=as_built.")
    operation, found, _ = first_line.partition(" does not have a deterministic implementation")
    if found and config.bitwise:
        return RunError(f"bitwise: true, but PyTorch has no deterministic {operation}. Avoid it, or set bitwise=false.")
    return error
