"""Whether wrong labels show among the worst mistakes, and what `balance` does for a rare class.

python benchmarks/classification_labels.py {mistakes,balance} PHOTOS [key=value ...]

PHOTOS holds train/ and val/, each with a folder for each class. The settings go to `classification/small`.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import print_table

Rows = list[tuple[str, str]]


def labelled(folder: Path) -> Rows:
    return [(str(file), file.parent.name) for file in sorted(folder.glob("*/*"))]


def table(file: Path, rows: Rows) -> Path:
    with file.open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows([("file", "label"), *random.Random(0).sample(rows, len(rows))])
    return file


def train(out: Path, *settings: str) -> dict[str, float]:
    command = [sys.executable, "-m", "samestep", "train", "classification/small", *settings, "--out", str(out)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return json.loads((out / "summary.json").read_text())["val"]


def mistakes(photos: Path, work: Path, settings: list[str]) -> None:
    val, rng = labelled(photos / "val"), random.Random(0)
    classes = sorted({label for _, label in val})
    swapped = {file: rng.choice([name for name in classes if name != label]) for file, label in rng.sample(val, 10)}
    data = table(work / "train.csv", labelled(photos / "train"))
    val_data = table(work / "val.csv", list((dict(val) | swapped).items()))
    top1 = train(work / "folders", f"options.data={photos}", *settings)["top1"]
    train(work / "table", f"options.data={data}", f"options.val_data={val_data}", *settings)
    is_same = len({(work / run / "model.safetensors").read_bytes() for run in ("folders", "table")}) == 1
    worst = json.loads((work / "table" / "review" / "val.json").read_text())["pictures"][:20]
    found = sum(str(photos / picture["name"]) in swapped for picture in worst)
    print_table(
        ["top1", "Same bits from a table", "Of 10 swapped, among the worst 20"], [[f"{top1:.3f}", is_same, found]]
    )


def balance(photos: Path, work: Path, settings: list[str]) -> None:
    rows, results = labelled(photos / "train"), []
    rare = rows[0][1]
    kept = [row for row in rows if row[1] == rare][::20] + [row for row in rows if row[1] != rare]
    data = [f"options.data={table(work / 'train.csv', kept)}", f"options.val_data={photos / 'val'}"]
    for seed in range(3):
        runs = [
            train(work / f"{seed}-{on}", *data, f"seed={seed}", f"options.balance={on}", *settings)
            for on in (False, True)
        ]
        results.append([seed, *(f"{run[name]:.3f}" for name in (f"top1/{rare}", "top1") for run in runs)])
    print_table(["Seed", f"Recall of {rare}", "with balance", "top1", "with balance"], results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", choices=["mistakes", "balance"])
    parser.add_argument("photos", type=Path)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--out", type=Path, help="keep the runs in this folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (work := arguments.out or Path(scratch)).mkdir(parents=True, exist_ok=True)
        answer = mistakes if arguments.question == "mistakes" else balance
        answer(arguments.photos.resolve(), work, arguments.settings)


if __name__ == "__main__":
    main()
