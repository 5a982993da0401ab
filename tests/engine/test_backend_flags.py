"""PyTorch's process-wide flags hold in a run's steps, and are then as its caller had them."""

import itertools
import os

import pytest
import torch

from samestep.config.schema import Config
from samestep.engine.backend_flags import BackendFlags


def current():
    return {
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "fill": torch.utils.deterministic.fill_uninitialized_memory,
        "benchmark": torch.backends.cudnn.benchmark,
        "tf32": (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32),
    }


@pytest.fixture(autouse=True)
def _the_caller_has_flags_of_its_own(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(os, "environ", {})


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_flags_hold_inside_and_are_put_back_even_after_an_error(device):
    before = current()
    for threads, bitwise, tf32 in itertools.product([1, 3], [False, True], [None, False, True]):
        with (
            pytest.raises(ZeroDivisionError),
            BackendFlags(Config(bitwise=bitwise, tf32=tf32), threads, torch.device(device)).applied(),
        ):
            inside = current()
            raise ZeroDivisionError
        assert (inside["threads"], inside["deterministic"]) == (threads, bitwise)
        assert inside["tf32"] == (before["tf32"] if tf32 is None else (tf32, tf32))
        assert inside["benchmark"] == (not bitwise)
        assert current() == before


def test_a_change_that_the_caller_makes_between_steps_is_kept_for_it():
    flags, before = BackendFlags(Config(bitwise=True), 2, torch.device("cuda")), current()
    with flags.applied():
        inside = current()
        flags.unset()
        assert current() == before
        torch.backends.cudnn.benchmark = False
        flags.set()
        assert current() == inside
    assert current() == before | {"benchmark": False}


@pytest.mark.parametrize("own", [None, ":16:8"])
def test_cublas_gets_a_fixed_workspace_unless_the_user_chose_one(own):
    os.environ.update({"CUBLAS_WORKSPACE_CONFIG": own} if own else {})
    with BackendFlags(Config(bitwise=True), 1, torch.device("cuda")).applied():
        assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == (own or ":4096:8")
