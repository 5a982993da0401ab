"""A bounded cache of decoded samples, shared by the ranks and loader workers of one host.

It lives in a file that has no name, so nothing is left behind however a job ends. Nothing is evicted: every epoch reads
each sample once, and then no choice of what to keep does better than keeping what came first.
"""

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import pickle
import socket
import struct
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ParamSpec

import numpy as np
from numpy.typing import NDArray

from samestep.errors import InputError

if TYPE_CHECKING:
    from samestep.parallel.world import World

P = ParamSpec("P")

_HEAD = struct.Struct("<16sQQQ")  # the owner's token, the size, the end of the data, the number of entries
_SLOT = struct.Struct("<QQ16s")  # an entry's place, the length of its description, and its key: written last
_BYTES_FOR_EACH_SLOT = 1024
_LARGEST_ENTRY = 1 << 30  # one system call moves this much
_NAMESAKES: dict[str, list[Callable[..., Any]]] = {}


class SampleCache:
    """A hash table and the entries after it. They are read and written by system calls, and not mapped, so that the
    cache does not count as the memory of each process."""

    current: "SampleCache | None" = None

    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor, self._size = descriptor, size
        self._slots = max(size // _BYTES_FOR_EACH_SLOT, 2)
        self._thread_locks: dict[int, threading.Lock] = {}  # by process, as a fork may copy a held one

    @classmethod
    def create(cls, size: int, token: bytes) -> "SampleCache":
        if hasattr(os, "memfd_create"):
            cache = cls(os.memfd_create("samestep-cache"), size)
        else:
            with tempfile.TemporaryFile() as file:
                cache = cls(os.dup(file.fileno()), size)
        os.pwrite(cache._descriptor, _HEAD.pack(token, size, _HEAD.size + cache._slots * _SLOT.size, 0), 0)
        return cache

    @property
    def address(self) -> str:
        return f"/proc/{os.getpid()}/fd/{self._descriptor}"

    @classmethod
    def join(cls, address: str, token: bytes) -> "SampleCache | None":
        """None if the owner is out of reach, as in another container."""
        with contextlib.suppress(OSError):
            if "samestep-cache" in os.readlink(address):  # noqa: PTH115
                descriptor = os.open(address, os.O_RDWR)
                found, size, _, _ = _HEAD.unpack(os.pread(descriptor, _HEAD.size, 0).ljust(_HEAD.size, b"\0"))
                if found == token:
                    return cls(descriptor, size)
                os.close(descriptor)
        return None

    def close(self) -> None:
        os.close(self._descriptor)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._thread_locks.setdefault(os.getpid(), threading.Lock()):
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)  # the system frees it if its holder is killed
            try:
                yield
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def _find(self, key: bytes) -> tuple[int, int, int]:
        """The place of the key's slot, and what that holds: zeros if the key is absent."""
        number = int.from_bytes(key[:8])
        while True:
            slot = _HEAD.size + number % self._slots * _SLOT.size
            place, length, found = _SLOT.unpack(os.pread(self._descriptor, _SLOT.size, slot).ljust(_SLOT.size, b"\0"))
            if found == key:
                return slot, place, length
            if not any(found):
                return slot, 0, 0
            number += 1

    def get(self, key: bytes) -> NDArray[Any] | None:
        with self._locked():
            _, place, length = self._find(key)
        if not place:
            return None
        array = np.empty(*json.loads(os.pread(self._descriptor, length, place)))
        os.preadv(self._descriptor, [array.reshape(-1).view(np.uint8).data], place + length)
        return array

    def put(self, key: bytes, array: NDArray[Any]) -> None:
        description = json.dumps([array.shape, array.dtype.str]).encode()
        size = len(description) + array.nbytes
        with self._locked(), contextlib.suppress(OSError):  # without memory for it, the sample is not kept
            token, _, end, entries = _HEAD.unpack(os.pread(self._descriptor, _HEAD.size, 0))
            slot, is_present, _ = self._find(key)
            if is_present or end + size > self._size or 2 * entries >= self._slots or size > _LARGEST_ENTRY:
                return
            os.pwrite(self._descriptor, _HEAD.pack(token, self._size, end + size, entries + 1), 0)
            if os.pwritev(self._descriptor, [description, array.reshape(-1).view(np.uint8).data], end) == size:
                os.pwrite(self._descriptor, _SLOT.pack(end, len(description), key), slot)


@contextlib.contextmanager
def shared_cache(size: int, world: "World") -> Iterator[None]:
    """A collective. Trainers that are stepped in turn use the cache of the first."""
    if SampleCache.current is not None or size == 0:
        yield
        return
    token = world.broadcast(uuid.uuid4().bytes)
    cache = SampleCache.create(size, token) if world.rank_info.local_rank == 0 else None
    offer = world.from_first_on_host(f"cache/{token.hex()}/{socket.gethostname()}", cache and cache.address)
    if cache is None and offer is not None:
        cache = SampleCache.join(offer, token)
    cache = cache or SampleCache.create(size // world.rank_info.local_size, token)
    SampleCache.current = cache
    try:
        yield
    finally:
        SampleCache.current = None
        cache.close()


def cached(function: Callable[P, NDArray[Any]]) -> Callable[P, NDArray[Any]]:
    """Keep what `function` returns, for all of a host's processes, while a run lasts and the `cache` has room.

    It must return a NumPy array that follows from its arguments alone. Each call gets a copy of its own.
    """
    name = f"{function.__module__}.{getattr(function, '__qualname__', '<unnamed>')}"
    if "<" in name or hasattr(function, "__self__"):
        raise InputError(f"samestep.cached cannot tell what {name} depends on. Use a function at the top of a module.")
    # A decorator, or a notebook's cell that is run again, gives one name to different functions.
    if function not in (namesakes := _NAMESAKES.setdefault(name, [])):
        namesakes.append(function)
    number = namesakes.index(function)

    @functools.wraps(function)
    def through_cache(*args: P.args, **kwargs: P.kwargs) -> NDArray[Any]:
        cache, key = SampleCache.current, b""
        if cache is not None:
            key = hashlib.blake2b(pickle.dumps((name, number, args, kwargs)), digest_size=16).digest()
            if (array := cache.get(key)) is not None:
                return array
        made = function(*args, **kwargs)
        if not isinstance(made, np.ndarray) or made.dtype.kind not in "biufc":
            raise InputError(
                f"{name} is cached, so it must return a NumPy array of numbers, not {type(made).__name__}."
            )
        array = np.array(made, order="C")  # as the cache would give it
        if cache is not None:
            cache.put(key, array)
        return array

    return through_cache
