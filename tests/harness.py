"""Runs the real command in real processes, forked from a server that has already imported PyTorch."""

import contextlib
import json
import multiprocessing
import os
import runpy
import signal
import socket
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch

import samestep
from samestep.fileio import yaml_text

ROOT = Path(__file__).resolve().parent.parent
EXECUTE = "the arguments are a program's"
TASKS = ROOT / "tests" / "tasks"
DATA = ROOT.parent / "shared" / "data"

_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(
    [
        "timm",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.optim",
        "samestep.cli.job",
        "samestep.cli.main",
        "samestep.cli.train",
        "samestep.engine.trainer",
        "samestep.launch.rank",
        "samestep.launch.local",
        "harness",
    ]
)


def real_data(name):
    """Where CI has the data sets, none may be missing: its tests would be skipped, and nobody would notice."""
    folder = Path(os.environ.get("SAMESTEP_TEST_DATA", DATA)) / name
    if not folder.is_dir():
        if os.environ.get("CI") == "true" and (DATA.is_dir() or "SAMESTEP_TEST_DATA" in os.environ):
            pytest.fail(f"the real data set '{name}' is missing from {folder.parent}")
        pytest.skip(f"needs the real data set '{name}'; point SAMESTEP_TEST_DATA at the folder that holds it")
    return folder


def skip_fsync():
    """Here and in the commands forked from now on. Only a power cut could tell: what a killed process wrote is kept.

    A program that is started afresh, as in the cluster tests, still waits for the disk.
    """
    os.fsync = os.fstat  # which still refuses a closed file


def _child(arguments, environment, cwd, log, script, skips_fsync):
    os.setsid()
    if skips_fsync:
        skip_fsync()
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if script == EXECUTE:
        os.execvp(arguments[0], arguments)
    sys.argv = [script or "samestep", *arguments]
    if script:
        sys.path.insert(0, str(Path(script).parent))
        runpy.run_path(script, run_name="__main__")
    else:
        runpy.run_module("samestep", run_name="__main__")


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Command:
    """`samestep ARGUMENTS`, a Python script or a program, in a session of its own."""

    running = []

    def __init__(self, arguments, folder, env=None, script=None):
        self._log = Path(folder) / f"output-{uuid.uuid4().hex[:8]}.txt"
        self._log.touch()
        environment = {**os.environ, **{key: str(value) for key, value in (env or {}).items()}}
        arguments = [str(argument) for argument in arguments]
        self._process = _server.Process(
            target=_child,
            args=(arguments, environment, folder, self._log, script and str(script), os.fsync is os.fstat),
        )
        self._process.start()
        self.pid = self._process.pid
        Command.running.append(self)

    @property
    def output(self):
        return self._log.read_text()

    @property
    def has_ended(self):
        return self._process.exitcode is not None

    @property
    def status(self):
        return self.wait(200)

    def wait(self, seconds):
        self._process.join(seconds)
        assert self._process.exitcode is not None, f"still running:\n{self.output}"
        return self._process.exitcode

    def processes(self):
        """All that it has started, also those whose parent is gone."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if os.getsid(process.pid) == self.pid and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def ranks(self):
        return sorted(psutil.Process(self.pid).children(), key=lambda process: process.pid)

    def wait_for(self, condition):
        wait_until(lambda: condition() or self.has_ended)
        assert condition(), f"ended too soon, with status {self._process.exitcode}:\n{self.output}"
        return self

    def expect(self, status, *texts):
        """Checks the status and the output, and that no process is left."""
        assert self.status == status, f"status {self.status}:\n{self.output}"
        for text in texts:
            assert text in self.output, f"no {text!r} in:\n{self.output}"
        wait_until(lambda: not self.processes(), 10)
        return self

    def expect_error(self, status, *texts):
        """An expected error: said once, without a traceback."""
        self.expect(status, *texts)
        assert self.output.count("Error: ") == 1 and "Traceback" not in self.output, self.output
        return self

    def kill(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()


def lines(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    text = path.read_text() if path.exists() else ""
    return [json.loads(line, parse_constant=refuse) for line in text.splitlines(keepends=True) if line.endswith("\n")]


@dataclass
class Run:
    """A run folder, and the config that is trained into it."""

    out: Path
    config: Path | str | None = None

    def start(self, *arguments, nproc=1, env=None):
        return Command(["train", self.config, *arguments, "--out", self.out, "--nproc", nproc], self.out.parent, env)

    def train(self, *arguments, status=0, **options):
        self.start(*arguments, **options).expect(status)
        return self

    def metrics(self, split=None):
        return [line for line in lines(self.out / "metrics.jsonl") if split in (None, line["split"])]

    def events(self, kind):
        return [event for event in lines(self.out / "events.jsonl") if event["event"] == kind]

    def summary(self):
        return json.loads((self.out / "summary.json").read_text())

    def weights(self, name="model"):
        return samestep.load_weights(self.out / f"{name}.safetensors")

    def checkpoints(self):
        return sorted((self.out / "checkpoints").glob("step-" + "[0-9]" * 8))

    def saved_steps(self):
        return [int(folder.name[5:]) for folder in self.checkpoints()]


def make_run(folder, name, config, **more):
    path = Path(folder) / f"{name}.yaml"
    path.write_text(yaml_text.dump({**config, **more}))
    return Run(Path(folder) / name, path)


def assert_same_bits(run, reference):
    files = sorted(path.name for path in reference.out.glob("*.safetensors"))
    assert "model.safetensors" in files and files == sorted(path.name for path in run.out.glob("*.safetensors"))
    assert run.metrics() == reference.metrics()
    for name in files:
        assert (run.out / name).read_bytes() == (reference.out / name).read_bytes(), name


def assert_close(run, reference, tolerance=1e-9):
    for path in reference.out.glob("*.safetensors"):
        mine, theirs = ({k: v for k, v in r.weights(path.stem).items() if torch.is_tensor(v)} for r in (run, reference))
        torch.testing.assert_close(mine, theirs, rtol=0, atol=tolerance)
    assert reference.metrics()
    for mine, theirs in zip(run.metrics(), reference.metrics(), strict=True):
        assert mine == pytest.approx(theirs, abs=tolerance)


# Batch norm, dropout, AdamW, EMA and augmentation from all three generators; five micro-batches, the last short.
NOISY = {
    "recipe": f"{TASKS / 'noisy.py'}:build",
    "steps": 12,
    "batch_size": 18,
    "micro_batch_size": 4,
    "workers": 0,
    "device": "cpu",
    "optimizer": {"name": "adamw", "lr": 0.01, "clip_norm": 1.0},
    "schedule": {"name": "cosine", "warmup": 3},
    "ema": {"decay": 0.9},
    "eval": {"every": 4, "monitor": "loss", "batch_size": 7},
    "log": {"every": 3},
}
GAN = {
    **NOISY,
    "recipe": f"{TASKS / 'gan.py'}:build",
    "phases": {"critic": {"optimizer": {"name": "sgd", "lr": 0.05, "momentum": 0.9}}},
    "eval": {"every": 4, "monitor": "generator/loss", "batch_size": 7},
}
