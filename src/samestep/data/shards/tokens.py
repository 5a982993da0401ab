"""Flat files of token ids, raw or in NumPy's format, cut every `length` tokens or after each `eos`."""

import io
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from samestep.data.shards.shard import Found, RangeReader, Shard
from samestep.errors import InputError

_TOKENS_AT_A_TIME = 1 << 22


class TokenShard(Shard):
    @property
    def is_read_through(self) -> bool:  # type: ignore[override]
        return self._options.eos is not None

    def _scan(self, file: RangeReader, size: int) -> Found:
        length, eos = self._options.length, self._options.eos
        if length is None and eos is None:
            raise InputError(f"{self.file.url} holds tokens. Tell Shards where a sample ends: length=1024, or eos=ID.")
        dtype, first, promised = self._layout(file)
        tokens, rest = divmod(size - first, dtype.itemsize)
        if length is not None:
            samples, body = tokens // length, b""
        else:
            ends = [np.zeros(1, np.int64)]
            file.seek(first)
            for start in range(0, tokens, _TOKENS_AT_A_TIME):
                ids = np.frombuffer(file.read(min(_TOKENS_AT_A_TIME, tokens - start) * dtype.itemsize), dtype)
                ends.append(start + 1 + np.flatnonzero(ids == eos))
            edges = np.unique(np.concatenate([*ends, [tokens]]))
            samples, body = len(edges) - 1, (first + edges * dtype.itemsize).tobytes()
        details = {"dtype": dtype.str, "first": first}
        if rest or tokens < promised:
            reason = f"the file is cut short, or its tokens are not {dtype.name}"
            return Found(max(samples, 1), body or bytes(8), {reason: [max(samples - 1, 0)]}, details)
        return Found(samples, body, details=details)

    def _layout(self, file: RangeReader) -> tuple[np.dtype[Any], int, int]:
        """The tokens' type, the first one's byte, and how many the header promises."""
        head = io.BytesIO(file.read(4096))
        if not head.getvalue().startswith(npy.MAGIC_PREFIX):
            if self._options.dtype is None:
                raise InputError(f"{self.file.url} does not say how wide its tokens are. Tell Shards: dtype='uint16'.")
            return np.dtype(self._options.dtype), 0, 0
        try:
            read_header = npy.read_array_header_1_0 if npy.read_magic(head) == (1, 0) else npy.read_array_header_2_0
            shape, is_by_columns, dtype = read_header(head)
        except ValueError as error:
            raise InputError(f"Cannot read the header of {self.file.url}: {error}") from None
        if dtype.kind not in "iu" or is_by_columns:
            raise InputError(f"{self.file.url} must hold whole numbers row by row to be tokens, and has {dtype.name}.")
        return dtype, head.tell(), int(np.prod(shape))

    def _offset(self, number: int) -> int:
        if (length := self._options.length) is None:
            return self._number_at(number)
        return self._details["first"] + number * length * np.dtype(self._details["dtype"]).itemsize

    def _sample(self, number: int) -> dict[str, Any]:
        return {"input_ids": np.frombuffer(self._bytes(number), self._details["dtype"]).astype(np.int64)}

    def lengths(self) -> NDArray[np.int32]:
        """Each sample's tokens, without reading them. For a file without faults."""
        if (length := self._options.length) is not None:
            return np.full(self.samples, length, np.int32)
        edges = np.frombuffer(self.index.body(0, 8 * (self.samples + 1)), np.int64)
        return (np.diff(edges) // np.dtype(self._details["dtype"]).itemsize).astype(np.int32)
