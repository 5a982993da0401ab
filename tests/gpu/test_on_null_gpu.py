"""Runs the GPU tests on the null GPU. Its library must be loaded before PyTorch, so they need a pytest of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpu.null_gpu import launch
from harness import ROOT

pytestmark = pytest.mark.null_gpu

FILES = sorted(set(Path(__file__).parent.glob("test_*.py")) - {Path(__file__)})
# One for each core, since each start of pytest takes seconds.
HALVES = {
    "command": [file for file in FILES if file.name in ("test_command.py", "test_hardware.py")],
    "others": [file for file in FILES if file.name not in ("test_command.py", "test_hardware.py")],
}


@pytest.fixture(autouse=True)
def _null_gpu(tmp_path, monkeypatch):
    if problem := launch.missing_requirement():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(problem)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    launch.build(tmp_path)


def test_launches_in_a_step(tmp_path):
    command, env = [sys.executable, Path(__file__).with_name("launches.py")], launch.environment(tmp_path, values=False)
    print(pairs := json.loads(subprocess.check_output(command, cwd=ROOT, env=env)))
    most = {
        "ResNet-50": 0.88,
        "a tensor weight": 1.05,
        "GPT-2, by tokens": 1.0,
        "shared batch norm": 1.1,
        "bitwise": 1.3,
    }
    assert {case for case, limit in most.items() if round(pairs[case][0] / pairs[case][1], 2) > limit} == set()


@pytest.mark.timeout(900)
@pytest.mark.parametrize("half", HALVES)
def test_the_gpu_tests_pass(half, tmp_path):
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


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_table_is_written(tmp_path):
    command = [sys.executable, Path(__file__).with_name("table.py"), "--out", tmp_path / "table.md"]
    subprocess.run(command, cwd=ROOT, env=launch.environment(tmp_path), check=True)
    title, _, _, _, *rows = (tmp_path / "table.md").read_text().splitlines()
    assert "null GPU" in title and len(rows) == 11 and all(row.count("|") == 8 for row in rows)
