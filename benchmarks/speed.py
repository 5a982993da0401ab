"""samestep beside a plain loop, Lightning, Accelerate and the Hugging Face Trainer, on a GPU if there is one.

python benchmarks/speed.py [PART ...] [--rounds N]
"""

import argparse
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or CUDA could not be used after a fork

import torch
from contenders.works import DATA, IMAGE_SIZE
from measuring import events, print_table, spread, warn_of_null_gpu
from turns import MISSING_PEERS, Entry, take_turns

HERE = Path(__file__).resolve().parent
TRAINERS = [name for name in ("plain", "Lightning", "Accelerate") if name not in MISSING_PEERS]
PEERS = [f"{name}{form}" for name in TRAINERS for form in ("", ", tuned")]
SAMESTEP = [sys.executable, "-m", "samestep"]
PAIR = min(2, torch.cuda.device_count() or 2)
"""Two processes, unless there is one GPU."""


def report(title: str, times: dict[str, list[float]], peaks: dict[str, float], scale: float, digits: int) -> None:
    """A ratio is to the first row: the median of the ratios within each round."""
    first, rows = next(iter(times.values())), []
    for name, own in times.items():
        ratios = [mine / theirs for mine, theirs in zip(own, first, strict=True)]
        rows.append([name, spread([t * scale for t in own], digits), spread(ratios, 2), f"{peaks[name]:,.0f}"])
    print_table([title, {1: "Seconds", 1e3: "ms a step", 1e6: "µs a step"}[scale], "Ratio", "Peak MB"], rows)


def compare_steps(title: str, work: str, entries: dict[str, Entry], steps: int, rounds: int, scale: float) -> None:
    take_turns(work, entries, steps, rounds)
    times, peaks = {n: e.seconds for n, e in entries.items()}, {n: e.peak_mb[-1] for n, e in entries.items()}
    report(title, times, peaks, scale, 0)


def run(command: Sequence[object], status: int = 0) -> tuple[float, float]:
    """Seconds from the command to its exit, and the peak memory of its largest process."""
    # Through a small process, since a child's peak starts at the size of its parent.
    measure = (
        "import os, subprocess, sys, time; started = time.perf_counter();"
        "_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=sys.stderr).pid, 0);"
        "print(os.waitstatus_to_exitcode(status), time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(HERE), os.environ.get("PYTHONPATH", "")])}
    done = subprocess.run(
        [sys.executable, "-c", measure, *map(str, command)], capture_output=True, text=True, env=environment
    )
    code, seconds, peak = map(float, done.stdout.split())
    if code != status:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return seconds, peak


def compare_commands(title: str, commands: dict[str, Callable[[Path], tuple[float, float]]], rounds: int) -> None:
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in commands}
    for name in [*commands] * rounds:
        with tempfile.TemporaryDirectory() as out:
            results[name].append(commands[name](Path(out)))
        print(f"{name}: {results[name][-1][0]:.1f} s", file=sys.stderr, flush=True)  # the table may be an hour away
    times = {name: [seconds for seconds, _ in own] for name, own in results.items()}
    report(title, times, {name: max(peak for _, peak in own) for name, own in results.items()}, 1, 2)


def under_torchrun(work: str, contender: str) -> Callable[[Path], tuple[float, float]]:
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={PAIR}"]
    return lambda out: run([sys.executable, *torchrun, HERE / "contend.py", work, contender, out])


def tiny(rounds: int) -> None:
    for work, processes in itertools.product(("mlp", "mlp_sgd"), sorted({1, PAIR})):
        entries = {name: Entry(name, processes) for name in ("plain, tuned", *PEERS)}  # first, with our optimiser
        entries["samestep"] = Entry("samestep", processes, {"workers": 0})
        compare_steps(f"{work}, {processes} process(es)", work, entries, 200, 5 * rounds, 1e6)
        peaks = entries["samestep"].peak_mb
        print(f"samestep's peak: {peaks[1]:.1f} MB after 400 steps, {peaks[-1]:.1f} MB after {200 * len(peaks)}.\n")


def networks(rounds: int) -> None:
    titles = {"autodeeplab": "Auto-DeepLab-S, 2×257×257", "deepcam": "DeepCAM, 2×192×288", "rrdb": "RRDB, 2×32×32"}
    for work, title in titles.items():
        entries = {name: Entry(name) for name in ("plain", "plain, tuned", "samestep")}
        compare_steps(title, work, entries, 1, 2 * rounds, 1e3)


def transformers(rounds: int) -> None:
    for work, title in {"vit": "ViT-S/16, 8×224×224", "bert": "BERT, six layers of 768, 8×128"}.items():
        compare_steps(title, work, {name: Entry(name) for name in ("plain", "samestep")}, 1, 2 * rounds, 1e3)


def bitwise(rounds: int) -> None:
    """A sum of two has no order, so the tree needs more processes. They share cores, so CPU time is what counts."""
    if 0 < torch.cuda.device_count() < 4:
        print("The tree of `bitwise` needs four GPUs.\n")
        return
    entries = {"samestep": Entry("samestep", 4), "the same, bitwise": Entry("samestep", 4, {"bitwise": True})}
    take_turns("resnet_step", entries, 1, 2 * rounds)
    times, peaks = {n: e.cpu_seconds for n, e in entries.items()}, {n: e.peak_mb[-1] for n, e in entries.items()}
    report("ResNet-18 on four processes, in the CPU time of all", times, peaks, 1e3, 0)


def processes(rounds: int) -> None:
    entries = {
        f"samestep, {PAIR} process(es)": Entry("samestep", PAIR),
        "plain DDP": Entry("plain", PAIR),
        "samestep, one process": Entry("samestep"),
        "two such jobs at once": Entry("samestep", 2, apart=True),
        "plain, one process": Entry("plain"),
    }
    compare_steps("ResNet-18, 16×160×160 for each process", "resnet_step", entries, 1, 4 * rounds, 1e3)


