"""Random streams as functions of the seed and a position in the run, never of a rank or a worker.

What is derived here decides every run's result: changing it would break the resume of stored runs.
"""

import hashlib
import random
import struct
from typing import Any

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


class CallersGenerators:
    """The global generators' states, which a trainer borrows. It seeds them before each use, so it needs none kept."""

    def __init__(self, device: torch.device) -> None:
        self._torch = [torch.default_generator]
        self._torch += [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
        self._own_numpy = np.random.MT19937(0)
        self._is_taken = False
        self._whole_numpy_state: Any = None

    def take(self) -> None:
        if not self._is_taken:
            self._is_taken = True
            self._states = [generator.get_state() for generator in self._torch]
            self._python, self._numpy = random.getstate(), np.random.mtrand.get_bit_generator()
            np.random.mtrand.set_bit_generator(self._own_numpy)  # far quicker than a copy of its state

    def hand_back(self) -> None:
        if self._is_taken:
            self._is_taken = False
            for generator, state in zip(self._torch, self._states, strict=True):
                generator.set_state(state)
            random.setstate(self._python)
            np.random.mtrand.set_bit_generator(self._numpy)
            if self._whole_numpy_state is not None:
                np.random.set_state(self._whole_numpy_state)
                self._whole_numpy_state = None

    def __enter__(self) -> "CallersGenerators":
        # Changing NumPy's bit generator drops the second of a pair of normal numbers, which its state still has.
        self._whole_numpy_state = np.random.get_state(legacy=False)
        self.take()
        return self

    def __exit__(self, *error: object) -> None:
        self.hand_back()
