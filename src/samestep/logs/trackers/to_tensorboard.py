"""One event file for the whole run."""

import struct
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.summary.writer.record_writer import RecordWriter

from samestep.logs.trackers.entries import Entry, Marks
from samestep.logs.trackers.tracker import Tracker


class TensorBoard(Tracker):
    def open(self) -> Marks:
        folder = Path(self.settings.get("dir") or self.folder / "tensorboard")
        folder.mkdir(parents=True, exist_ok=True)
        origin = self.run_id[:12]  # it stays when a folder's run starts again with other settings
        self._file = (folder / f"events.out.tfevents.0.samestep-{origin}").open("ab")
        if self._file.tell() < self.marks.get("bytes", 0):
            self.marks = {}
        self._file.truncate(self.marks.get("bytes", 0))  # what a kill left unnoted is sent again
        self._file.seek(0, 2)
        self._writer = RecordWriter(self._file)
        if not self.marks:
            self._writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        return self.marks

    def send(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            event = Event(wall_time=time.time(), step=entry.step, summary=Summary(value=_values(entry)))
            self._writer.write(event.SerializeToString())
        self._file.flush()
        self.marks["bytes"] = self._file.tell()

    def close(self, status: str) -> None:
        self._file.close()


def _values(entry: Entry) -> list[Summary.Value]:
    if entry.kind == "scalars":
        return [Summary.Value(tag=name, simple_value=value) for name, value in entry.content.items()]
    if entry.kind == "text":  # TensorBoard reads Markdown, in which indented lines are shown as they are
        content = "\n".join(f"    {line}" for line in entry.content.splitlines()).encode()
        about = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
        tensor = TensorProto(dtype="DT_STRING", string_val=[content])
        return [Summary.Value(tag=f"text/{entry.name}", metadata=about, tensor=tensor)]
    if entry.kind == "image":
        png = entry.content.read_bytes()
        width, height = struct.unpack(">II", png[16:24])
        return [
            Summary.Value(tag=entry.name, image=Summary.Image(width=width, height=height, encoded_image_string=png))
        ]
    edges, counts = entry.content["edges"], entry.content["counts"]
    middles = [(low + high) / 2 for low, high in pairwise(edges)]
    total, squares = (sum(count * x**power for count, x in zip(counts, middles, strict=True)) for power in (1, 2))
    histogram = HistogramProto(
        min=edges[0],
        max=edges[-1],
        num=sum(counts),
        sum=total,
        sum_squares=squares,
        bucket_limit=edges[1:],
        bucket=counts,
    )
    return [Summary.Value(tag=entry.name, histo=histogram)]


TRACKER = TensorBoard
