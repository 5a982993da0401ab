"""The small presets through the real command, on two processes.

python benchmarks/presets.py scores [NAME ...] [--seeds 0 1 2]    whole runs
python benchmarks/presets.py release [NAME ...] [--rounds 5]      a step, and a run's steps, beside the first release's
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from contenders.works import DATA
from measuring import events, print_table, spread

from samestep.recipes.climate.synthetic import write_set

ROOT, RELEASE = Path(__file__).resolve().parents[1], "afef389"
# Its folder of data, and the scores to show.
PRESETS = {
    "classification": ("photos", "top1"),
    "segmentation": ("streets", "miou", "pixel_accuracy"),
    "climate": (None, "iou"),
    "forecasting": ("argoverse1", "minfde_k", "minade_k", "mr_k", "brier_fde_k", "minfde_1"),
    "super-resolution": ("super-resolution/T91", "psnr", "ssim"),
    "esrgan": ("super-resolution/T91", "psnr", "ssim"),
    "diffusion": ("photos", "loss", "frechet"),
    "audio-quantizer": ("audio/recordings", "mse", "relative_mse", "codes_used", "perplexity"),
    "byol": ("photos", "knn", "linear"),
}
SLOWEST = ("segmentation", "byol", "climate", "audio-quantizer", "forecasting")


def data_settings(name: str, seed: int, scratch: Path) -> list[str]:
    if (folder := PRESETS[name][0]) is None:
        if not (made_up := scratch / f"weather-{seed}").exists():
            write_set(made_up, {"train": 256, "validation": 32}, (64, 96), seed)
        return [f"options.data={made_up}"]
    settings = [f"options.data={DATA / folder}"]
    if folder.startswith("super-resolution"):
        settings.append(f"options.val_data={DATA / 'super-resolution/Set5/HR'}")
    if name == "esrgan":  # every seed starts from the same first stage
        if not (first := sorted(scratch.glob("super-resolution-*"))):
            sys.exit("esrgan starts from super-resolution's weights: name that before it, or give --out.")
        settings.append(f"options.networks.generator.weights={first[0]}")
    return settings


def train(name: str, settings: list[str], out: Path, source: Path = ROOT / "src") -> dict[str, Any]:
    command = [sys.executable, "-m", "samestep", "train", f"{name}/small", *settings, "device=cpu", "--nproc", "2"]
    started, environment = time.perf_counter(), os.environ | {"PYTHONPATH": str(source)}
    done = subprocess.run([*command, "--out", out], capture_output=True, text=True, env=environment)
    if done.returncode not in (0, 75):
        sys.exit(done.stdout + done.stderr)
    return json.loads((out / "summary.json").read_text()) | {"seconds": time.perf_counter() - started}


def scores(name: str, seeds: list[int], scratch: Path) -> None:
    rows, shown = [], PRESETS[name][1:]
    for seed in seeds:
        run = train(name, [*data_settings(name, seed, scratch), f"seed={seed}"], scratch / f"{name}-{seed}")
        rows.append([seed, run["step"], *(f"{run['val'][key]:.4g}" for key in shown), f"{run['seconds']:.0f}"])
    print_table([f"{name}/small, seed", "Steps", *shown, "Seconds"], rows)


def estimate(name: str, settings: list[str], source: Path) -> tuple[float, float]:
    """The seconds of a step and of all steps, without starting, evaluating and saving.

    `climate` ends at its target, so it is run whole. `forecasting` spends its first steps on parsing files, which it
    does only once.
    """
    parses_first = name == "forecasting"
    if name != "climate":
        settings = [*settings, "eval.every=null", "--stop-at", "400" if parses_first else "40"]
    with tempfile.TemporaryDirectory() as out:
        run, speeds = train(name, settings, Path(out), source), events(Path(out), "speed")
    parts = ("data", "compute", "exchange", "other")
    marks = [(event["step"], sum(event["seconds"][part] for part in parts)) for event in speeds]
    (first, before), (last, after) = marks[0] if parses_first else (0, 0.0), marks[-1]
    step = (after - before) / (last - first)
    return step, after + step * (0 if run["status"] == "finished" else run["total_steps"] - last)


def beside_release(name: str, rounds: int, scratch: Path) -> None:
    if not (released := scratch / "release").exists():
        released.mkdir()
        archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", released], input=archive, check=True)
    sources = {"The release": released / "src", "Now": ROOT / "src"}
    steps, wholes = {title: [] for title in sources}, {title: [] for title in sources}
    for seed in range(rounds):
        for title, source in sources.items():
            step, whole = estimate(name, [*data_settings(name, seed, scratch), f"seed={seed}"], source)
            steps[title].append(step)
            wholes[title].append(whole)
    rows = []
    for title in sources:
        gains = [theirs / ours for theirs, ours in zip(wholes["The release"], wholes[title], strict=True)]
        rows.append([title, spread([t * 1e3 for t in steps[title]], 0), spread(wholes[title], 0), spread(gains, 2)])
    print_table([f"{name}/small", "ms a step", "Seconds for all steps", "Times as fast"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", choices=("scores", "release"))
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PRESETS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, help="a folder in which to keep the runs")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.names) - set(PRESETS):
        parser.error(f"there is no preset '{min(unknown)}'")
    with tempfile.TemporaryDirectory() as temporary:
        (scratch := (arguments.out or Path(temporary)).resolve()).mkdir(parents=True, exist_ok=True)
        for name in arguments.names or (PRESETS if arguments.question == "scores" else SLOWEST):
            if arguments.question == "scores":
                scores(name, arguments.seeds, scratch)
            else:
                beside_release(name, arguments.rounds, scratch)
