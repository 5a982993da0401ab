"""The versions and hardware that a run used."""

import platform
import resource
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from samestep.version import __version__


def versions() -> dict[str, str]:
    found = {"samestep": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    return {**found, "numpy": np.__version__}


def hardware(device: torch.device) -> dict[str, Any]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else _processor()
    return {"device": device.type, "name": name, "system": f"{platform.system()} {platform.machine()}"}


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


def has_fast(precision: str) -> bool:
    """Whether the CPU has instructions for bf16 or fp16. Where that cannot be told, it is assumed."""
    info = Path("/proc/cpuinfo")
    flags = info.read_text().partition("\n\n")[0] if info.exists() else precision
    return precision in flags or (precision == "fp16" and "asimdhp" in flags)


def peak_memory(device: torch.device) -> dict[str, float]:
    """Of this process, in MB."""
    unit = 1 if sys.platform == "darwin" else 1024
    peaks = {"peak_memory_mb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6, 1)}
    if device.type == "cuda":
        peaks["peak_device_memory_mb"] = round(torch.cuda.max_memory_allocated(device) / 1e6, 1)
    return peaks
