"""The first two steps of many jobs, in one set of processes, which saves starting a set for each.

Usage: on_several.py MODULE FOLDER PORT PROCESSES NAME...   MODULE has `build(name)` and the settings `BITWISE`.
"""

import importlib
import os
import sys
import traceback
from pathlib import Path

import pytest

import samestep
from harness import Command, Run, assert_same_bits, free_port


def begun_on(processes, module):
    """A fixture that begins the job of each selected test that uses it and has a parameter `name`."""

    @pytest.fixture(scope="module")
    def begun(request, tmp_path_factory):
        items = [item for item in request.session.items if item.module is request.module]
        names = [item.callspec.params["name"] for item in items if request.fixturename in item.fixturenames]
        folder = tmp_path_factory.mktemp("begun")
        Command([module.__name__, folder, free_port(), processes, *names], folder, script=__file__).expect(0)
        return folder

    return begun


def assert_resumes_to_the_same_bits(module, name, begun, folder):
    assert not (error := begun / f"{name}.error").exists(), error.read_text()
    resumed = Run(begun / name)
    assert resumed.saved_steps() == [2] and resumed.summary()["hardware"]["processes"] > 1
    for out in (resumed.out, folder):
        assert samestep.Trainer(module.build(name), module.BITWISE, out).fit()["skipped_updates"] == 0
    assert_same_bits(resumed, Run(folder))


def main(module, folder, port, size, *names):
    module, rank, children = importlib.import_module(module), 0, []
    for name in names:  # imports the libraries once for all
        module.build(name)
    for other in range(1, int(size)):
        if not (child := os.fork()):
            rank, children = other, []
            break
        children.append(child)
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    for name in names:
        try:
            samestep.Trainer(module.build(name), module.BITWISE, Path(folder, name)).fit(stop_at=2)
        except Exception:
            Path(folder, f"{name}.error").write_text(traceback.format_exc())
    sys.exit(any(os.waitpid(child, 0)[1] for child in children))


if __name__ == "__main__":
    main(*sys.argv[1:])
