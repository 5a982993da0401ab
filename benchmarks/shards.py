"""What `Shards`, `Packed` and `sort_window` cost and save. Needs `webdataset` and `datasets`.

Usage: python benchmarks/shards.py [speed] [resuming] [scale] [bytes] [padding]
"""

import gzip
import itertools
import json
import multiprocessing
import os
import re
import shutil
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow.parquet
import torch
import webdataset
from measuring import forget_peak_memory, memory_mb, print_table, quiet, spread

import samestep

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from file_server import serving

ROUNDS, BATCH = 5, 256
FORK = multiprocessing.get_context("fork")


class Counting(samestep.Task):
    """Next to no work. A batch is its samples' lengths."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.tokens = self.padded = 0

    def loss(self, lengths: torch.Tensor) -> torch.Tensor:
        self.tokens, self.padded = self.tokens + int(lengths.sum()), self.padded + int(lengths.max()) * len(lengths)
        return self.weight.sum()


def lengths(samples: list[Any]) -> torch.Tensor:
    return torch.tensor(list(map(len, samples)))


def trainer(data: Any, out: Path, job: dict[str, Any] | None = None, **settings: Any) -> samestep.Trainer:
    usual = {"batch_size": BATCH, "workers": 0, "threads": 1, "device": "cpu", "optimizer": {"name": "sgd", "lr": 0.1}}
    job = {"task": Counting(), "train": data, "collate": lengths} | (job or {})
    return samestep.Trainer(samestep.Job(**job), usual | settings, out)


def write_files(folder: Path, files: int, samples: int, size: int) -> None:
    """Random bytes, which compress as badly as JPEGs do."""
    folder.mkdir()
    for part in range(files):
        images = [row.tobytes() for row in np.random.default_rng(part).integers(0, 256, (samples, size), np.uint8)]
        with webdataset.TarWriter(str(folder / f"{part:02d}.tar"), encoder=False) as writer:
            for number, image in enumerate(images):
                writer.write({"__key__": f"{part}-{number}", "jpg": image, "cls": b"%d" % number})
        table = pyarrow.table({"jpg": images, "cls": range(samples)})
        pyarrow.parquet.write_table(table, folder / f"{part:02d}.parquet", row_group_size=min(1000, 2**22 // size))


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def plain_epoch(stream: Any) -> None:
    task, samples = Counting(), iter(stream)
    optimizer = torch.optim.SGD(task.parameters(), 0.1)
    for number, batch in enumerate(iter(lambda: list(itertools.islice(samples, 32)), []), 1):
        task.loss(lengths(batch)).backward()
        if number % (BATCH // 32) == 0:
            optimizer.step()
            optimizer.zero_grad()


def speed(folder: Path) -> None:
    """A whole run of one epoch, its cache empty but for the index, against a plain loop over their stream."""
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # or it would idle for five seconds at each end
    rows = []
    for samples, size in ((2048, 1000), (256, 100_000)):
        write_files(place := folder / str(size), 8, samples, size)
        for ending, peer in (("tar", "webdataset"), ("tar", "datasets"), ("parquet", "datasets")):
            files, ratios, rates = sorted(map(str, place.glob(f"*.{ending}"))), [], []
            if peer == "webdataset":
                stream = webdataset.WebDataset(files, shardshuffle=8).shuffle(1000)
            else:
                kind = "webdataset" if ending == "tar" else ending
                stream = datasets.load_dataset(kind, data_files=files, split="train", streaming=True)
                stream = stream.decode(False).shuffle(seed=0, buffer_size=1000)
            for _ in range(ROUNDS + 1):
                for used in (folder / "run", folder / "samestep" / "shards" / "parts"):
                    shutil.rmtree(used, ignore_errors=True)
                ours = seconds(trainer(samestep.Shards(files), folder / "run").fit)
                ratios.append(seconds(lambda stream=stream: plain_epoch(stream)) / ours)
                rates.append(8 * samples / ours)
            rows.append(
                (f"{ending}, {size // 1000} kB", peer, f"{statistics.median(rates[1:]):,.0f}", spread(ratios[1:], 2))
            )
    print_table(("Files, and a sample's size", "Against", "Samples a second", "Ratio"), rows)


def resuming(folder: Path) -> None:
    """From building the job to the end of its first step, with an empty cache."""
    write_files(place := folder / "resuming", 16, 2560, 1000)
    rows = []
    for ending in ("tar", "parquet"):

        def first_step(stored: Path, ending: str = ending) -> float:
            for used in (folder / "run", folder / "samestep" / "shards" / "parts"):
                shutil.rmtree(used, ignore_errors=True)
            shutil.copytree(stored, folder / "run") if stored.exists() else None
            start = time.perf_counter()
            next(steps := trainer(samestep.Shards(f"{place}/*.{ending}"), folder / "run").steps())
            took = time.perf_counter() - start
            steps.close()
            return took

        trainer(samestep.Shards(f"{place}/*.{ending}"), folder / ending).fit(stop_at=144)
        times = [(first_step(folder / "none"), first_step(folder / ending)) for _ in range(ROUNDS + 1)][1:]
        rows.append(
            (ending, f"{1e3 * statistics.median(a for a, _ in times):.0f}", spread([b / a for a, b in times], 2))
        )
    print_table(("Files", "A start at 0 (ms)", "Resuming at 90%, as a ratio"), rows)


def _measure_scale(make: Callable[[], Any], out: Path, steps: int) -> tuple[float, float]:
    results = FORK.SimpleQueue()

    def run() -> None:
        shutil.rmtree(out, ignore_errors=True)
        forget_peak_memory()
        before = memory_mb("VmRSS")
        stamps = [time.perf_counter() for _ in trainer(make(), out, steps=steps).steps()]
        results.put((memory_mb("VmHWM") - before, statistics.median(np.diff(stamps))))

    (process := FORK.Process(target=run)).start()
    process.join()
    assert process.exitcode == 0
    return results.get()


def scale(folder: Path) -> None:
    """The peak memory of a process of its own, once the index exists."""
    (place := folder / "scale").mkdir()
    for part in range(100):
        (place / f"{part:02d}.jsonl").write_bytes(b"[%d, 1, 2]\n" % part * 100_000)
        np.tile(np.array([part + 1] * 7 + [0], np.uint8), 100_000).tofile(place / f"{part:02d}.bin")
    kinds = {
        "`Shards` of JSONL": lambda first: samestep.Shards(f"{place}/{first}?.jsonl"),
        "`Packed` of token files": lambda first: samestep.Packed(
            samestep.Shards(f"{place}/{first}?.bin", dtype="uint8", eos=0), 16
        ),
    }
    rows = []
    for name, make in kinds.items():
        rounds = [
            [_measure_scale(lambda make=make, first=first: make(first), folder / "run", 40) for first in "0?"]
            for _ in range(ROUNDS + 1)
        ][1:]
        growth = [(large[0] - small[0]) / 9 for small, large in rounds]
        rows.append((name, spread(growth, 1), spread([large[1] / small[1] for small, large in rounds], 2)))
    print_table(("Ten million samples against one", "More bytes a sample", "A step's time, as a ratio"), rows)


def _as_host(rank: int, port: int, make: Callable[[], Any], folder: Path) -> None:
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "4", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "XDG_CACHE_HOME": str(folder / str(rank))}
    trainer(make(), folder / "run").fit()


def fetched_bytes(folder: Path) -> None:
    """Four processes, each with a cache of its own, and one of them with the index."""
    write_files(place := folder / "served", 16, 512, 20_000)
    for part, rows in enumerate(np.random.default_rng(0).integers(1, 50_000, (32, 250, 100))):
        (place / f"{part}.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows.tolist())).encode(), 1))
    table = []
    with serving(place) as server:
        kinds = {
            "tar": lambda: samestep.Shards(f"{server.url}/*.tar"),
            "parquet": lambda: samestep.Shards(f"{server.url}/*.parquet"),
            "gz": lambda: samestep.Mixture({"a": samestep.Packed(samestep.Shards(f"{server.url}/*.jsonl.gz"), 128)}),
        }
        for ending, make in kinds.items():
            (hosts := folder / f"hosts-{ending}").mkdir()
            os.environ["XDG_CACHE_HOME"] = str(hosts / "0")
            len(make())
            shutil.rmtree(hosts / "0" / "samestep" / "shards" / "parts", ignore_errors=True)
            server.sent.clear()
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            ranks = [FORK.Process(target=_as_host, args=(rank, port, make, hosts)) for rank in range(4)]
            for action in (FORK.Process.start, FORK.Process.join):
                list(map(action, ranks))
            assert not any(rank.exitcode for rank in ranks)
            whole = sum(file.stat().st_size for file in place.glob(f"*.{ending}"))
            name = "`Mixture` of `Packed` of .jsonl.gz" if ending == "gz" else ending
            table.append((name, f"{whole / 1e6:.0f}", f"{sum(server.sent) / whole:.2f}"))
    print_table(("Files", "MB", "Fetched by four hosts in an epoch, as a ratio"), table)


def padding(folder: Path) -> None:
    """On PyTorch's docstrings, with a token for each word or sign, cut at 512. A batch of 32 is one micro-batch."""
    sources = (file.read_text("utf-8") for file in sorted(Path(torch.__file__).parent.rglob("*.py")))
    texts = itertools.islice((text for source in sources for text in re.findall(r'(?s)"""(.*?)"""', source)), 16_000)
    documents = [[1] * min(count, 512) for text in texts if (count := len(re.findall(r"\w+|\S", text)))]
    for part in range(4):
        (folder / f"texts-{part}.jsonl").write_text("\n".join(map(json.dumps, documents[part::4])))
    shards, rows = samestep.Shards(folder / "texts-*.jsonl"), []
    sizes = [len(document) for part in range(4) for document in documents[part::4]]
    for window in (None, 50, 200):
        job = {"task": (task := Counting()), "sort_key": sizes.__getitem__ if window else None}
        trainer(shards, folder / f"sorted-{window}", job, batch_size=32, sort_window=window).fit()
        rows.append(
            (f"`sort_window: {window} steps`" if window else "Shuffled", f"{1 - task.tokens / task.padded:.1%}")
        )
    for length in (512, 2048):
        rows.append((f"`Packed` to {length}", f"{1 - sum(sizes) / len(samestep.Packed(shards, length)) / length:.2%}"))
    print_table((f"{len(sizes):,} texts, of median length {statistics.median(sizes):.0f}", "Padding"), rows)


if __name__ == "__main__":
    parts = {"speed": speed, "resuming": resuming, "scale": scale, "bytes": fetched_bytes, "padding": padding}
    quiet()
    datasets.disable_progress_bars()
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["XDG_CACHE_HOME"] = scratch
            parts[part](Path(scratch))
