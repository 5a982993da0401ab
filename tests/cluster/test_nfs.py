"""A run folder on NFS, with Linux's own server and client, under User-Mode Linux."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest

from harness import NOISY, Run, assert_same_bits, wait_until
from real_cluster import execute, needs

HERE = Path(__file__).parent / "nfs"
JOB = {**NOISY, "bitwise": True, "threads": 1, "checkpoint": {"every": 2, "keep": 1}}


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_two_hosts_start_are_stopped_and_killed_and_resume(new_run, unbroken, tmp_path):
    needs("/usr/sbin/rpc.nfsd")
    new_run(JOB)
    variables = [f"PYTHONPATH={os.environ['PYTHONPATH']}", "OMP_NUM_THREADS=1", "TMPDIR=/run"]
    (tmp_path / "job.sh").write_text(shlex.join(["env", *variables, sys.executable, str(HERE / "two_hosts.py")]))
    root = ["root=/dev/root", "rootfstype=hostfs", "rootflags=/", "ro", f"init={HERE / 'init.sh'}"]
    machine = ["mem=3G", "con=null", "con0=null,fd:1", f"uml_dir={tmp_path}", "quiet"]
    guest = execute([needs("linux.uml"), *root, *machine, f"FOLDER={tmp_path}"], tmp_path, TMPDIR=tmp_path)
    wait_until(lambda: guest.has_ended, 1400)
    output = guest.output + (tmp_path / "guest.txt").read_text()
    assert (tmp_path / "served").exists() and output.count("vers=4.2") == 2, output
    assert json.loads((tmp_path / "statuses.json").read_text()) == {
        "doctor": [0, 0],
        "a second job": [2],
        "stopped": [75, 75],
        "killed": [-9, -9],
        "resumed": [0, 0],
    }, output
    assert "Its lock keeps out rank 1" in output and "is in use by another job (pid" in output
    run = Run(tmp_path / "served/run")
    assert_same_bits(run, unbroken(JOB))
    assert [event["processes"] for event in run.events("start")] == [2, 2, 2]  # one writer
    assert [path.name for path in (run.out / "checkpoints").iterdir()] == ["step-00000012"]
