"""What the engine's benchmarks share."""

import json
import logging
import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def quiet() -> None:
    logging.getLogger("samestep").setLevel(logging.ERROR)


def warn_of_null_gpu() -> None:
    if "NULL_GPU_FOLDER" in os.environ:
        print("This is the null GPU of the tests. No figure below says anything about a GPU.\n", flush=True)


def spread(values: Sequence[float], digits: int = 3) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def print_table(head: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (head, ["---"] * len(head), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()


def events(run: Path, kind: str) -> list[dict[str, Any]]:
    file = run / "events.jsonl"
    lines = file.read_text().splitlines(keepends=True) if file.exists() else []
    return [event for line in lines if line.endswith("\n") and (event := json.loads(line))["event"] == kind]


def memory_mb(field: str) -> float:
    """Of this process, on Linux: VmRSS now, or VmHWM at its peak."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e6


def forget_peak_memory() -> None:
    Path("/proc/self/clear_refs").write_text("5")
