"""Shards as the `webdataset` and `datasets` packages write them, and jobs that train on them."""

import gzip
import io
import tarfile

import numpy as np
import torch

import samestep
from tasks import sampled
from tasks.sampled import SETTINGS, Numbers, Task, noisy

FILES = [range(40), range(40, 40), range(40, 47), range(47, 95)]


def tokens(number):
    return [number + 1] * (number * 7 % 11 + 1) + [0]


def write_tar(path, members, **options):
    with tarfile.open(path, "w", **options) as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def write_all(folder):
    import datasets
    import pyarrow
    import webdataset

    datasets.disable_progress_bars()
    for part, numbers in enumerate(FILES):
        for name in (f"{part}.tar", f"{part}.tar.gz"):
            with webdataset.TarWriter(str(folder / name)) as writer:
                for number in numbers:
                    writer.write(
                        {"__key__": f"a.b/{number:03d}", "number": str(number).encode(), "seg.txt": "é" * number}
                    )
        features = datasets.Features(number=datasets.Value("int64"), input_ids=datasets.List(datasets.Value("int32")))
        table = datasets.Dataset.from_dict({"number": [*numbers], "input_ids": [*map(tokens, numbers)]}, features)
        table.to_parquet(folder / f"{part}.parquet", batch_size=9)
        table.to_json(folder / f"{part}.jsonl")
        (folder / f"{part}.jsonl.gz").write_bytes(gzip.compress(lines := (folder / f"{part}.jsonl").read_bytes()))
        (folder / f"{part}.jsonl.zst").write_bytes(pyarrow.compress(lines, "zstd", asbytes=True))
        flat = np.array([token for number in numbers for token in tokens(number)], np.uint16)
        flat.tofile(folder / f"{part}.bin")
        np.save(folder / f"{part}.npy", flat)
    return folder


def by_number(sample):
    return noisy(int(sample["number"]))


def by_rows(rows):
    sums = [[(row["input_ids"] * (row["position_ids"] + 1)).sum(), row["labels"].float().mean() / 100] for row in rows]
    return torch.tensor(sums)


def shards(folder, ending, transform=by_number, **options):
    return samestep.Shards(f"{folder}/*.{ending}", transform, **options)


def packed_mixture(folder):
    sources = {"a": shards(folder, "jsonl.zst", None), "b": shards(folder, "bin", None, dtype="uint16", eos=0)}
    return samestep.Mixture({name: samestep.Packed(own, 16) for name, own in sources.items()}, {"a": 3, "b": 1})


def from_webdataset(folder):
    import webdataset

    files = sorted(map(str, folder.glob("[023].tar")))
    return webdataset.WebDataset(files, shardshuffle=3, seed=1, detshuffle=True).map(by_number)


def from_datasets(folder, shuffled=True):
    import datasets

    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # or it waits five seconds whenever an iterator ends
    files = sorted(map(str, folder.glob("[023].parquet")))
    stream = datasets.IterableDataset.from_parquet(files)
    return stream.shuffle(seed=1, buffer_size=8) if shuffled else stream


def collated(samples):
    return torch.stack([by_number(sample) for sample in samples])


def both(data, **more):
    return {"train": data, "val": data, **more}


SMALL_BLOCKS = {"shuffle": {"block": 6, "window": 2}}
CASES = {
    "tar": lambda folder: (both(shards(folder, "tar")), SMALL_BLOCKS),
    "parquet": lambda folder: (both(shards(folder, "parquet", cache_size="4kB")), {}),
    "compressed": lambda folder: ({"train": shards(folder, "tar.gz"), "val": shards(folder, "jsonl.gz")}, {}),
    "weighted": lambda folder: (both(shards(folder, "jsonl"), sample_weights=np.arange(95) % 4), SMALL_BLOCKS),
    "sorted_blocks": lambda folder: (
        both(shards(folder, "jsonl"), sort_key=lambda index: index % 5),
        {"sort_window": 3},
    ),
    "packed": lambda folder: (both(samestep.Packed([*map(tokens, range(95))], 12), collate=by_rows), {}),
    "mixture_of_packed": lambda folder: (both(packed_mixture(folder), collate=by_rows), {}),
}
STREAMS = {
    "webdataset": lambda folder: ({"train": from_webdataset(folder), "val": Numbers(5)}, {}),
    "datasets": lambda folder: (both(from_datasets(folder), collate=collated), {}),
    "datasets_in_order": lambda folder: (both(from_datasets(folder, shuffled=False), collate=collated), {}),
}


def build(name, folder):
    if name in sampled.CASES:
        return sampled.build(name, folder)
    job, settings = (CASES | STREAMS)[name](folder)
    return samestep.Job(Task(), **job), SETTINGS | settings
