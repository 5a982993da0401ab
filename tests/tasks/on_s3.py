"""A mixture of shards in each format, from a folder or a URL."""

from pathlib import Path

import samestep
from harness import wait_until
from tasks import sampled, sharded


class Pausing(sampled.Task):
    def before_step(self):
        if self.step == 2 and Path("pause").exists():
            Path("pause").rename("paused")
            wait_until(lambda: not Path("paused").exists(), 200)


def build(files: str) -> samestep.Job:
    sources = {ending: sharded.shards(files, ending) for ending in ("tar", "parquet", "jsonl.zst")}
    return samestep.Job(Pausing(), samestep.Mixture(sources), sharded.shards(files, "tar.gz"))
