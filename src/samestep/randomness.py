"""Random streams as functions of the seed and a position in the run, never of a rank or a worker.

What is derived here decides every run's result: changing it would break the resume of stored runs.
"""

import hashlib
import random
import struct

import numpy as np
import torch


def derive(seed: int, *position: int | str) -> tuple[int, int, int, int]:
    """Four independent 64-bit words for this position."""
    key = "/".join(map(str, (seed, *position))).encode()
    return struct.unpack("<4Q", hashlib.blake2b(key, digest_size=32).digest())


def seed_generators(seed: int, *position: int | str, device: torch.device | None = None) -> None:
    """Seed PyTorch, NumPy and Python. Each gets its own word, as all three run the same algorithm."""
    for_torch, for_numpy, for_python, for_device = derive(seed, *position)
    torch.default_generator.manual_seed(for_torch)  # torch.manual_seed visits every backend, and is far slower
    np.random.seed(for_numpy & 0xFFFFFFFF)
    random.seed(for_python)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(for_device)


def seed_for_build(seed: int) -> None:
    """The plain seed, so that a recipe builds what it would after `torch.manual_seed(seed)` in a script."""
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
