"""Whether `classification/small` learns as well from shards that are sorted by class as from their folder.

Usage: python benchmarks/sorted_shards.py PHOTOS OUT [shards] [folder]     PHOTOS has train/ and val/.
"""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import webdataset

SAMPLES_IN_A_FILE = 200


def write_shards(photos: Path, out: Path) -> None:
    for split in ("train", "val"):
        with webdataset.ShardWriter(
            f"{out}/{split}-%02d.tar", maxcount=SAMPLES_IN_A_FILE, verbose=0, mtime=0
        ) as writer:
            for number, file in enumerate(sorted((photos / split).glob("*/*"))):
                writer.write({"__key__": f"{number:06d}", "jpg": file.read_bytes(), "cls": file.parent.name.encode()})


def main(photos: str, folder: str, *kinds: str) -> None:
    (out := Path(folder).absolute()).mkdir(parents=True, exist_ok=True)
    write_shards(Path(photos), out)
    arguments = {
        "shards": [
            *(f"options.data={out}/train-*.tar", f"options.val_data={out}/val-*.tar"),
            *("shuffle.block=10", "shuffle.window=16"),
        ],
        "folder": [f"options.data={photos}"],
    }
    for kind in kinds or arguments:
        scores = []
        for seed in range(3):
            command = ["samestep", "train", "classification/small", *arguments[kind], f"seed={seed}"]
            subprocess.run([sys.executable, "-m", *command, "--out", run := out / f"{kind}-{seed}"], check=True)
            scores.append(json.loads((run / "summary.json").read_text())["val"]["top1"])
        print(
            f"{kind}: top1 {statistics.mean(scores):.3f} ({', '.join(f'{score:.3f}' for score in scores)})", flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
