"""The variables of the preloaded library, and those that go with them. Only for a process on the null GPU."""

import contextlib
import ctypes

_library = ctypes.CDLL("libcuda.so.1")

LAUNCHES, HOST_WAITS = 0, 1
counts = (ctypes.c_long * 6).in_dll(_library, "null_gpu_counts")
has_values = ctypes.c_bool.in_dll(_library, "null_gpu_has_values")
waits_at = []
"""For each operator that made the host wait, its name and the line that called it."""


@contextlib.contextmanager
def dry_run():
    """This thread's copies and fills are counted, and leave the device's memory as it is."""
    _library.null_gpu_set_dry_run(True)
    try:
        yield
    finally:
        _library.null_gpu_set_dry_run(False)


def fail_a_device_side_assert():
    """As a label out of range does. CUDA is then of no more use to this process."""
    ctypes.c_int.in_dll(_library, "null_gpu_sticky_error").value = 710  # cudaErrorAssert
