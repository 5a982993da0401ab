"""PyTorch's process-wide switches, set for a run and put back afterwards."""

import contextlib
import os
from collections.abc import Iterator

import torch

from samestep.config.schema import Config
from samestep.errors import RunError


@contextlib.contextmanager
def kernel_settings(threads: int, config: Config, device: torch.device) -> Iterator[None]:
    bitwise = config.bitwise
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
        if device.type == "cuda" and bitwise:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            _set(undo, torch.backends.cudnn, "benchmark", False)
        if config.tf32 is not None:
            _set(undo, torch.backends.cuda.matmul, "allow_tf32", config.tf32)
            _set(undo, torch.backends.cudnn, "allow_tf32", config.tf32)
        yield


class Switches:
    """Keeps a run's switches in force in its own steps alone, when other code runs between them."""

    def __init__(self, threads: int, config: Config, device: torch.device) -> None:
        self._settings = (threads, config, device)
        self._undo = contextlib.ExitStack()

    def set(self) -> None:
        threads, config, _ = self._settings
        if config.bitwise or config.tf32 is not None or threads != torch.get_num_threads():
            self._undo.enter_context(kernel_settings(*self._settings))

    def unset(self) -> None:
        self._undo.close()


def explain_device_error(error: Exception, config: Config) -> Exception:
    """The errors from inside a pass that a setting causes, and that a setting cures."""
    first_line = next(iter(str(error).splitlines()), "")
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator: can't allocate" in first_line:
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


def _set(undo: contextlib.ExitStack, holder: object, name: str, value: object) -> None:
    undo.callback(setattr, holder, name, getattr(holder, name))
    setattr(holder, name, value)
