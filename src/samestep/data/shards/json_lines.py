"""JSONL: each line that is not blank is a sample."""

import json
from array import array
from typing import Any

from samestep.data.shards.shard import Found, RangeReader, Shard, buffered
from samestep.errors import SampleError


class JsonLinesShard(Shard):
    def _scan(self, file: RangeReader, size: int) -> Found:
        """Where there are blank lines, the samples' line numbers follow their offsets."""
        starts, numbers, position = array("q"), array("q"), 0
        for number, line in enumerate(buffered(file), 1):
            if not line.isspace():
                starts.append(position)
                numbers.append(number)
            position += len(line)
        samples = len(starts)
        has_blanks = samples > 0 and numbers[-1] != samples
        starts.append(size)
        return Found(samples, starts + numbers if has_blanks else starts, details={"has_blanks": has_blanks})

    def _sample(self, number: int) -> Any:
        try:
            sample = json.loads(self._bytes(number).rstrip())
        except (ValueError, RecursionError) as error:
            detail = f"{error.msg} at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            raise SampleError(self.locate(number), f"the line is not JSON: {detail}") from None
        return self._chosen(number, sample) if isinstance(sample, dict) else sample

    def locate(self, number: int) -> str:
        if number >= (found := self._details["found"]):
            return f"{self.file.url}, after its last whole line"
        line = self._number_at(found + 1 + number) if self._details["has_blanks"] else number + 1
        return f"{self.file.url}, line {line}"