def memory(rounds: int) -> None:
    entries = {name: Entry(name) for name in ("plain", "samestep")}
    take_turns("resnet_step", entries, 4, 9)
    rows = [[name, f"{entry.peak_mb[0]:,.0f}", f"{entry.peak_mb[-1]:,.0f}"] for name, entry in entries.items()]
    print_table(["ResNet-18, peak MB", "After 4 steps", "After 40"], rows)


def fine_tuning(work: str, model: str, rounds: int) -> None:
    if not (DATA / "photos").is_dir():
        print("Fine-tuning needs the photos: point SAMESTEP_TEST_DATA at the folder that holds them.")
        return
    options = {"data": DATA / "photos", "model": model, "pretrained": "false", "image_size": IMAGE_SIZE}
    options |= {"random_crop": 0.5, "flip": "true"}
    command = [*SAMESTEP, "train", "classification", *(f"options.{key}={value}" for key, value in options.items())]
    command += [f"batch_size={16 * PAIR}", "micro_batch_size=16", "precision=fp32", "--nproc", PAIR, "--out"]
    commands = {"samestep": lambda out: run([*command, out])} | {name: under_torchrun(work, name) for name in PEERS}
    compare_commands(f"{work}, three epochs at {IMAGE_SIZE} px", commands, rounds)


def lora(rounds: int) -> None:
    paragraphs = sorted({" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")})
    texts, max_tokens = random.Random(0).sample([text for text in paragraphs if len(text.split()) > 3], 160), 512
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "texts.txt")).write_text("\n\n".join(texts), "utf-8")
        ours = [*SAMESTEP, "train", HERE / "contenders" / "lora_packed.yaml", f"options.data={file}"]
        ours += [f"options.max_tokens={max_tokens}", "--out"]
        theirs = [sys.executable, HERE / "contenders" / "with_hugging_face.py"]
        commands = {"samestep": lambda out: run([*ours, out])} | {
            f"Trainer, {form}": lambda out, form=form: run([*theirs, form, file, max_tokens, out])
            for form in ("defaults", "flattened")
        }
        compare_commands("LoRA on distilgpt2, one epoch of 144 paragraphs", commands, rounds)


def start_up(rounds: int) -> None:
    def ours(out: Path) -> tuple[float, float]:
        (out / "run.yaml").write_text(
            "recipe: contenders.with_samestep:build\noptions: {name: '48_steps'}\nbatch_size: 64"
        )
        return run([*SAMESTEP, "train", out / "run.yaml", "--out", out / "run", "--nproc", PAIR])

    commands = {name: under_torchrun("48_steps", name) for name in TRAINERS} | {"samestep": ours}
    compare_commands(f"48 tiny steps, {PAIR} process(es)", commands, rounds)
    commands = {
        "import torch": lambda out: run([sys.executable, "-c", "import torch"]),
        "samestep --help": lambda out: run([*SAMESTEP, "--help"]),
        "an unknown key": lambda out: run([*SAMESTEP, "train", "classification", "epoch=1", "--out", out], status=2),
    }
    compare_commands("Start-up", commands, 2 * rounds)


def many_files(rounds: int) -> None:
    from PIL import Image

    with tempfile.TemporaryDirectory() as scratch:
        results: dict[int, list[list[float]]] = {1000: [], 10_000: [], 100_000: []}
        for count, number in ((files, number) for files in results for number in range(files + 10)):
            file = Path(scratch, str(count), "train" if number < count else "val", str(number % 10), f"{number}.jpg")
            if number < 10 or number >= count:
                file.parent.mkdir(parents=True)
                Image.effect_noise((48, 48), 40).save(file)
            else:
                file.hardlink_to(file.with_name(f"{number % 10}.jpg"))
        for turn, count in enumerate([*results] * rounds):
            out, started = Path(scratch, f"run-{turn}"), time.time()
            options = [f"data={scratch}/{count}", "model=timm/test_resnet", "pretrained=false", "image_size=32"]
            settings = ["steps=210", "batch_size=32", "eval.every=null", "threads=1", "--out", out]
            _, peak = run([*SAMESTEP, "train", "classification", *(f"options.{o}" for o in options), *settings])
            first, *_, last = events(out, "speed")
            busy = [sum(event["seconds"][part] for part in ("data", "compute", "other")) for event in (first, last)]
            step = (busy[1] - busy[0]) / (last["step"] - first["step"])
            results[count].append([events(out, "start")[0]["time"] - started, step * 1e3, peak])
    rows = [[f"{count:,}", *(spread(column, 1) for column in zip(*own, strict=True))] for count, own in results.items()]
    print_table(["Files", "Seconds to the first step", "ms a step", "Peak MB"], rows)


PARTS = {
    part.__name__: part
    for part in (tiny, networks, transformers, processes, bitwise, memory, start_up, many_files, lora)
} | {
    "fine_tune_mobilenet": partial(fine_tuning, "mobilenet_v2", "mobilenetv2"),
    "fine_tune_resnet": partial(fine_tuning, "resnet18", "resnet"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--rounds", type=int, default=5, help="for the longest parts; the others take a multiple")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part '{min(unknown)}'")
    print(f"PyTorch {torch.__version__}, {os.cpu_count()} cores, {torch.cuda.device_count()} GPU(s)\n", flush=True)
    if MISSING_PEERS:
        print(f"Not installed, and so left out: {', '.join(MISSING_PEERS)}.\n", flush=True)
    warn_of_null_gpu()
    for part in arguments.parts or PARTS:
        PARTS[part](arguments.rounds)
