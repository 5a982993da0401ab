"""Python's garbage collector takes a sixth of the time of importing PyTorch and its libraries, and frees nothing."""

import contextlib
import gc
from collections.abc import Iterator

_OBJECTS_BETWEEN_COLLECTIONS = 200_000


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    earlier = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _OBJECTS_BETWEEN_COLLECTIONS:  # the imported code may have set its own
            gc.set_threshold(earlier[0])


@contextlib.contextmanager
def importing_libraries() -> Iterator[None]:
    """No later collection looks at what exists by the end, so this is for before any of the user's code runs."""
    with collecting_rarely():
        yield
        gc.freeze()
