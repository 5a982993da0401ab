import logging
import os
from collections import defaultdict
from pathlib import Path

import pytest
import torch

# The fork server is a fresh interpreter, and must find the harness too.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))

from hypothesis import settings

import harness

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
harness.skip_fsync()


@pytest.fixture(autouse=True)
def _no_process_outlives_its_test():
    yield
    while harness.Command.running:
        harness.Command.running.pop().kill()


@pytest.fixture(autouse=True)
def _messages_reach_the_output():
    """pytest puts a handler on any logger that does not propagate, and it would be taken for the user's."""
    logging.getLogger("samestep").handlers.clear()
    logging.getLogger("samestep").propagate = True


@pytest.fixture(autouse=True)
def _only_gpu_tests_see_a_gpu(request, monkeypatch):
    """The others start more processes than a machine has GPUs."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def new_run(tmp_path):
    return lambda config, name="run", **more: harness.make_run(tmp_path, name, config, **more)


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """A finished run to compare with, trained once for each config and process count."""
    runs = {}

    def get(config, nproc=1, env=None, **more):
        key = repr((config, nproc, env, more))
        if key not in runs:
            runs[key] = harness.make_run(tmp_path_factory.mktemp("unbroken"), "run", config, **more).train(
                nproc=nproc, env=env
            )
        return runs[key]

    return get


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test with `quick_cases(n)`, n evenly spaced cases stay in `make test`."""
    tests = defaultdict(list)
    for item in items:
        if (mark := item.get_closest_marker("quick_cases")) and not item.get_closest_marker("slow"):
            tests[item.function, *mark.args].append(item)
    for (_, count), cases in tests.items():
        quick = {number * len(cases) // count for number in range(count)}
        for number in set(range(len(cases))) - quick:
            cases[number].add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.device_count():
        pytest.skip("needs a CUDA device")
