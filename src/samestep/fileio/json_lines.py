"""Log files of one strict JSON object a line."""

import contextlib
import json
import math
import mmap
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any


def strict(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    return [strict(item) for item in value] if isinstance(value, list | tuple) else value


def parse_line(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and line.endswith(b"\n") else None


def read_records(path: Path, containing: bytes = b"") -> Iterator[dict[str, Any]]:
    """Passes over a line that a kill has cut short."""
    if path.is_file():
        with path.open("rb") as file:
            yield from (record for line in file if containing in line and (record := parse_line(line)) is not None)


class JsonLines:
    """Unbuffered, so that a line is readable at once and survives a kill."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        self.expected_size = self.size()

    def append(self, record: dict[str, Any]) -> None:
        before = self.expected_size
        try:
            self._write(json.dumps(strict(record)).encode() + b"\n")
        except OSError:
            with contextlib.suppress(OSError):  # a full disk may take part of a line, which would spoil the next
                self._truncate(self.size() - (self.expected_size - before))
            raise

    def _write(self, data: bytes) -> None:
        while data:
            self.expected_size += (written := os.write(self.descriptor, data))
            data = data[written:]

    def _truncate(self, size: int) -> None:
        os.ftruncate(self.descriptor, size)
        self.expected_size = size

    def was_cut(self) -> bool:
        """By something else, since this was last asked."""
        expected, self.expected_size = self.expected_size, self.size()
        return self.expected_size < expected

    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def close(self) -> None:
        os.close(self.descriptor)

    def drop_tail(self, belongs: Callable[[dict[str, Any]], bool]) -> None:
        """Cut back to the last line that `belongs`. Reads from the end, so a long log costs nothing."""
        end = self.size()
        if end:
            with mmap.mmap(self.descriptor, end, access=mmap.ACCESS_READ) as content:
                while end:
                    start = content.rfind(b"\n", 0, end - 1) + 1
                    if (record := parse_line(content[start:end])) is not None and belongs(record):
                        break
                    end = start
        if end < self.size():
            self._truncate(end)

    def filter_tail(self, offset: int, belongs: Callable[[dict[str, Any]], bool]) -> None:
        """Of the lines from about `offset` on, keep those that belong."""
        if size := self.size():
            with mmap.mmap(self.descriptor, size, access=mmap.ACCESS_READ) as content:
                start = content.rfind(b"\n", 0, min(offset, size)) + 1
                tail = content[start:]
            lines = tail.splitlines(keepends=True)
            kept = b"".join(line for line in lines if (record := parse_line(line)) is not None and belongs(record))
            if kept != tail:
                self._truncate(start)
                self._write(kept)
