"""Runs a command on eight GPUs that do not exist. Run it with the Python that has PyTorch's CUDA wheel."""

import argparse
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
TORCH = Path(importlib.util.find_spec("torch").origin).parent
TORCH_CUDA = TORCH / "lib" / "libtorch_cuda.so"
CUDA_HEADER = next(TORCH.parent.glob("nvidia/*/include/driver_types.h"), None)

# By the names under which PyTorch loads them. The first is also preloaded, and so hides the wheel's own libraries.
LIBRARIES = {"libcuda.so.1": ["runtime.c", "cublas.c", "nccl.c"], "libnvidia-ml.so.1": ["nvml.c"]}


def missing_requirement():
    if not (shutil.which("gcc") and shutil.which("nm")):
        return "The null GPU needs gcc and binutils."
    if not (TORCH_CUDA.exists() and CUDA_HEADER):
        return f"The null GPU needs PyTorch's CUDA wheel for Linux, and {TORCH} is another build."
    return None


def cublas_functions():
    """Lines of C for the functions that PyTorch calls, but for those that have to give an answer."""
    symbols = subprocess.check_output(["nm", "--dynamic", "--undefined-only", TORCH_CUDA], text=True)
    for name in re.findall(r" (cublas\w+)", symbols):
        if not re.search("Create|Heuristic|GetStatus", name):
            is_product = re.search("gem[mv]|dot|^cublasLtMatmul$", name, re.IGNORECASE)
            yield f"{'LAUNCHES_KERNEL' if is_product else 'DOES_NOTHING'}({name})\n"


def build(folder):
    (folder / "cublas_functions.h").write_text("".join(cublas_functions()))
    flags = ["-std=gnu11", "-O1", "-Wall", "-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic-functions"]
    flags += [f"-I{path}" for path in (folder, HERE / "c", CUDA_HEADER.parent)]
    for name, sources in LIBRARIES.items():
        command = ["gcc", *flags, f"-Wl,-soname,{name}", "-o", folder / name, *sources]
        subprocess.run(command, cwd=HERE / "c", check=True)


def environment(folder, *, values=True):
    """For a process that is to use the libraries in `folder`."""

    def first_in(variable, *paths):
        return {variable: os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))}

    return {
        **os.environ,
        **first_in("LD_PRELOAD", folder / "libcuda.so.1"),
        **first_in("LD_LIBRARY_PATH", folder),
        **first_in("PYTHONPATH", HERE / "site", HERE.parents[1]),
        "NULL_GPU_FOLDER": str(folder),
        "NULL_GPU_VALUES": str(int(values)),
        "OMP_NUM_THREADS": "1",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-values", action="store_true", help="only count, which is quick for models of any size")
    parser.add_argument("command", nargs=argparse.PARSER, metavar="COMMAND")
    arguments = parser.parse_args()
    if problem := missing_requirement():
        sys.exit(problem)
    with tempfile.TemporaryDirectory(prefix="null-gpu-") as folder:
        build(Path(folder))
        return subprocess.call(arguments.command, env=environment(Path(folder), values=not arguments.no_values))


if __name__ == "__main__":
    sys.exit(main())
