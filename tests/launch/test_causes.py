"""A limit that is too low, or a library that has changed, is named as the cause."""

import os

import pytest
import torch

import samestep
from harness import NOISY, TASKS, Command
from small_tasks import Fit, train


def confined(arguments, folder, **limits):
    return Command(arguments, folder, limits, TASKS / "confined.py")


@pytest.mark.parametrize(
    ("limits", "advice"),
    [({"OPEN_FILES": 40}, "ulimit -n"), pytest.param({"PROCESSES": 10}, "--pids-limit", marks=pytest.mark.cluster)],
)
def test_a_job_that_cannot_fit_is_refused_at_once(limits, advice, new_run, tmp_path):
    if "PROCESSES" in limits and os.geteuid() != 0:
        pytest.skip("setting this limit needs root")
    run = new_run(NOISY)
    confined(["train", run.config, "--out", run.out, "--nproc", 4], tmp_path, **limits).expect_error(2, advice)
    assert not run.out.exists()


@pytest.mark.parametrize("command", [["train", "run.yaml", "--out", "run"], ["doctor"]])
def test_an_absurd_number_of_processes_is_refused(command, new_run, tmp_path):
    new_run(NOISY)
    Command([*command, "--nproc", 10**6], tmp_path).expect_error(2, "limit of 1,024 processes")


def test_doctor_names_a_low_limit(tmp_path):
    confined(["doctor"], tmp_path, OPEN_FILES=256).expect(1, "Problem: the limit on open files is 256")


def test_running_out_of_files_later_names_the_limit(tmp_path):
    class Greedy(Fit):
        def loss(self, batch):
            raise OSError(24, os.strerror(24))

    with pytest.raises(samestep.RunError, match="ulimit -n"):
        train(tmp_path, Greedy())


def test_a_private_function_that_has_gone_names_the_version(tmp_path, monkeypatch):
    monkeypatch.delattr(torch, "_foreach_lerp_")
    with pytest.raises(samestep.RunError, match=r"torch \S+ lacks a private part .*_foreach_lerp_"):
        train(tmp_path, Fit(), optimizer="lamb", ema={"decay": 0.9})


def test_the_user_s_own_mistake_is_left_as_it_is(tmp_path):
    class Mistaken(Fit):
        def loss(self, batch):
            return torch._no_such_thing(batch)

    with pytest.raises(AttributeError, match="_no_such_thing"):
        train(tmp_path, Mistaken())
