"""Runs the GPU tests on the null GPU. Its library must be loaded before PyTorch, so they need a pytest of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpu.null_gpu import launch
from harness import ROOT

pytestmark = pytest.mark.null_gpu

FILES = sorted(set(Path(__file__).parent.glob("test_*.py")) - {Path(__file__)})
# The command's tests take as long as all the others, and each start of pytest takes seconds.
HALVES = {
    "command": [file for file in FILES if file.name == "test_command.py"],
    "others": [file for file in FILES if file.name != "test_command.py"],
}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("half", HALVES)
def test_the_gpu_tests_pass(half, tmp_path, monkeypatch):
    if problem := launch.missing_requirement():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(problem)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    launch.build(tmp_path)
    command = [
        sys.executable,
        "-m",
        "pytest",
        *HALVES[half],
        "--basetemp",
        tmp_path / "tests",
        "-p",
        "no:cacheprovider",
    ]
    done = subprocess.run(command, cwd=ROOT, env=launch.environment(tmp_path), stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    assert done.returncode == 0, "See the captured output."
    assert "skipped" not in done.stdout.splitlines()[-1], "No test has a reason to be skipped on the null GPU."
