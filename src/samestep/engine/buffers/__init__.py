"""Buffers that change in a forward pass, in a way that does not depend on who computes which micro-batch.

Every micro-batch starts from the same buffers. What it changed is taken, the buffers are put back, and after the
all-reduce the changes are combined and committed. `buffers.py` does that with the help of the other three files.
"""

from samestep.engine.buffers.buffers import BufferChanges, Buffers

__all__ = ["BufferChanges", "Buffers"]
