"""Says what run.sh is about to run on, or what this machine lacks. It may import only the standard library at first."""

import importlib.metadata
import os
import re
import sys
import tomllib
from pathlib import Path

FOR_THE_TESTS = ["hypothesis", "pytest", "pytest-timeout"]


def missing_packages():
    project = tomllib.loads((Path(__file__).resolve().parents[2] / "pyproject.toml").read_text())["project"]
    return [
        requirement
        for requirement in [*project["dependencies"], *FOR_THE_TESTS]
        if not any(True for _ in importlib.metadata.distributions(name=re.match(r"[\w.-]+", requirement)[0]))
    ]


def describe_gpus():
    import torch

    if not torch.cuda.is_available():
        sys.exit(
            f"PyTorch {torch.__version__} sees no GPU. Check the driver and CUDA_VISIBLE_DEVICES. "
            "Without a GPU, run `make test-null-gpu`."
        )
    if "NULL_GPU_FOLDER" in os.environ:
        return f"A REHEARSAL on the null GPU, with PyTorch {torch.__version__}. No GPU is used, and times mean nothing."
    return f"On {torch.cuda.device_count()} × {torch.cuda.get_device_name()}, with PyTorch {torch.__version__}."


if __name__ == "__main__":
    if missing := missing_packages():
        sys.exit(
            f"{sys.executable} lacks these packages: {' '.join(map(repr, missing))}\n"
            "Install them, or set PYTHON to an interpreter that has them. Without a network, run\n"
            "`pip install --target FOLDER PACKAGE...` on a machine with the same Python and processor,\n"
            "bring the folder here, and put it on PYTHONPATH."
        )
    print(describe_gpus())
