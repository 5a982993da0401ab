"""Counts what a piece of code asks of the null GPU."""

import contextlib
from dataclasses import dataclass, field


@dataclass
class Counts:
    """Of all threads of this process. The numbers are in the order of `Counter` in c/null_gpu.h."""

    launches: int = 0
    """Kernels, and copies and fills within the device."""
    host_waits: int = 0
    copies_to_device: int = 0
    copies_to_host: int = 0
    collectives: int = 0
    collective_bytes: int = 0
    waits_at: list[str] = field(default_factory=list)
    """The lines at which an operator waited. Explicit waits, and all under --no-values, are only counted."""


@contextlib.contextmanager
def counting():
    """Gives `Counts`, which are filled in when the block ends."""
    from gpu.null_gpu import library  # here, so that tests can import this file on any machine

    counts, before, num_places = Counts(), list(library.counts), len(library.waits_at)
    yield counts
    numbers = [now - earlier for now, earlier in zip(library.counts, before, strict=True)]
    vars(counts).update(vars(Counts(*numbers, library.waits_at[num_places:])))
