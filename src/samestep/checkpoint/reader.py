"""A checkpoint as all processes read it: one has the files, and the others need not see them."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samestep.checkpoint.encoding import Encoded
from samestep.checkpoint.tensor_file import TensorReader
from samestep.checkpoint.unread import unread_if_large
from samestep.checkpoint.weights import explaining_damage
from samestep.parallel.world import World

_CHUNK_BYTES = 32 << 20


class CheckpointReader:
    def __init__(self, world: World, files: dict[str, Path], source: int) -> None:
        self._world, self._source = world, source
        self._files = files if world.rank == source else {}

    def read(
        self, part: str, keep: Callable[[str, Tensor], Tensor] = lambda key, tensor: tensor
    ) -> dict[str, Any] | None:
        """A collective. Tensors arrive a few at a time, and `keep` may cut each down to this process's share."""
        world, reader = self._world, None
        with contextlib.ExitStack() as stack:
            with world.together():
                if part in self._files:
                    with explaining_damage(self._files[part]):
                        reader = stack.enter_context(TensorReader(self._files[part]))
            if (
                outline := world.broadcast((reader.structure, reader.layout) if reader else None, self._source)
            ) is None:
                return None
            structure, layout = outline
            kept: dict[str, Tensor] = {}
            chunk: dict[str, Tensor] = {}
            size = 0
            for key, (shape, dtype) in layout.items():
                chunk[key] = reader.read(key) if reader else torch.empty(shape, dtype=dtype)
                size += chunk[key].nbytes
                if size >= _CHUNK_BYTES or len(kept) + len(chunk) == len(layout):
                    world.broadcast_tensors(list(chunk.values()), self._source)
                    kept |= {key: keep(key, tensor) for key, tensor in chunk.items()}
                    chunk, size = {}, 0
        return Encoded(structure, kept).decode()

    def read_lazily(self, part: str) -> dict[str, Any] | None:
        """A collective, and so is each use of a tensor that is `Unread`."""
        world, reader = self._world, None
        with world.together():
            if part in self._files:
                with explaining_damage(self._files[part]), TensorReader(self._files[part]) as reader:
                    pass
        if (outline := world.broadcast((reader.structure, reader.layout) if reader else None, self._source)) is None:
            return None
        structure, layout = outline

        def fetch(key: str) -> Tensor:
            tensor = torch.empty(layout[key][0], dtype=layout[key][1])
            with world.defer_errors():
                tensor = reader.read(key) if reader else tensor
            world.broadcast_tensors([tensor], self._source)
            return tensor

        tensors = {key: unread_if_large(key, *entry, functools.partial(fetch, key)) for key, entry in layout.items()}
        world.raise_failures()
        return Encoded(structure, tensors).decode()
